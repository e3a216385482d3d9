//! A mixture of experts on four ranks: two expert groups, in each of which two experts are sharded over two ranks.
//! A token goes to expert `token mod 4`, and the experts' gradients are fused like any other.
//!
//! `cargo run --release --example experts`

use flatshard::{AdamW, DType, Device, Error, Fsdp, Init, ModelSpec, Options, Precision, Result, World, Write, ops};

const VOCABULARY: usize = 64;
const WIDTH: usize = 32;
const EXPERTS: usize = 4;
const GROUPS: usize = 2;
/// The tokens that each rank sends to each expert.
const CAPACITY: usize = 4;
const TOKENS: usize = EXPERTS * CAPACITY;

fn train(world: &World) -> Result<f64> {
    let mut spec = ModelSpec::new();
    let embed = spec.unit("embed");
    let mixture = spec.unit("mixture");
    let head = spec.unit("head");
    let table = spec.param(embed, "embed.weight", [VOCABULARY, WIDTH], Init::normal(0.5));
    let experts = spec.param(mixture, "mixture.experts", [EXPERTS, WIDTH, WIDTH], Init::normal(0.2));
    spec.experts(experts);
    spec.communicates(mixture);
    // The head is tied to the embedding, whose own backward pass reads no weights.
    spec.opens(head, embed);
    spec.backward_without_weights(embed);

    let device = Device::cpu_with_threads(1);
    let options = Options::new().expert_groups(GROUPS).precision(Precision::Bf16);
    let mut fsdp = Fsdp::builder(spec).options(options).optimizer(AdamW::new(0.02)).build(world, &device)?;

    // This rank's tokens, sorted by expert. Each should be followed by 7 × token + 3.
    let token = |slot: usize| ((world.rank() * CAPACITY + slot % CAPACITY) * EXPERTS + slot / CAPACITY) as u32;
    let ids = device.tensor(&(0..TOKENS).map(token).collect::<Vec<_>>(), 1, TOKENS)?;
    let targets: Vec<_> = (0..TOKENS).map(|slot| (7 * token(slot) + 3) % VOCABULARY as u32).collect();
    let targets = device.tensor(&targets, 1, TOKENS)?;
    let losses = device.zeros(DType::F32, 1, TOKENS)?;
    let buffer = |width| device.zeros(DType::BF16, TOKENS, width);
    let buffers = [buffer(WIDTH)?, buffer(WIDTH)?, buffer(WIDTH)?, buffer(WIDTH)?, buffer(VOCABULARY)?];
    let [own, arrived, output, gradient, logits] = buffers.each_ref().map(|buffer| buffer.view());
    // What arrives is ordered by the sending group, then by this group's expert: (rows of tokens, rows of weights).
    let parts = (0..EXPERTS).map(|part| {
        let local = part % (EXPERTS / GROUPS);
        (part * CAPACITY..(part + 1) * CAPACITY, local * WIDTH..(local + 1) * WIDTH)
    });

    let stream = device.stream();
    let mut loss = f64::NAN;
    for number in 1..=60 {
        let mut step = fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        pass.forward(embed, |unit| ops::embedding(stream, unit.weight(table)?, ids.view(), own, Write::Set))?;
        pass.forward(mixture, |unit| {
            unit.all_to_all(own, arrived)?;
            for (tokens, rows) in parts.clone() {
                let x = arrived.slice_rows(tokens.clone())?;
                let y = output.slice_rows(tokens)?;
                ops::matmul(stream, x, unit.weight(experts)?.slice_rows(rows)?.t(), y, Write::Set)?;
            }
            unit.all_to_all(output, own)
        })?;
        pass.forward(head, |unit| ops::matmul(stream, own, unit.weight(table)?.t(), logits, Write::Set))?;
        ops::cross_entropy(stream, logits, targets.view(), None, losses.view(), Some(pass.loss_scale()))?;
        pass.add_loss(losses.view())?;

        pass.backward(head, |unit| {
            unit.main_grad(table)?.accumulate_matmul(logits, own)?;
            ops::matmul(stream, logits, unit.weight(table)?, own, Write::Set)
        })?;
        pass.backward(mixture, |unit| {
            unit.all_to_all(own, output)?;
            for (tokens, rows) in parts.clone() {
                let dy = output.slice_rows(tokens.clone())?;
                let x = arrived.slice_rows(tokens.clone())?;
                unit.main_grad(experts)?.slice_rows(rows.clone())?.accumulate_matmul(dy, x)?;
                ops::matmul(
                    stream,
                    dy,
                    unit.weight(experts)?.slice_rows(rows)?,
                    gradient.slice_rows(tokens)?,
                    Write::Set,
                )?;
            }
            unit.all_to_all(gradient, own)
        })?;
        pass.backward(embed, |unit| {
            unit.main_grad(table)?.write_sparse(|grad| ops::embedding_backward(stream, own, ids.view(), grad))
        })?;

        loss = step.finish(TOKENS as u64)?.loss();
        if world.rank() == 0 && number % 10 == 0 {
            println!("step {number:2}  loss {loss:.4}");
        }
    }
    Ok(loss)
}

fn main() -> Result<()> {
    let losses = World::run_threads(4, train).into_iter().collect::<Result<Vec<_>>>()?;
    if losses[0] < 0.05 { Ok(()) } else { Err(Error::caller("the experts did not learn")) }
}
