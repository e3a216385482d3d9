//! A tiny transformer with a tied head, and two ways to train it: in plain candle, with nothing from flatshard, and
//! sharded, with the stand-ins.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Embedding, Optimizer as _, VarBuilder, VarMap};
use flatshard_adapters::candle::{MicroBatch, Sharded, nn};
use flatshard_collectives::World;
use flatshard_fsdp::{AdamW, Options, Sgd};

use crate::support::{Outcome, flat, values};

const VOCABULARY: usize = 19;
const WIDTH: usize = 12;
const HEADS: usize = 2;
const LENGTH: usize = 5;
const LAYERS: usize = 2;
/// The rows of a step's micro-batches. Two ranks get unequal numbers of them, and their sizes differ.
const ROWS: [usize; 3] = [2, 1, 1];

type Layer = Box<dyn Module>;

fn linear(plain: bool, inputs: usize, outputs: usize, bias: bool, vb: VarBuilder) -> Result<Layer> {
    Ok(match plain {
        true => Box::new(candle_nn::linear_b(inputs, outputs, bias, vb)?),
        false => Box::new(nn::linear_b(inputs, outputs, bias, vb)?),
    })
}

fn rms_norm(plain: bool, vb: VarBuilder) -> Result<Layer> {
    Ok(match plain {
        true => Box::new(candle_nn::rms_norm(WIDTH, 1e-5, vb)?.into_inner()),
        false => Box::new(nn::rms_norm(WIDTH, 1e-5, vb)?),
    })
}

struct Block {
    plain: bool,
    norm: Layer,
    qkv: Layer,
    up: Layer,
    down: Layer,
}

impl Block {
    fn new(plain: bool, vb: VarBuilder) -> Result<Self> {
        Ok(Self {
            plain,
            norm: rms_norm(plain, vb.pp("norm"))?,
            qkv: linear(plain, WIDTH, 3 * WIDTH, false, vb.pp("qkv"))?,
            up: linear(plain, WIDTH, 17, true, vb.pp("up"))?,
            down: linear(plain, 17, WIDTH, true, vb.pp("down"))?,
        })
    }

    fn forward(&self, x: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
        let qkv = self.qkv.forward(&self.norm.forward(x)?)?.reshape(((), LENGTH, 3 * HEADS, WIDTH / HEADS))?;
        let part = |index: usize| qkv.narrow(2, index * HEADS, HEADS)?.transpose(1, 2)?.contiguous();
        let rope = if self.plain { candle_nn::rotary_emb::rope_slow } else { nn::rotary_emb::rope };
        let q = rope(&part(0)?, cos, sin)?;
        let k = rope(&part(1)?, cos, sin)?;
        let v = part(2)?;
        let attended = if self.plain {
            let mask = Tensor::tril2(LENGTH, DType::F32, x.device())?.log()?;
            candle_nn::ops::softmax(&(q.matmul(&k.t()?)? * 0.5)?.broadcast_add(&mask)?, 3)?.matmul(&v)?
        } else {
            nn::ops::sdpa(&q, &k, &v, None, true, 0.5, 1.0)?
        };
        let x = (x + attended.transpose(1, 2)?.reshape(x.shape())?)?;
        &x + self.down.forward(&self.up.forward(&x)?.silu()?)?
    }
}

pub struct Transformer {
    embed: Embedding,
    blocks: Vec<Block>,
    norm: Layer,
    head: Layer,
    angles: [Tensor; 2],
}

impl Transformer {
    fn new(plain: bool, vb: VarBuilder) -> Result<Self> {
        let embed = candle_nn::embedding(VOCABULARY, WIDTH, vb.pp("embed"))?;
        let blocks = (0..LAYERS).map(|index| Block::new(plain, vb.pp("layers").pp(index))).collect::<Result<_>>()?;
        let head: Layer = match plain {
            true => Box::new(candle_nn::Linear::new(embed.embeddings().clone(), None)),
            false => Box::new(nn::Linear::new(embed.embeddings().clone(), None)),
        };
        let angles = (values(&[LENGTH, WIDTH / HEADS / 2], 1) * 3.0)?.to_device(vb.device())?;
        let angles = [angles.cos()?.to_dtype(vb.dtype())?, angles.sin()?.to_dtype(vb.dtype())?];
        Ok(Self { embed, blocks, norm: rms_norm(plain, vb.pp("norm"))?, head, angles })
    }

    fn loss(&self, mut pass: Option<&mut MicroBatch>, step: usize, rows: Range<usize>) -> Result<Tensor> {
        let token = |row: usize, place: usize| ((step * 5 + row * 7 + place * (1 + row % 2)) % VOCABULARY) as u32;
        let text = rows.flat_map(|row| (0..=LENGTH).map(move |place| token(row, place)));
        let text = Tensor::from_iter(text, self.angles[0].device())?.reshape(((), LENGTH + 1))?;
        let mut unit = |name: &str, work: &dyn Fn() -> Result<Tensor>| match &mut pass {
            Some(pass) => pass.forward(name, work),
            None => work(),
        };
        let mut x = unit("embed", &|| self.embed.forward(&text.narrow(1, 0, LENGTH)?))?;
        for (index, block) in self.blocks.iter().enumerate() {
            x = unit(&format!("layers.{index}"), &|| block.forward(&x, &self.angles[0], &self.angles[1]))?;
        }
        let logits = unit("head", &|| self.head.forward(&self.norm.forward(&x)?))?.to_dtype(DType::F32)?;
        candle_nn::loss::cross_entropy(&logits.flatten_to(1)?, &text.narrow(1, 1, LENGTH)?.flatten_all()?)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Method {
    AdamW,
    Sgd,
}

#[derive(Debug, Default, PartialEq)]
pub struct Run {
    pub losses: Vec<f64>,
    /// All of them, in the order of their names.
    pub weights: Vec<f64>,
}

pub fn first_weights() -> Result<HashMap<String, Tensor>> {
    let map = VarMap::new();
    Transformer::new(true, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    let sorted: BTreeMap<_, _> = map.data().lock().unwrap().clone().into_iter().collect();
    let weight = |(salt, (name, variable)): (usize, (String, candle_core::Var))| {
        let centre = if name.contains("norm") { 1.0 } else { 0.0 };
        Ok((name, values(variable.dims(), salt).affine(0.3, centre)?))
    };
    sorted.into_iter().enumerate().map(weight).collect()
}

/// One process, one batch a step, and candle's own optimizers.
pub fn train_plain(method: Method, steps: usize) -> Outcome<Run> {
    let mut map = VarMap::new();
    let model = Transformer::new(true, VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu))?;
    map.set(first_weights()?.into_iter())?;
    let settings = candle_nn::ParamsAdamW { lr: 0.01, beta1: 0.9, beta2: 0.95, eps: 1e-8, weight_decay: 0.1 };
    let mut adam = candle_nn::AdamW::new(map.all_vars(), settings)?;
    let mut sgd = candle_nn::SGD::new(map.all_vars(), 0.1)?;
    let mut run = Run::default();
    for step in 0..steps {
        let loss = model.loss(None, step, 0..ROWS.iter().sum())?;
        match method {
            Method::AdamW => adam.backward_step(&loss)?,
            Method::Sgd => sgd.backward_step(&loss)?,
        }
        run.losses.extend(flat(&loss));
    }
    let sorted: BTreeMap<_, _> = map.data().lock().unwrap().clone().into_iter().collect();
    run.weights = sorted.values().flat_map(|variable| flat(variable)).collect();
    Ok(run)
}

pub struct Trainer {
    model: Transformer,
    pub sharded: Sharded,
}

impl Trainer {
    pub fn new(world: &World, device: &Device, options: Options, method: Method) -> Outcome<Self> {
        let mut builder = Sharded::builder(options.clip_grad(0.0), device)?.unit("embed", ["embed"]);
        let model = Transformer::new(false, builder.var_builder())?;
        for name in (0..LAYERS).map(|index| format!("layers.{index}")) {
            builder = builder.unit(&name, [&name]);
        }
        let builder = match method {
            Method::AdamW => builder.optimizer(AdamW::new(0.01)).configure("", |spec, id| spec.weight_decay(id, 0.1)),
            Method::Sgd => builder.optimizer(Sgd::new(0.1)),
        };
        let mut sharded = builder.unit("head", ["norm", "embed"]).build(world)?;
        sharded.load_weights(&VarBuilder::from_tensors(first_weights()?, DType::F32, &Device::Cpu))?;
        Ok(Self { model, sharded })
    }

    /// The loss on the next step's data.
    pub fn step(&mut self, training: bool) -> Outcome<f64> {
        let world = self.sharded.engine().world();
        let number = self.sharded.engine().steps() as usize;
        let mine: Vec<_> = (world.rank()..ROWS.len()).step_by(world.size()).collect();
        let mut step = if training { self.sharded.step(mine.len())? } else { self.sharded.evaluate(mine.len())? };
        for index in mine {
            let mut pass = step.micro_batch()?;
            let first = ROWS[..index].iter().sum();
            let loss = self.model.loss(Some(&mut pass), number, first..first + ROWS[index])?;
            assert_eq!(loss.track_op(), training);
            pass.finish(&loss, ROWS[index] * LENGTH)?;
        }
        Ok(step.finish()?.loss())
    }

    pub fn train(&mut self, steps: usize) -> Outcome<Run> {
        let losses = (0..steps).map(|_| self.step(true)).collect::<Outcome<_>>()?;
        let mut names: Vec<_> = self.sharded.engine().spec().params().map(|param| param.name()).collect();
        names.sort_unstable();
        let weights = names.into_iter().flat_map(|name| flat(&self.sharded.read_param(name).unwrap())).collect();
        Ok(Run { losses, weights })
    }
}
