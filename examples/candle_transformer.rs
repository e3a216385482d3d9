//! A small Llama-style transformer, written in candle and trained sharded on the bytes of a text.
//!
//! ```text
//! cargo run --release --features candle --example candle_transformer -- [RANKS [STEPS [TEXT_FILE]]]
//! ```
//!
//! With `RANKS` above 1 it starts that many processes. Otherwise it joins a launcher's job, or runs alone. With the
//! feature `candle-cuda` it needs a GPU for each rank, and trains in bf16.

use std::process::ExitCode;

use candle_core::{DType, Device, IndexOp, Module, Result, Tensor};
use candle_nn::{Embedding, Init, VarBuilder};
use flatshard::candle::nn::{self, Linear, RmsNorm};
use flatshard::candle::{MicroBatch, Sharded};
use flatshard::{AdamW, Error, Launch, Options, Precision, World};

type Outcome<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const WIDTH: usize = 32;
const HEADS: usize = 2;
const LAYERS: usize = 2;
const LENGTH: usize = 16;
/// Micro-batches in a step, over all ranks, and the samples in each.
const MICRO_BATCHES: usize = 2;
const SAMPLES: usize = 2;
const TEXT: &str = "every rank keeps a shard, and gathers a unit only while it runs. ";

struct Block {
    attention_norm: RmsNorm,
    qkv: Linear,
    out: Linear,
    mlp_norm: RmsNorm,
    up: Linear,
    down: Linear,
}

impl Block {
    fn new(vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            attention_norm: nn::rms_norm(WIDTH, 1e-5, vb.pp("attention_norm"))?,
            qkv: nn::linear_no_bias(WIDTH, 3 * WIDTH, vb.pp("qkv"))?,
            out: nn::linear_no_bias(WIDTH, WIDTH, vb.pp("out"))?,
            mlp_norm: nn::rms_norm(WIDTH, 1e-5, vb.pp("mlp_norm"))?,
            up: nn::linear_no_bias(WIDTH, 4 * WIDTH, vb.pp("up"))?,
            down: nn::linear_no_bias(2 * WIDTH, WIDTH, vb.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let (batch, length, _) = x.dims3()?;
        let size = WIDTH / HEADS;
        let qkv = x.apply(&self.attention_norm)?.apply(&self.qkv)?.reshape((batch, length, 3 * HEADS, size))?;
        let qkv = qkv.transpose(1, 2)?.chunk(3, 1)?;
        let q = nn::rotary_emb::rope(&qkv[0], cos, sin)?;
        let k = nn::rotary_emb::rope(&qkv[1], cos, sin)?;
        let attended = nn::ops::sdpa(&q, &k, &qkv[2], None, true, (size as f32).powf(-0.5), 1.0)?;
        let x = (x + attended.transpose(1, 2)?.reshape(x.shape())?.apply(&self.out)?)?;
        &x + candle_nn::ops::swiglu(&x.apply(&self.mlp_norm)?.apply(&self.up)?)?.apply(&self.down)?
    }
}

struct Transformer {
    embed: Embedding,
    blocks: Vec<Block>,
    norm: RmsNorm,
    head: Linear,
    cos: Tensor,
    sin: Tensor,
}

impl Transformer {
    fn new(vb: VarBuilder) -> Result<Self> {
        let table = vb.get_with_hints((256, WIDTH), "embed.weight", Init::Randn { mean: 0.0, stdev: 0.2 })?;
        let half = WIDTH / HEADS / 2;
        let angle = |index: usize| (index / half) as f32 / 1e4f32.powf((index % half) as f32 / half as f32);
        let angles = Tensor::from_iter((0..LENGTH * half).map(angle), vb.device())?.reshape((LENGTH, half))?;
        Ok(Self {
            embed: Embedding::new(table.clone(), WIDTH),
            blocks: (0..LAYERS).map(|index| Block::new(vb.pp("layers").pp(index))).collect::<Result<_>>()?,
            norm: nn::rms_norm(WIDTH, 1e-5, vb.pp("norm"))?,
            head: Linear::new(table, None),
            cos: angles.cos()?.to_dtype(vb.dtype())?,
            sin: angles.sin()?.to_dtype(vb.dtype())?,
        })
    }

    /// The only change from plain candle: each unit's code runs inside `pass.forward`.
    fn logits(&self, pass: &mut MicroBatch, tokens: &Tensor) -> Result<Tensor> {
        let mut x = pass.forward("embed", || self.embed.forward(tokens))?;
        for (index, block) in self.blocks.iter().enumerate() {
            x = pass.forward(&format!("layers.{index}"), || block.forward(&x, &self.cos, &self.sin))?;
        }
        pass.forward("head", || x.apply(&self.norm)?.apply(&self.head))?.to_dtype(DType::F32)
    }
}

/// This rank's micro-batches of a step: windows of the text, the same ones on any number of ranks.
fn micro_batches(text: &[u8], step: usize, world: &World, device: &Device) -> Result<Vec<Tensor>> {
    let window = |sample: usize| (0..=LENGTH).map(move |place| u32::from(text[(sample * 7919 + place) % text.len()]));
    let batch = |index: usize| {
        let first = (step * MICRO_BATCHES + index) * SAMPLES;
        Tensor::from_iter((first..first + SAMPLES).flat_map(window), device)?.reshape((SAMPLES, LENGTH + 1))
    };
    (world.rank()..MICRO_BATCHES).step_by(world.size()).map(batch).collect()
}

/// Runs a training step or an evaluation, and returns its loss over all ranks.
fn run(model: &Transformer, mut step: flatshard::candle::Step, batches: &[Tensor]) -> Outcome<f64> {
    for batch in batches {
        let mut pass = step.micro_batch()?;
        let logits = model.logits(&mut pass, &batch.i((.., ..LENGTH))?)?;
        let loss = candle_nn::loss::cross_entropy(&logits.flatten_to(1)?, &batch.i((.., 1..))?.flatten_all()?)?;
        pass.finish(&loss, SAMPLES * LENGTH)?;
    }
    Ok(step.finish()?.loss())
}

fn train(world: &World, steps: usize, text: &[u8]) -> Outcome<()> {
    let device = Device::cuda_if_available(world.local_rank())?;
    let precision = if device.is_cuda() { Precision::Bf16 } else { Precision::Fp32 };
    let mut builder = Sharded::builder(Options::new().precision(precision), &device)?.unit("embed", ["embed"]);
    let model = Transformer::new(builder.var_builder())?;
    for name in (0..LAYERS).map(|index| format!("layers.{index}")) {
        builder = builder.unit(&name, [&name]);
    }
    // The head is tied to the embedding, so it names that too.
    let mut sharded = builder.unit("head", ["norm", "embed"]).optimizer(AdamW::new(0.01)).build(world)?;

    let probe = micro_batches(text, steps, world, &device)?;
    let before = run(&model, sharded.evaluate(probe.len())?, &probe)?;
    for step in 0..steps {
        let batches = micro_batches(text, step, world, &device)?;
        let loss = run(&model, sharded.step(batches.len())?, &batches)?;
        if world.rank() == 0 && (step + 1) % 5 == 0 {
            println!("step {:3}  loss {loss:.4}", step + 1);
        }
    }
    let after = run(&model, sharded.evaluate(probe.len())?, &probe)?;
    if world.rank() == 0 {
        let ranks = world.size();
        let place = sharded.engine().device();
        println!("on {ranks} × {place}, the loss of one more batch went from {before:.4} to {after:.4}");
    }
    if after < before { Ok(()) } else { Err("the model learned nothing".into()) }
}

fn main() -> Outcome<ExitCode> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let number = |index: usize, default: usize| {
        let parse =
            |text: &String| text.parse().map_err(|_| format!("{text} is no count: give [RANKS [STEPS [FILE]]]"));
        arguments.get(index).map_or(Ok(default), parse)
    };
    let ranks = number(0, 1)?;
    let steps = number(1, 20)?;
    let text = match arguments.get(2) {
        Some(path) => std::fs::read(path).map_err(|cause| format!("cannot read {path}: {cause}"))?,
        None => TEXT.into(),
    };
    if text.is_empty() {
        return Err("the text is empty".into());
    }
    if ranks != 1 {
        let launch = Launch::new(std::env::current_exe()?).args(["1"]).args(&arguments[1..]);
        return Ok(launch.nproc_per_node(ranks).run()?);
    }
    Ok(World::run(None, |world| train(world, steps, &text).map_err(Error::caller)))
}
