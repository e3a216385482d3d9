//! Times Muon's update of the matrices of `llama-1b` on a GPU: alone, and as a simulated rank of 8.
//!
//! The update is what a finished step takes longer than a discarded one.

use std::time::Instant;

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldInternals;
use flatshard_fsdp::{AdamW, Fsdp, Init, ModelSpec, Muon, Options, Precision};
use flatshard_kernels::{Device, Result, Write, ops};

const LAYERS: usize = 16;
const SHAPES: [[usize; 2]; 7] =
    [[2048, 2048], [512, 2048], [512, 2048], [2048, 2048], [8192, 2048], [8192, 2048], [2048, 8192]];
const REPEATS: usize = 9;

fn update_seconds(world: &World, device: &Device) -> Result<f64> {
    let mut spec = ModelSpec::new();
    let mut layers = Vec::new();
    for layer in 0..LAYERS {
        let unit = spec.unit(format!("layer {layer}"));
        let param = |(index, shape)| spec.param(unit, format!("{layer}.{index}"), shape, Init::normal(0.02));
        layers.push((unit, Vec::from_iter(SHAPES.into_iter().enumerate().map(param))));
    }
    let builder = Fsdp::builder(spec).options(Options::new().precision(Precision::Bf16));
    let mut fsdp = builder.optimizer(Muon::new(AdamW::new(1e-7))).build(world, device)?;

    let mut step_seconds = |updates: bool| -> Result<f64> {
        let mut step = fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        for (unit, params) in layers.iter().rev() {
            pass.backward(*unit, |unit| {
                // The weights are random, and so make a gradient that takes a GPU as long as a real one.
                params.iter().try_for_each(|&param| {
                    let values = unit.weight(param)?;
                    let write = |gradient: flatshard_kernels::View, write: Write| {
                        ops::convert(unit.stream(), values, gradient, write)
                    };
                    unit.main_grad(param)?.write_dense(write)
                })
            })?;
        }
        device.stream().synchronize()?;
        let begun = Instant::now();
        if updates { step.finish(1) } else { step.discard(1) }?;
        fsdp.synchronize()?;
        Ok(begun.elapsed().as_secs_f64())
    };
    let mut differences = Vec::new();
    for _ in 0..REPEATS {
        differences.push(step_seconds(true)? - step_seconds(false)?);
    }
    differences.sort_by(f64::total_cmp);
    Ok(differences[REPEATS / 2])
}

fn main() -> Result<()> {
    let device = Device::cuda(0)?;
    for (name, world) in [
        ("alone", World::alone()),
        ("simulated rank of 8, at 350 GB/s", World::alone().pretend(8, Some(350e9))?),
        ("simulated rank of 8, with no limit", World::alone().pretend(8, None)?),
    ] {
        println!("{name}: {:.1} ms", 1e3 * update_seconds(&world, &device)?);
    }
    Ok(())
}
