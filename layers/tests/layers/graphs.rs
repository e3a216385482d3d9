//! Random graphs. Fusion, pooled memory and recomputation must change nothing.

use flatshard_fsdp::testing::LoopCheck;
use flatshard_fsdp::{AdamW, Fsdp, MemoryKind, ModelSpec, Options, Plan, Precision};
use flatshard_kernels::{Device, Result};
use flatshard_layers::{
    Activation, AttentionConfig, Batch, EmbeddingConfig, Gradients, Graph, LinearConfig, MlpConfig, Model,
    ModelOptions, NormConfig, Pooling, RopeConfig, Rows, Shape, Value,
};

use crate::support::{Bench, Ends, Start, VOCAB, bilinear, gap, on_both_devices, options, random};

const HIDDEN: usize = 16;

struct Draw<'a, 'b> {
    graph: &'a mut Graph<'b>,
    rng: fastrand::Rng,
    /// Whether each value is made an output, which leaves nothing to fuse or to share.
    is_plain: bool,
    has_dropout: bool,
    names: usize,
}

impl Draw<'_, '_> {
    fn name(&mut self) -> String {
        self.names += 1;
        format!("layer{}", self.names)
    }

    fn then(&mut self, x: Value, layer: impl FnOnce(&mut Graph, Value, &str) -> Value) -> Value {
        if self.rng.u8(..12) == 0 {
            let name = self.name();
            self.graph.unit(&name);
        }
        let name = self.name();
        let y = layer(self.graph, x, &name);
        if self.is_plain {
            self.graph.output(y);
        }
        y
    }

    fn maybe(&mut self, x: Value, layer: impl FnOnce(&mut Graph, Value, &str) -> Value) -> Value {
        if self.rng.bool() { self.then(x, layer) } else { x }
    }

    fn dropout(&self) -> f32 {
        if self.has_dropout { 0.25 } else { 0.0 }
    }

    /// A residual connection, or now and then one whose branch goes to another value.
    fn residual(&mut self, x: Value, other: Value) -> Value {
        let dropout = self.dropout();
        let kind = self.rng.u8(..4);
        let mut branch = self.maybe(x, |graph, x, name| graph.norm(x, &NormConfig::layer(name, HIDDEN, 0.1)));
        branch = self.then(branch, |graph, x, name| match kind {
            0 => graph.attention(x, &AttentionConfig::causal(name, HIDDEN, 2).rope(RopeConfig::new(10.0, 8))),
            1 => graph.attention(x, &AttentionConfig::bidirectional(name, HIDDEN, 2).dropout(dropout)),
            2 => graph.mlp(x, &MlpConfig::gated(name, HIDDEN, HIDDEN, Activation::Silu).bias(false)),
            _ => graph.mlp(x, &MlpConfig::new(name, HIDDEN, 2 * HIDDEN, Activation::Gelu)),
        });
        branch = self.maybe(branch, |graph, x, name| graph.norm(x, &NormConfig::rms(name, HIDDEN, 0.1)));
        branch = self.maybe(branch, |graph, x, _| graph.dropout(x, dropout));
        match self.rng.u8(..6) {
            0 => self.then(branch, |graph, branch, _| graph.add(branch, other)),
            1 => self.then(branch, |graph, branch, _| graph.add(branch, x)),
            _ => self.then(branch, |graph, branch, _| graph.add(x, branch)),
        }
    }

    fn layers(&mut self, start: Start) -> Ends {
        let dropout = self.dropout();
        let mut values = vec![start.x];
        let mut ends = Ends::default();
        for _ in 0..self.rng.usize(2..8) {
            if self.rng.u8(..3) == 0 {
                let name = self.name();
                self.graph.unit(&name);
            }
            let x = values[values.len() - 1];
            let other = values[self.rng.usize(..values.len())];
            let y = match self.rng.u8(..14) {
                0 => self.then(x, |graph, x, name| graph.linear(x, &LinearConfig::new(name, HIDDEN, HIDDEN))),
                1 => self.then(x, |graph, x, name| graph.norm(x, &NormConfig::rms(name, HIDDEN, 0.1))),
                2 => self.then(x, |graph, x, _| graph.activation(x, Activation::Tanh)),
                3 => self.then(x, |graph, x, _| graph.dropout(x, dropout)),
                4 => self.then(x, |graph, x, _| graph.add(other, x)),
                5 => {
                    let gate = self.then(other, |graph, x, _| graph.activation(x, Activation::Sigmoid));
                    self.then(x, |graph, x, name| bilinear(graph, name, x, gate))
                }
                6 => {
                    let table = |name: &str| EmbeddingConfig::new(name, VOCAB, HIDDEN);
                    let embedded = self.then(x, |graph, _, name| graph.embedding(start.tokens, &table(name)));
                    self.then(x, |graph, x, _| graph.multiply(x, embedded))
                }
                _ => self.residual(x, other),
            };
            values.push(y);
            match self.rng.u8(..10) {
                0 => ends.outputs.push(y),
                1 => ends.losses.push((self.graph.cross_entropy(y), y.shape(), true)),
                _ => {}
            }
        }
        let pooled = self.then(values[values.len() - 1], |graph, x, _| graph.pool(x, Pooling::Mean));
        ends.outputs.dedup();
        ends.outputs.push(self.maybe(pooled, |graph, x, _| graph.dropout(x, dropout)));
        ends
    }
}

#[derive(Clone, Copy)]
struct Case<'a> {
    device: &'a Device,
    seed: u64,
    precision: Precision,
    is_plain: bool,
    has_dropout: bool,
}

impl Case<'_> {
    fn bench(self, options: &ModelOptions) -> Result<Bench> {
        let Self { device, seed, precision, is_plain, has_dropout } = self;
        let options = options.clone().fp8(precision == Precision::Fp8);
        Bench::new(device, &options, Options::new().precision(precision), HIDDEN, |graph, start| {
            Draw { graph, rng: fastrand::Rng::with_seed(seed), is_plain, has_dropout, names: 0 }.layers(start)
        })
    }

    /// The results, and then all gradients. It runs twice, so that the second run meets the memory of the first.
    fn numbers(self, options: &ModelOptions) -> Result<Vec<Vec<f32>>> {
        let mut bench = self.bench(options)?;
        bench.run(true)?;
        Ok([vec![bench.run(true)?.results], bench.gradients()?].concat())
    }
}

fn cases(device: &Device, on_cpu: u64) -> impl Iterator<Item = Case<'_>> {
    let count = if device.is_cuda() { on_cpu / 5 } else { on_cpu };
    (0..count).map(|seed| Case { device, seed, precision: Precision::Fp32, is_plain: false, has_dropout: true })
}

fn gradients_match_finite_differences(device: &Device) -> Result<()> {
    for case in cases(device, 100) {
        println!("seed {}", case.seed);
        let mut bench = case.bench(&options().recompute(true))?;
        bench.check_gradient(&bench.params.clone())?;
    }
    Ok(())
}

fn fusion_and_shared_memory_change_only_roundings(device: &Device) -> Result<()> {
    for case in cases(device, 200) {
        let got = case.numbers(&options())?;
        let want = Case { is_plain: true, ..case }.numbers(&options())?;
        let distance = gap(&got.concat(), &want.concat());
        assert!(distance < 1e-5, "seed {}: {distance}", case.seed);
    }
    Ok(())
}

fn recomputation_keeps_the_bits_in_every_precision(device: &Device) -> Result<()> {
    for case in cases(device, 240) {
        let precision = [Precision::Fp32, Precision::Bf16, Precision::Fp8][case.seed as usize % 3];
        let options = if case.seed % 4 == 0 { options().freeze("start") } else { options() };
        let case = Case { precision, ..case };
        let kept = match case.numbers(&options) {
            Err(error) if ["is frozen", "no trained parameter"].iter().any(|why| error.to_string().contains(why)) => {
                continue;
            }
            numbers => numbers?,
        };
        assert!(kept.concat().iter().all(|number| number.is_finite()), "seed {}", case.seed);
        assert!(kept == case.numbers(&options.recompute(true))?, "seed {}", case.seed);
    }
    Ok(())
}

/// A scale that no writer fitted would stay zero, and one that was fitted to a part would overflow.
fn fp8_is_as_near_to_fp32_as_its_bits_allow(device: &Device) -> Result<()> {
    for case in cases(device, 80) {
        let want = case.numbers(&options())?.concat();
        let distance = |precision| Result::Ok(gap(&Case { precision, ..case }.numbers(&options())?.concat(), &want));
        let [bf16, fp8] = [distance(Precision::Bf16)?, distance(Precision::Fp8)?];
        // Its roundings are 16 times those of bf16, and how far either goes is chance.
        assert!(fp8 < 3.0 * 16.0 * bf16, "seed {}: {fp8} in FP8, and {bf16} in bf16", case.seed);
    }
    Ok(())
}

fn a_model_without_a_backward_pass_gives_the_same_bits(device: &Device) -> Result<()> {
    for case in cases(device, 150) {
        let case = Case { has_dropout: false, ..case };
        let trained = case.bench(&options())?.run(false)?;
        assert_eq!(case.bench(&options().forward_only(true))?.run(false)?, trained, "seed {}", case.seed);
    }
    Ok(())
}

on_both_devices!(
    gradients_match_finite_differences,
    fusion_and_shared_memory_change_only_roundings,
    recomputation_keeps_the_bits_in_every_precision,
    fp8_is_as_near_to_fp32_as_its_bits_allow,
    a_model_without_a_backward_pass_gives_the_same_bits,
);

#[test]
fn any_graph_trains_alike_on_any_mesh_and_through_a_resume() -> Result<()> {
    for seed in 0..6 {
        let check = LoopCheck::new().cases(5).seed(seed).precisions(&[Precision::Fp32, Precision::Bf16]);
        let outcome = check.run(
            || Ok(Device::cpu_with_threads(1)),
            |trial| {
                let mut spec = ModelSpec::new();
                let mut graph = Graph::new(&mut spec, &ModelOptions::new(2, 3).recompute(seed % 2 == 0));
                graph.unit("start");
                let tokens = graph.ids("tokens", Rows::Tokens);
                let x = graph.embedding(tokens, &EmbeddingConfig::new("start", VOCAB, HIDDEN).init_std(1.0));
                let rng = fastrand::Rng::with_seed(seed);
                let mut draw = Draw { graph: &mut graph, rng, is_plain: false, has_dropout: true, names: 0 };
                let last = *draw.layers(Start { x, tokens }).outputs.last().unwrap();
                let loss = graph.mse_loss(last);
                let blueprint = graph.finish()?;
                let mut fsdp = trial.build(Fsdp::builder(spec).optimizer(AdamW::new(0.01)))?;
                let model = Model::new(blueprint, &fsdp)?;
                trial.train(&mut fsdp, |fsdp, number, micro_batches| {
                    let mut step = fsdp.step(micro_batches.len())?;
                    for &index in micro_batches {
                        let ids = Vec::from_iter((0..6).map(|place| ((place * (number + 2) + index) % VOCAB) as u32));
                        let targets = random(index as u64, 2 * HIDDEN, 1.0);
                        let mut pass = step.micro_batch()?;
                        model.forward(&mut pass, &Batch::new(2, 3).ids(tokens, &ids).targets(loss, &targets))?;
                        model.backward(&mut pass, Gradients::new().loss(loss))?;
                    }
                    step.finish(2 * micro_batches.len() as u64)
                })
            },
        );
        outcome.map_err(|error| error.context(format_args!("graph {seed}")))?;
    }
    Ok(())
}

/// The bytes of a stack of pre-norm blocks, as a number of hidden states.
fn hidden_states_of_memory(blocks: usize, options: ModelOptions) -> Result<u64> {
    let mut spec = ModelSpec::new();
    let mut graph = Graph::new(&mut spec, &options);
    let mut x = graph.input("features", Shape::tokens(HIDDEN));
    for block in 0..blocks {
        graph.unit(format!("{block}"));
        graph.prefix(format!("{block}"));
        for name in ["first", "second"] {
            let normed = graph.norm(x, &NormConfig::rms(name, HIDDEN, 0.1));
            let branch = graph.mlp(normed, &MlpConfig::new(name, HIDDEN, HIDDEN, Activation::Gelu));
            let branch = graph.dropout(branch, 0.1);
            x = graph.add(x, branch);
        }
    }
    graph.output(x);
    graph.finish()?;
    let bytes = Plan::new(&spec, &Options::new(), 1, 0)?.memory_bytes(MemoryKind::Activations);
    Ok(bytes as u64 / (1024 * HIDDEN as u64 * 4))
}

#[test]
fn a_block_keeps_only_what_its_fused_layers_need() -> Result<()> {
    let room = ModelOptions::new(1, 1024);
    // Two residual connections, each with its input and its MLP's first output. Or only the block's input. Or nothing.
    for (options, per_block) in [(room.clone(), 4), (room.clone().recompute(true), 1), (room.forward_only(true), 0)] {
        let growth = hidden_states_of_memory(8, options.clone())? - hidden_states_of_memory(3, options)?;
        assert_eq!(growth, 5 * per_block);
    }
    Ok(())
}
