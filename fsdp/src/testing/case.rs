//! One test of the engine against the reference.

use std::fmt;

use flatshard_collectives::World;
use flatshard_kernels::{Device, ErrorKind, Result, ensure};

use super::reference::{Outcome, Reference};
use super::{check_schedule, workload};
use crate::{Fsdp, ModelSpec, Options, ParamSpec, Perturbation, Report};

/// A model, a mesh, options and delays, which [`run`](Self::run) tests against an unsharded reference.
///
/// The model's own kernels and activations take no part. Its units, shapes and route are driven with matmuls and
/// scatters on small integers. Every rank holds the reference's whole model, so scale large models down.
#[derive(Clone)]
#[must_use]
pub struct Case {
    pub(super) spec: ModelSpec,
    pub(super) options: Options,
    pub(super) ranks: usize,
    pub(super) micro_batches: usize,
    pub(super) ragged: bool,
    /// Whether each pass trains or evaluates.
    pub(super) passes: Vec<bool>,
    /// Whether the last rank declines the first step's update.
    pub(super) declines: bool,
    /// Rank r takes entry r, wrapping around.
    pub(super) perturbations: Vec<Perturbation>,
    pub(super) seed: u64,
}

impl Case {
    /// Two steps of two micro-batches a rank, which use every parameter at every visit, with released buckets poisoned.
    pub fn new(spec: &ModelSpec, options: &Options, ranks: usize) -> Self {
        let (mut spec, options) = (spec.clone(), options.clone());
        spec.activations.clear();
        let perturbations = vec![Perturbation::new(0).poison(true)];
        Self {
            spec,
            options,
            ranks,
            micro_batches: 2,
            ragged: false,
            passes: vec![true; 2],
            declines: false,
            perturbations,
            seed: 0,
        }
    }

    /// The micro-batches of each rank in a step.
    pub fn micro_batches(self, micro_batches: usize) -> Self {
        Self { micro_batches, ..self }
    }

    /// Lets each rank skip visits, parameters and whole micro-batches at random, and write gradients in every way.
    pub fn ragged(self, ragged: bool) -> Self {
        Self { ragged, ..self }
    }

    /// Puts an evaluation between the steps.
    pub fn evaluates(self, evaluates: bool) -> Self {
        Self { passes: if evaluates { vec![true, false, true] } else { vec![true; 2] }, ..self }
    }

    /// Lets one rank decline the first step's update, which must then happen on none.
    pub fn declines(self, declines: bool) -> Self {
        Self { declines, ..self }
    }

    /// Rank r takes entry r, wrapping around.
    pub fn perturbations(self, perturbations: Vec<Perturbation>) -> Self {
        Self { perturbations, ..self }
    }

    /// The seed of the data and of what is skipped.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Checks the schedule, and runs the case with ranks as threads, each on a device from `open`.
    ///
    /// Gradients, weights and losses must equal the reference's exactly, memory must equal the plan, and no step may
    /// allocate. The error says what differed.
    pub fn run(&self, open: impl Fn() -> Result<Device> + Sync) -> Result<()> {
        ensure!((1..=256).contains(&self.ranks), "a case has 1 to 256 ranks, not {}", self.ranks);
        // The schedule repeats from the third round on.
        check_schedule(&self.spec, &self.options, self.ranks, self.micro_batches.min(3))?;
        let reference = Reference::new(self);
        let outcomes = World::run_threads(self.ranks, |world| self.run_rank(world, &open()?, &reference));
        let errors = outcomes.into_iter().filter_map(Result::err);
        errors.min_by_key(|error| error.kind() == ErrorKind::Peer).map_or(Ok(()), Err)
    }

    pub(super) fn is_declined(&self, pass: usize) -> bool {
        self.declines && pass == 0
    }

    fn run_rank(&self, world: &World, device: &Device, reference: &Reference) -> Result<()> {
        let (before, rank) = (device.memory(), world.rank());
        let (mut fsdp, buffers, plan) = self.build(world, device)?;
        let allocations = device.memory().allocations;
        let mut reports = Vec::new();
        // Nothing is read between the passes, since waiting for a stream would hide races.
        for (pass, &training) in self.passes.iter().enumerate() {
            let batches = workload::batches(self, pass, training, rank);
            fsdp.set_learning_rate(pass as f64);
            let mut step = if training { fsdp.step(batches.len())? } else { fsdp.evaluate(batches.len())? };
            batches.iter().try_for_each(|batch| buffers.micro_batch(&mut step.micro_batch()?, batch, &self.spec))?;
            let tokens = batches.iter().map(|batch| batch.counted_tokens).sum();
            reports.push(match self.is_declined(pass) {
                true => step.finish_if(tokens, |_| rank + 1 < self.ranks)?,
                false => step.finish(tokens)?,
            });
        }

        let (after, planned) = (device.memory(), plan.peak_memory_bytes());
        let peak = before.peak_bytes.max(before.bytes + planned);
        ensure!(after.peak_bytes == peak, "peak memory is {} bytes, and the plan says {planned}", after.peak_bytes);
        ensure!(after.allocations == allocations, "steps made {} allocations", after.allocations - allocations);
        for (pass, (report, outcome)) in reports.iter().zip(&reference.passes).enumerate() {
            self.compare_pass(&fsdp, pass, report, outcome)
                .map_err(|error| error.context(format_args!("pass {pass}")))?;
        }
        for (param, want) in self.spec.params().zip(&reference.weights) {
            compare(&format!("the final {}", param.name), &fsdp.read_param(param.id())?, want)?;
        }
        fsdp.stream_weights(|weight| {
            let param = weight.param();
            let want = &reference.weights[param.index][weight.range()];
            compare(&format!("the streamed {}", param.name), &buffers.read(weight)?, want)
        })
    }

    fn compare_pass(&self, fsdp: &Fsdp, pass: usize, report: &Report, want: &Outcome) -> Result<()> {
        let tokens = want.tokens.max(1) as f64;
        ensure!(report.tokens() == want.tokens, "{} tokens were counted, not {}", report.tokens(), want.tokens);
        let loss_sum = report.loss() * tokens;
        ensure!((loss_sum - want.loss_sum).abs() < 1e-3, "the summed loss is {loss_sum}, not {}", want.loss_sum);
        if !self.passes[pass] {
            return Ok(());
        }
        ensure!(report.grad_norm().is_finite(), "a gradient is not finite");
        for (param, want) in self.spec.params().zip(&want.grads) {
            let what = format!("main_grad of {}", param.name);
            // The optimizer is what records a gradient.
            let want = if self.is_declined(pass) { &vec![0.0; want.len()] } else { want };
            compare(&what, &fsdp.read_state(param.id(), &format!("grad_{pass}"))?, want)?;
        }
        let untouched = self.spec.params().filter(|param| !param.frozen && !want.touched[param.index]);
        // An empty parameter has no element to write, so the workload never touches it.
        let untouched: Vec<_> = untouched.map(|param| param.name.clone()).collect();
        let named = |names: &[String]| {
            let filled = |name: &&String| self.spec.params().any(|param| param.name == **name && param.elements() > 0);
            names.iter().filter(filled).cloned().collect::<Vec<_>>()
        };
        let (got, untouched) = (named(report.untouched()), named(&untouched));
        ensure!(got == untouched, "the untouched parameters are {got:?}, not {untouched:?}");
        let check_norm = |what: &str, got: f64, counts: &dyn Fn(&ParamSpec) -> bool| {
            let grads = self.spec.params().filter(|param| counts(param)).flat_map(|param| &want.grads[param.index]);
            let norm = grads.map(|grad| grad * grad).sum::<f64>().sqrt() / tokens / report.loss_scale();
            // The squares are summed in fp32 within a block, so this alone is not exact.
            ensure!((got - norm).abs() <= 1e-6 * norm, "the norm of {what} is {got}, not {norm}");
            Ok(())
        };
        for (unit, norm) in report.unit_grad_norms() {
            check_norm(unit, *norm, &|param| self.spec.units[param.unit.0].name == *unit)?;
        }
        check_norm("the gradient", report.grad_norm(), &|_| true)
    }
}

fn compare(what: &str, got: &[f32], want: &[f64]) -> Result<()> {
    ensure!(got.len() == want.len(), "{what} has {} elements, not {}", got.len(), want.len());
    for (index, (&got, &want)) in got.iter().zip(want).enumerate() {
        ensure!(f64::from(got) == want, "{what} is {got} at element {index}, and the reference has {want}");
    }
    Ok(())
}

/// Short enough to read after shrinking: only what differs from the defaults.
impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spec, ranks, micro_batches, ragged, passes, seed, .. } = self;
        writeln!(f, "{ranks} ranks, {micro_batches} micro-batches, ragged {ragged}, training {passes:?}, seed {seed}")?;
        if self.declines {
            writeln!(f, "the first update is declined")?;
        }
        let defaults = Options::new().settings();
        let changed = self.options.settings().into_iter().filter(|setting| !defaults.contains(setting));
        changed.chain(spec.settings()).try_for_each(|(name, value)| writeln!(f, "{name}: {value}"))?;
        self.perturbations.iter().try_for_each(|perturbation| writeln!(f, "{perturbation:?}"))
    }
}
