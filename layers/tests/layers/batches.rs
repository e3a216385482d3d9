//! A sample's results do not depend on how it is batched: alone, padded or packed.

use std::sync::{Arc, Mutex};

use flatshard_collectives::World;
use flatshard_fsdp::{BackwardUnit, Fsdp, ModelSpec, Options, Precision, Sgd, Unit};
use flatshard_kernels::{Device, Result, View, ops};
use flatshard_layers::{
    AttentionConfig, Batch, Context, EmbeddingConfig, Gradients, Graph, Ids, Layer, LinearConfig, LmHeadConfig, Loss,
    Model, ModelOptions, Pooling, RopeConfig, Rows, Shape, Value,
};

use crate::support::{VOCAB, gap, on_both_devices, random};

const SAMPLES: [&[u32]; 3] = [&[3, 1, 4, 1, 5], &[9, 2], &[6, 5, 10]];

/// An encoder with dropout, a loss on each token, and one on each sample.
struct Encoder {
    fsdp: Fsdp,
    model: Model,
    tokens: Ids,
    of_tokens: Loss,
    of_samples: Loss,
    pooled: Value,
}

/// The step's summed loss, the pooled rows, and all gradients.
type Numbers = [Vec<f32>; 3];

impl Encoder {
    fn new(device: &Device, is_causal: bool) -> Result<Self> {
        let mut spec = ModelSpec::new();
        let mut graph = Graph::new(&mut spec, &ModelOptions::new(3, 6));
        graph.unit("all");
        let tokens = graph.ids("tokens", Rows::Tokens);
        let x = graph.embedding(tokens, &EmbeddingConfig::new("table", VOCAB, 12).init_std(1.0));
        let mut attention = AttentionConfig::causal("attn", 12, 2).rope(RopeConfig::new(10.0, 6)).dropout(0.2);
        attention.is_causal = is_causal;
        let x = graph.attention(x, &attention.init_std(0.3));
        let x = graph.dropout(x, 0.2);
        let of_tokens = graph.cross_entropy(x);
        let [first, last, mean] = [Pooling::First, Pooling::Last, Pooling::Mean].map(|how| graph.pool(x, how));
        let ends = graph.concat(first, last);
        let pooled = graph.concat(ends, mean);
        let pooled = graph.dropout(pooled, 0.2);
        graph.output(pooled);
        let of_samples = graph.mse_loss(pooled);
        let blueprint = graph.finish()?;
        let fsdp = Fsdp::builder(spec).optimizer(Sgd::new(0.0)).build(&World::alone(), device)?;
        Ok(Self { model: Model::new(blueprint, &fsdp)?, fsdp, tokens, of_tokens, of_samples, pooled })
    }

    /// Each micro-batch is a layout, its tokens, and the numbers of its samples.
    fn run(&mut self, micro_batches: &[(Batch, &[u32], &[u64])]) -> Result<Numbers> {
        let mut step = self.fsdp.step(micro_batches.len())?;
        let mut pooled = Vec::new();
        for (layout, tokens, samples) in micro_batches {
            let targets = Vec::from_iter(samples.iter().flat_map(|&sample| random(sample, 36, 1.0)));
            let batch = layout.clone().ids(self.tokens, tokens).sample_ids(samples);
            let batch = batch.labels(self.of_tokens, tokens).targets(self.of_samples, &targets);
            self.model.train(&mut step.micro_batch()?, &batch)?;
            pooled.extend(self.model.read(self.pooled)?);
        }
        let loss = step.discard(1)?.loss() as f32;
        let ids = Vec::from_iter(self.fsdp.spec().params().map(|param| param.id()));
        let gradients: Vec<_> = ids.into_iter().map(|id| self.fsdp.read_main_grad(id)).collect::<Result<_>>()?;
        Ok([vec![loss], pooled, gradients.concat()])
    }
}

fn padded_and_packed_samples_give_what_they_give_alone(device: &Device) -> Result<()> {
    let right = [3, 1, 4, 1, 5, 0, 9, 2, 0, 0, 0, 0, 6, 5, 10, 0, 0, 0];
    let left = [3, 1, 4, 1, 5, 0, 0, 0, 9, 2, 0, 6, 5, 10, 0];
    let [right_mask, left_mask] = [&right[..], &left].map(|tokens| Vec::from_iter(tokens.iter().map(|&id| id != 0)));
    let packed = SAMPLES.concat();
    let places = [0, 1, 2, 3, 4, 0, 1, 0, 1, 2];
    for is_causal in [true, false] {
        let mut encoder = Encoder::new(device, is_causal)?;
        let alone = |sample: usize, id| (Batch::new(1, SAMPLES[sample].len()), SAMPLES[sample], id);
        let want = encoder.run(&[alone(0, &[0][..]), alone(1, &[1]), alone(2, &[2])])?;
        for (layout, tokens) in [
            (Batch::new(3, 6).attention_mask(&right_mask), &right[..]),
            (Batch::new(3, 5).attention_mask(&left_mask), &left),
            (Batch::new(1, 10).packed(&places), &packed),
            (Batch::new(2, 5).packed(&places), &packed),
        ] {
            let got = encoder.run(&[(layout.clone(), tokens, &[0, 1, 2])])?;
            for (got, want) in got.iter().zip(&want) {
                assert!(gap(got, want) < 1e-5, "{layout:?}: {got:?} is not {want:?}");
            }
        }
    }
    Ok(())
}

/// `y = x · Wᵀ` with the loss `y · 1`, so the gradient is `x`.
fn inputs_and_gradients_come_from_either_side_and_meet_the_loss_scale_once(device: &Device) -> Result<()> {
    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, &ModelOptions::new(1, 1));
    graph.unit("all");
    let x = graph.input("x", Shape::tokens(2));
    let y = graph.linear(x, &LinearConfig::new("w", 2, 1).bias(false));
    graph.output(y);
    let blueprint = graph.finish()?;
    let weight = spec.params().next().unwrap().id();
    let options = Options::new().precision(Precision::Fp16).initial_loss_scale(64.0).clip_grad(0.0);
    let mut fsdp = Fsdp::builder(spec).options(options).optimizer(Sgd::new(1.0)).build(&World::alone(), device)?;
    let model = Model::new(blueprint, &fsdp)?;
    fsdp.write_param(weight, &[1.0, 1.0])?;

    let x_on_device = device.tensor(&[0.5f32, 0.25], 1, 2)?;
    let scaled_one = device.tensor(&[64.0f32], 1, 1)?;
    let mut step = fsdp.step(2)?;
    let mut pass = step.micro_batch()?;
    model.forward(&mut pass, &Batch::new(1, 1).input(x, &[2.0, 4.0]))?;
    assert_eq!(model.read(y)?, [6.0]);
    model.backward(&mut pass, Gradients::new().of_output(y, &[1.0]))?;
    let mut pass = step.micro_batch()?;
    model.forward(&mut pass, &Batch::new(1, 1).input_on_device(x, x_on_device.view()))?;
    model.backward(&mut pass, Gradients::new().of_output_on_device(y, scaled_one.view()))?;
    step.finish(1)?;
    assert_eq!(fsdp.read_param(weight)?, [1.0 - 2.5, 1.0 - 4.25]);
    Ok(())
}

/// Writes what it is told of the batch: each token's sample start, sample end and mask.
struct Reporter(Arc<Mutex<Vec<Vec<u32>>>>);

impl Layer for Reporter {
    fn forward(&self, unit: &Unit, cx: Context, [x]: [View; 1], y: View) -> Result<()> {
        let views = [cx.sample_starts()?, cx.sample_ends()?, cx.attention_mask()?].into_iter().flatten();
        *self.0.lock().unwrap() = views.map(|view| unit.stream().read(view)).collect::<Result<_>>()?;
        unit.stream().copy(x, y)
    }

    fn backward(&self, unit: &BackwardUnit, _: Context, _: [View; 1], dy: View, [dx]: [View; 1]) -> Result<()> {
        unit.stream().copy(dy, dx)
    }
}

fn nothing_in_the_padding_reaches_a_loss_or_a_gradient(device: &Device) -> Result<()> {
    let told = Arc::new(Mutex::new(Vec::new()));
    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, &ModelOptions::new(2, 3).logits_at_once(2 * VOCAB));
    graph.unit("all");
    let x = graph.input("x", Shape::tokens(2));
    let y = graph.linear(x, &LinearConfig::new("fc", 2, 2));
    let y = graph.layer([y], y.shape(), |_| Ok(Reporter(told.clone())));
    graph.output(y);
    let head = graph.lm_head(y, &LmHeadConfig::new("head", 2, VOCAB));
    let pooled = graph.pool(y, Pooling::Mean);
    let scores = graph.linear(pooled, &LinearConfig::new("score", 2, 2));
    let of_samples = graph.cross_entropy(scores);
    let blueprint = graph.finish()?;
    let mut fsdp = Fsdp::builder(spec).optimizer(Sgd::new(0.0)).build(&World::alone(), device)?;
    let model = Model::new(blueprint, &fsdp)?;

    let mut run = |batch: Batch, tokens: usize| {
        let mut step = fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        model.forward(&mut pass, &batch)?;
        let ones = vec![1.0; 2 * tokens];
        let gradients = Gradients::new().loss(of_samples).of_output(y, &ones);
        model
            .backward(&mut pass, gradients.of_logits(head, |unit, _, logits| ops::fill(unit.stream(), logits, 1.0)))?;
        let report = step.discard(1)?;
        Result::Ok([report.loss() as f32, report.grad_norm() as f32])
    };
    let want = run(Batch::new(1, 2).input(x, &[1.0, 2.0, 3.0, 4.0]).labels(of_samples, &[1]), 2)?;
    assert!(told.lock().unwrap().is_empty());
    let padded = [&[f32::NAN, 1e30, 1.0, 2.0, 3.0, 4.0][..], &[f32::NAN; 6]].concat();
    let mask = [false, true, true, false, false, false];
    let got = run(Batch::new(2, 3).attention_mask(&mask).input(x, &padded).labels(of_samples, &[1, 0]), 6)?;
    assert!(gap(&got, &want) < 1e-6, "{got:?} is not {want:?}");
    assert_eq!(*told.lock().unwrap(), [[0, 1, 1, 0, 0, 0], [1, 3, 3, 3, 3, 3], [0, 1, 1, 0, 0, 0]]);
    Ok(())
}

on_both_devices!(
    nothing_in_the_padding_reaches_a_loss_or_a_gradient,
    padded_and_packed_samples_give_what_they_give_alone,
    inputs_and_gradients_come_from_either_side_and_meet_the_loss_scale_once,
);
