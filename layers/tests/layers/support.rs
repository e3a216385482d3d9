use flatshard_collectives::World;
use flatshard_fsdp::{BackwardUnit, Element, Fsdp, Init, ModelSpec, Options, ParamId, ParamSpec, Sgd, Unit};
use flatshard_kernels::{Device, Result, View, Write, ops};
use flatshard_layers::{
    Batch, Buffer, Context, Gradients, Graph, Ids, Layer, LinearConfig, Loss, Model, ModelOptions, Rows, Shape, Value,
};

pub const VOCAB: usize = 11;
pub const TOKENS: [u32; 10] = [3, 1, 4, 1, 5, 9, 2, 6, 5, 10];
/// Two sequences, the second of two samples.
pub const PLACES: [u32; 10] = [0, 1, 2, 3, 4, 0, 1, 0, 1, 2];

/// Makes a CPU test and an ignored GPU test of each function that takes a `&Device`.
macro_rules! on_both_devices {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            use flatshard_kernels::{Device, Result};

            #[test]
            fn cpu() -> Result<()> {
                super::$test(&Device::cpu_with_threads(1))
            }

            #[test]
            #[ignore = "needs a CUDA GPU"]
            fn cuda() -> Result<()> {
                super::$test(&Device::cuda(0)?)
            }
        }
    )+};
}
pub(crate) use on_both_devices;

/// Larger than the batch, and with logits in chunks.
pub fn options() -> ModelOptions {
    ModelOptions::new(3, 6).samples(4).logits_at_once(4 * VOCAB)
}

pub fn random(seed: u64, len: usize, size: f32) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    Vec::from_iter((0..len).map(|_| size * (2.0 * rng.f32() - 1.0)))
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// The distance of `got` from `want`, as a share of the length of `want`.
pub fn gap(got: &[f32], want: &[f32]) -> f64 {
    let difference = Vec::from_iter(got.iter().zip(want).map(|(got, want)| got - want));
    assert_eq!(got.len(), want.len());
    (dot(&difference, &difference) / dot(want, want).max(1e-6)).sqrt()
}

/// A layer of one's own: `y = (a · Wᵀ) * b`, with the product in brackets saved.
pub struct Bilinear {
    weight: ParamId,
    projected: Buffer,
    d_projected: Buffer,
}

pub fn bilinear(graph: &mut Graph, name: &str, a: Value, b: Value) -> Value {
    graph.layer([a, b], b.shape(), |builder| {
        Ok(Bilinear {
            weight: builder.param(name, [b.shape().cols, a.shape().cols], Init::normal(0.1)),
            projected: builder.saved(Element::Compute, b.shape())?,
            d_projected: builder.scratch(Element::Compute, b.shape())?,
        })
    })
}

impl Layer<2> for Bilinear {
    fn forward(&self, unit: &Unit, cx: Context, [a, b]: [View; 2], y: View) -> Result<()> {
        let projected = cx.view(self.projected)?;
        ops::matmul(unit.stream(), a, unit.weight(self.weight)?.t(), projected, Write::Set)?;
        ops::multiply(unit.stream(), projected, b, y, Write::Set)
    }

    fn backward(
        &self,
        unit: &BackwardUnit,
        cx: Context,
        [a, b]: [View; 2],
        dy: View,
        [da, db]: [View; 2],
    ) -> Result<()> {
        let d_projected = cx.view(self.d_projected)?;
        ops::multiply(unit.stream(), dy, cx.view(self.projected)?, db, Write::Set)?;
        ops::multiply(unit.stream(), dy, b, d_projected, Write::Set)?;
        ops::matmul(unit.stream(), d_projected, unit.weight(self.weight)?, da, Write::Set)?;
        unit.main_grad(self.weight)?.accumulate_matmul(d_projected, a)
    }
}

/// What the layers under test start from. `x` comes from a trained layer, whose gradient shows that of `x`.
pub struct Start {
    pub x: Value,
    pub tokens: Ids,
}

/// What they end in.
#[derive(Clone, Default)]
pub struct Ends {
    pub outputs: Vec<Value>,
    /// Each with the shape of what it is the loss of, and whether it takes labels.
    pub losses: Vec<(Loss, Shape, bool)>,
}

impl From<Value> for Ends {
    fn from(output: Value) -> Self {
        Self { outputs: vec![output], losses: Vec::new() }
    }
}

pub struct Bench {
    pub fsdp: Fsdp,
    model: Model,
    input: Value,
    tokens: Ids,
    ends: Ends,
    pub params: Vec<ParamSpec>,
}

#[derive(Debug, PartialEq)]
pub struct Outcome {
    /// The outputs and the losses, one after the other.
    pub results: Vec<f32>,
    /// A fixed random mix of them.
    pub objective: f64,
    pub grad_norm: f64,
}

impl Bench {
    pub fn new<E: Into<Ends>>(
        device: &Device,
        options: &ModelOptions,
        engine: Options,
        hidden: usize,
        layers: impl FnOnce(&mut Graph, Start) -> E,
    ) -> Result<Self> {
        Self::in_world(&World::alone(), device, options, engine, hidden, layers)
    }

    pub fn in_world<E: Into<Ends>>(
        world: &World,
        device: &Device,
        options: &ModelOptions,
        engine: Options,
        hidden: usize,
        layers: impl FnOnce(&mut Graph, Start) -> E,
    ) -> Result<Self> {
        let mut spec = ModelSpec::new();
        let mut graph = Graph::new(&mut spec, options);
        graph.unit("start");
        let input = graph.input("features", Shape::tokens(5));
        let tokens = graph.ids("tokens", Rows::Tokens);
        let x = graph.linear(input, &LinearConfig::new("start", 5, hidden));
        graph.unit("tested");
        let ends: Ends = layers(&mut graph, Start { x, tokens }).into();
        for &output in &ends.outputs {
            graph.output(output);
        }
        let blueprint = graph.finish()?;
        let builder = Fsdp::builder(spec).options(engine.clip_grad(0.0)).optimizer(Sgd::new(0.0));
        let mut fsdp = builder.build(world, device)?;
        let params: Vec<_> = fsdp.spec().params().cloned().collect();
        for (seed, param) in (0..).zip(&params) {
            let size = if param.shape().len() == 1 { 0.7 } else { 2.4 / (hidden as f32).sqrt() };
            fsdp.write_param(param.id(), &random(seed, param.elements(), size))?;
        }
        Ok(Self { model: Model::new(blueprint, &fsdp)?, fsdp, input, tokens, ends, params })
    }

    /// A training step that is discarded, so that dropout has the same masks each time.
    pub fn run(&mut self, goes_backward: bool) -> Result<Outcome> {
        let rows = |shape: Shape| if shape.rows == Rows::Tokens { TOKENS.len() } else { 3 };
        let features = random(100, TOKENS.len() * 5, 1.0);
        let labels = [1, 4, Batch::IGNORED, 5, 0, 2, 6, 5, 3, 0];
        let targets = random(101, 1000, 1.0);
        let mut batch = Batch::new(2, 5).packed(&PLACES).input(self.input, &features).ids(self.tokens, &TOKENS);
        for &(loss, shape, has_labels) in &self.ends.losses {
            batch = match has_labels {
                true => batch.labels(loss, &labels[..rows(shape)]),
                false => batch.targets(loss, &targets[..rows(shape) * shape.cols]),
            };
        }

        let mut step = self.fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        self.model.forward(&mut pass, &batch)?;
        let outputs = self.ends.outputs.iter().map(|&output| self.model.read(output));
        let losses = self.ends.losses.iter().map(|&(loss, ..)| self.model.losses(loss));
        let results: Vec<_> = outputs.chain(losses).collect::<Result<_>>()?;
        let mix = Vec::from_iter((200..).zip(&results).map(|(seed, result)| random(seed, result.len(), 1.0)));
        if goes_backward {
            let mut gradients = Gradients::new();
            for (&output, gradient) in self.ends.outputs.iter().zip(&mix) {
                gradients = gradients.of_output(output, gradient);
            }
            for (&(loss, ..), gradient) in self.ends.losses.iter().zip(&mix[self.ends.outputs.len()..]) {
                gradients = gradients.of_losses(loss, gradient);
            }
            self.model.backward(&mut pass, gradients)?;
        }
        let grad_norm = step.discard(1)?.grad_norm();
        let results = results.concat();
        Ok(Outcome { objective: dot(&results, &mix.concat()), results, grad_norm })
    }

    /// Of each trained parameter, after [`Self::run`].
    pub fn gradients(&mut self) -> Result<Vec<Vec<f32>>> {
        let trained = self.params.iter().filter(|param| !param.is_frozen());
        trained.map(|param| self.fsdp.read_main_grad(param.id())).collect()
    }

    /// Compares the gradient with finite differences, along a random direction in which the `moved` parameters move.
    pub fn check_gradient(&mut self, moved: &[ParamSpec]) -> Result<()> {
        const STEP: f32 = 4e-3;
        self.run(true)?;
        let gradient = moved.iter().map(|param| self.fsdp.read_main_grad(param.id())).collect::<Result<Vec<_>>>()?;
        let start = moved.iter().map(|param| self.fsdp.read_param(param.id())).collect::<Result<Vec<_>>>()?;
        let direction = Vec::from_iter((300..).zip(&start).map(|(seed, at)| random(seed, at.len(), 1.0)));
        let step_size = STEP / (moved.len() as f32).sqrt();
        let mut objective = |steps: f32| -> Result<f64> {
            for ((param, at), way) in moved.iter().zip(&start).zip(&direction) {
                let values = at.iter().zip(way).map(|(at, way)| at + steps * step_size * way);
                self.fsdp.write_param(param.id(), &Vec::from_iter(values))?;
            }
            Ok(self.run(false)?.objective)
        };
        // The five-point formula, whose error falls with the fourth power of the step.
        let rise = 8.0 * (objective(1.0)? - objective(-1.0)?) - (objective(2.0)? - objective(-2.0)?);
        let slope = rise / f64::from(12.0 * step_size);
        objective(0.0)?;

        let gradient = gradient.concat();
        let expected = dot(&gradient, &direction.concat());
        let length = dot(&gradient, &gradient).sqrt();
        let name = moved[0].name();
        assert!(length > 1e-2, "{name} has no effect, so nothing checks it");
        assert!((slope - expected).abs() < 1e-3 * (1.0 + length), "{name}: the slope is {slope}, not {expected}");
        Ok(())
    }
}
