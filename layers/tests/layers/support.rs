use flatshard_collectives::World;
use flatshard_fsdp::{BackwardUnit, Fsdp, ModelSpec, Options, Sgd, Unit, UnitId};
use flatshard_kernels::{Device, Result, View};
use flatshard_layers::{
    Batch, Buffer, Buffers, Builder, Context, Inputs, Keep, LinearConfig, NormConfig, NormKind, Ropes, Settings,
    Sublayer,
};

pub const HIDDEN: usize = 12;
pub const VOCAB: usize = 11;
pub const TOKENS: [u32; 10] = [3, 1, 4, 1, 5, 9, 2, 6, 5, 10];
pub const TARGETS: [u32; 10] = [1, 4, 1, 5, Batch::IGNORED, 2, 6, 5, 10, 0];
/// Two sequences, the second of two samples.
const PLACES: [u32; 10] = [0, 1, 2, 3, 4, 0, 1, 0, 1, 2];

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

pub fn norm(name: &'static str, kind: NormKind, width: usize) -> NormConfig {
    NormConfig { name, kind, width, eps: 1e-3 }
}

pub fn linear(name: &'static str, inputs: usize, outputs: usize) -> LinearConfig {
    LinearConfig::new(inputs, &[(name, outputs)], 0.0)
}

/// A layer as a function of `x` and its parameters.
pub trait Tested {
    fn forward(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()>;
    fn backward(&self, unit: &BackwardUnit, cx: Context, x: View, dy: View, dx: View) -> Result<()>;
}

pub struct AsSublayer<L>(pub L);

impl<L: Sublayer> Tested for AsSublayer<L> {
    fn forward(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        self.0.forward(unit, cx, x, y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, x: View, dy: View, dx: View) -> Result<()> {
        self.0.backward(unit, cx, dy, dx)?.accumulate(unit, x)
    }
}

struct Bench<L> {
    fsdp: Fsdp,
    unit: UnitId,
    layer: L,
    ropes: Ropes,
    inputs: Inputs,
    buffers: Buffers,
    /// `x`, `y`, `dy` and `dx`.
    ends: [Buffer; 4],
}

impl<L: Tested> Bench<L> {
    /// Returns the loss `y · dy`, and its gradient by `x`.
    fn run(&mut self, x_values: &[f32], dy_values: &[f32]) -> Result<(f64, Vec<f32>)> {
        let cx = Context::new(&self.buffers, &self.inputs, Batch::new(5, &TOKENS, &TARGETS).packed(&PLACES));
        let [x, y, dy, dx] = self.ends.map(|buffer| cx.view(buffer).unwrap());
        let mut step = self.fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        let y_values: Vec<f32> = pass.forward(self.unit, |unit| {
            cx.begin(unit.stream())?;
            self.ropes.begin(unit.stream(), cx)?;
            unit.stream().write(x, x_values)?;
            self.layer.forward(unit, cx, x, y)?;
            unit.stream().read(y)
        })?;
        let dx_values = pass.backward(self.unit, |unit| {
            unit.stream().write(dy, dy_values)?;
            self.layer.backward(unit, cx, x, dy, dx)?;
            unit.stream().read(dx)
        })?;
        step.finish(1)?;
        Ok((dot(&y_values, dy_values), dx_values))
    }
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Compares the gradients of `x` and of each parameter with finite differences, along random directions.
pub fn check<L: Tested>(
    device: &Device,
    outputs: usize,
    declare: impl FnOnce(&mut Builder, &mut Ropes, UnitId) -> L,
) -> Result<()> {
    let mut spec = ModelSpec::new();
    // Larger than the batch, and with logits in chunks.
    let settings =
        Settings { sequences: 3, seq_length: 6, keep: Keep::Activations, fp8: false, logits_at_once: 4 * VOCAB };
    let mut builder = Builder::new(&mut spec, settings, &|_| false);
    let mut ropes = Ropes::default();
    let unit = builder.unit("layer", "");
    let layer = declare(&mut builder, &mut ropes, unit);
    let inputs = Inputs::declare(&mut builder);
    let ends = [("x", HIDDEN), ("y", outputs), ("dy", outputs), ("dx", HIDDEN)];
    let ends = ends.map(|(name, cols)| builder.scratch(name, cols));
    let (activations, _) = builder.finish();
    let fsdp = Fsdp::builder(spec).options(Options::new().clip_grad(0.0)).optimizer(Sgd::new(0.0));
    let fsdp = fsdp.build(&World::alone(), device)?;
    let buffers = Buffers::new(&activations, &fsdp)?;
    ropes.initialise(device.stream(), &buffers)?;
    let mut bench = Bench { fsdp, unit, layer, ropes, inputs, buffers, ends };

    let mut rng = fastrand::Rng::with_seed(7);
    let mut random = |len: usize, size: f32| Vec::from_iter((0..len).map(|_| size * (2.0 * rng.f32() - 1.0)));
    let params: Vec<_> = bench.fsdp.spec().params().cloned().collect();
    for param in &params {
        bench.fsdp.write_param(param.id(), &random(param.elements(), 0.7))?;
    }
    let x = random(TOKENS.len() * HIDDEN, 1.0);
    let dy = random(TOKENS.len() * outputs, 1.0);
    let (_, dx) = bench.run(&x, &dy)?;
    let gradients = params.iter().map(|param| bench.fsdp.read_main_grad(param.id())).collect::<Result<Vec<_>>>()?;

    let mut compare = |name: &str, at: &[f32], gradient: &[f32], loss: &mut dyn FnMut(&[f32]) -> Result<f64>| {
        const STEP: f32 = 4e-3;
        for _ in 0..3 {
            let direction = random(at.len(), 1.0);
            let mut rise = |step: f32| -> Result<f64> {
                let moved = |step: f32| Vec::from_iter(at.iter().zip(&direction).map(|(at, way)| at + step * way));
                Ok(loss(&moved(step))? - loss(&moved(-step))?)
            };
            // The five-point formula, whose error falls with the fourth power of the step.
            let slope = (8.0 * rise(STEP)? - rise(2.0 * STEP)?) / f64::from(12.0 * STEP);
            let expected = dot(gradient, &direction);
            let tolerance = 1e-3 * (1.0 + dot(gradient, gradient).sqrt());
            assert!((slope - expected).abs() < tolerance, "{name}: the slope is {slope}, not {expected}");
        }
        loss(at).map(drop)
    };
    compare("x", &x, &dx, &mut |x| Ok(bench.run(x, &dy)?.0))?;
    for (param, gradient) in params.iter().zip(gradients) {
        assert!(dot(&gradient, &gradient) > 1e-4, "{} has no effect, so nothing checks it", param.name());
        compare(param.name(), &bench.fsdp.read_param(param.id())?, &gradient, &mut |values| {
            bench.fsdp.write_param(param.id(), values)?;
            Ok(bench.run(&x, &dy)?.0)
        })?;
    }
    Ok(())
}
