//! Peak resident memory of a model that is mostly parameters: plain candle, beside each of 4 sharded processes.
//!
//! `cargo bench -p flatshard-adapters`, on Linux. It fails if a rank takes 40% of plain candle's memory or more.

use std::process::{Command, ExitCode};

use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{Optimizer, VarBuilder, VarMap};
use flatshard_adapters::candle::{Sharded, nn};
use flatshard_collectives::{Launch, Launcher, World};
use flatshard_fsdp::{AdamW, Options};
use flatshard_kernels::Error;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const LAYERS: usize = 48;
const WIDTH: usize = 1024;
/// Samples in a step, over all ranks.
const SAMPLES: usize = 16;
const STEPS: usize = 3;
const RANKS: usize = 4;
const GOAL: f64 = 0.4;

fn main() -> Outcome<ExitCode> {
    if Launcher::detect()?.is_some() {
        return Ok(World::run(None, |world| sharded(world).map_err(Error::caller)));
    }
    if std::env::args().any(|argument| argument == "plain") {
        plain()?;
        println!("{}", peak_mebibytes()?);
        return Ok(ExitCode::SUCCESS);
    }
    let output = Command::new(std::env::current_exe()?).arg("plain").stderr(std::io::stderr()).output()?;
    let peak = String::from_utf8(output.stdout)?;
    println!("{LAYERS} layers of {WIDTH} × {WIDTH}, fp32, AdamW, {STEPS} steps of {SAMPLES} samples");
    println!("plain candle: {:.0} MiB", peak.trim().parse::<f64>()?);
    Ok(Launch::new(std::env::current_exe()?).args([peak.trim()]).nproc_per_node(RANKS).run()?)
}

fn layer(linear: &impl Module, x: &Tensor) -> candle_core::Result<Tensor> {
    linear.forward(x)?.tanh()
}

fn plain() -> Outcome {
    let map = VarMap::new();
    let vb = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
    let layers = (0..LAYERS).map(|index| candle_nn::linear_no_bias(WIDTH, WIDTH, vb.pp(index)));
    let layers = layers.collect::<Result<Vec<_>, _>>()?;
    let mut optimizer = candle_nn::AdamW::new_lr(map.all_vars(), 1e-4)?;
    for _ in 0..STEPS {
        let x = Tensor::randn(0f32, 1.0, (SAMPLES, WIDTH), &Device::Cpu)?;
        optimizer.backward_step(&layers.iter().try_fold(x, |x, linear| layer(linear, &x))?.sqr()?.mean_all()?)?;
    }
    Ok(())
}

fn sharded(world: &World) -> Outcome {
    let mut builder = Sharded::builder(Options::new(), &Device::Cpu)?.optimizer(AdamW::new(1e-4));
    let mut layers = Vec::new();
    for name in (0..LAYERS).map(|index| index.to_string()) {
        let linear = nn::linear_no_bias(WIDTH, WIDTH, builder.var_builder().pp(&name))?;
        builder = builder.unit(&name, [&name]);
        layers.push((name, linear));
    }
    let mut sharded = builder.build(world)?;
    for _ in 0..STEPS {
        let mut step = sharded.step(1)?;
        let mut pass = step.micro_batch()?;
        let mut x = Tensor::randn(0f32, 1.0, (SAMPLES / RANKS, WIDTH), &Device::Cpu)?;
        for (name, linear) in &layers {
            x = pass.forward(name, || layer(linear, &x))?;
        }
        pass.finish(&x.sqr()?.mean_all()?, SAMPLES / RANKS)?;
        step.finish()?;
    }
    sharded.engine().synchronize()?;

    let plain: f64 = std::env::args().nth(1).ok_or("plain candle's peak is missing")?.parse()?;
    let peak = peak_mebibytes()?;
    let planned = sharded.engine().plan().peak_memory_bytes() >> 20;
    println!(
        "rank {}: {peak:.0} MiB, {:.1}% of it ({planned} MiB are the engine's)",
        world.rank(),
        100.0 * peak / plain
    );
    if peak < GOAL * plain { Ok(()) } else { Err("a rank takes too much memory".into()) }
}

fn peak_mebibytes() -> Outcome<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("the kernel reports no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}
