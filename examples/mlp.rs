//! A hand-written two-layer network that learns to add two digits modulo 10, on any number of ranks:
//! `cargo run --release -- launch --nproc-per-node 2 cargo run --release --example mlp`

use std::process::ExitCode;

use flatshard::{AdamW, DType, Device, Element, Error, Fsdp, Init, ModelSpec, Result, World, Write::Set, ops};

const INPUTS: usize = 20;
const HIDDEN: usize = 128;

fn train(world: &World) -> Result<()> {
    let device = if std::env::args().any(|argument| argument == "--cuda") { world.gpu()? } else { Device::cpu() };

    // This rank's share of all 100 sums, with both digits one-hot.
    let mine: Vec<_> = (world.rank()..100).step_by(world.size()).map(|pair| (pair / 10, pair % 10)).collect();
    let one_hot = |&(a, b): &(usize, usize)| (0..INPUTS).map(move |place| f32::from(place == a || place == 10 + b));
    let x = device.tensor(&mine.iter().flat_map(one_hot).collect::<Vec<_>>(), mine.len(), INPUTS)?;
    let targets = device.tensor(&mine.iter().map(|(a, b)| (a + b) as u32 % 10).collect::<Vec<_>>(), 1, mine.len())?;
    let losses = device.zeros(DType::F32, 1, mine.len())?;

    let mut spec = ModelSpec::new();
    let first = spec.unit("first");
    let second = spec.unit("second");
    let up = spec.param(first, "first.weight", [HIDDEN, INPUTS], Init::normal(0.5));
    let down = spec.param(second, "second.weight", [10, HIDDEN], Init::normal(0.1));
    let buffers = [("before", HIDDEN), ("after", HIDDEN), ("logits", 10)];
    let buffers = buffers.map(|(name, width)| spec.activation(name, Element::Compute, mine.len(), width));
    let mut fsdp = Fsdp::builder(spec).optimizer(AdamW::new(0.03)).build(world, &device)?;
    let buffers = [fsdp.activation(buffers[0])?, fsdp.activation(buffers[1])?, fsdp.activation(buffers[2])?];
    let [before, after, logits] = buffers.each_ref().map(|buffer| buffer.view());
    let stream = device.stream();

    let mut loss = f64::NAN;
    for number in 1..=100 {
        let mut step = fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        pass.forward(first, |unit| ops::matmul(stream, x.view(), unit.weight(up)?.t(), before, Set))?;
        ops::gelu(stream, before, after)?;
        pass.forward(second, |unit| ops::matmul(stream, after, unit.weight(down)?.t(), logits, Set))?;

        // From here on, each buffer is overwritten with its own gradient.
        ops::cross_entropy(stream, logits, targets.view(), None, losses.view(), Some(pass.loss_scale()))?;
        pass.add_loss(losses.view())?;
        pass.backward(second, |unit| {
            unit.main_grad(down)?.accumulate_matmul(logits, after)?;
            ops::matmul(stream, logits, unit.weight(down)?, after, Set)
        })?;
        ops::gelu_backward(stream, before, after, None)?;
        pass.backward(first, |unit| unit.main_grad(up)?.accumulate_matmul(before, x.view()))?;

        loss = step.finish(mine.len() as u64)?.loss();
        if world.rank() == 0 && number % 20 == 0 {
            println!("step {number:3}  loss {loss:.4}");
        }
    }
    if loss < 0.1 { Ok(()) } else { Err(Error::caller("the network did not learn to add")) }
}

fn main() -> ExitCode {
    World::run(None, train)
}
