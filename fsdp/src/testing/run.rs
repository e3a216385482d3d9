//! Runs a case on the engine, and compares the outcome with the reference's.

use flatshard_collectives::World;
use flatshard_kernels::{Device, Result, ensure};

use super::case::Case;
use super::checker::check_schedule_with;
use super::driver::Buffers;
use super::ranks::run_ranks;
use super::reference::{Outcome, Reference, Tensors, held_elements};
use super::workload;
use crate::generation::FsdpGeneration;
use crate::optimizer::OptimizerNeeds;
use crate::{Fsdp, ParamSpec, Report};

impl Case {
    /// Checks the schedule, and runs the case with ranks as threads, each on a device from `open`.
    ///
    /// Gradients, weights and losses must equal the reference's exactly, memory must equal the plan, and no step may
    /// allocate. The error says what differed.
    pub fn run(&self, open: impl Fn() -> Result<Device> + Sync) -> Result<()> {
        self.run_prepared(open, |_| ())
    }

    /// The same, with each rank's engine handed to `prepare` first.
    pub(super) fn run_prepared(
        &self,
        open: impl Fn() -> Result<Device> + Sync,
        prepare: impl Fn(&mut Fsdp) + Sync,
    ) -> Result<()> {
        ensure!((1..=256).contains(&self.ranks), "a case has 1 to 256 ranks, not {}", self.ranks);
        let optimizer = OptimizerNeeds::of(&self.optimizer(), &self.spec);
        // The schedule repeats from the third round on.
        check_schedule_with(&self.spec, &self.options, self.ranks, self.micro_batches.min(3), &optimizer)?;
        let reference = Reference::new(self);
        run_ranks(self.ranks, |world| self.run_rank(world, &open()?, &reference, &prepare))
    }

    fn run_rank(
        &self,
        world: &World,
        device: &Device,
        reference: &Reference,
        prepare: &dyn Fn(&mut Fsdp),
    ) -> Result<()> {
        let before = device.memory();
        let rank = world.rank();
        let (mut fsdp, buffers, plan) = self.build(world, device)?;
        prepare(&mut fsdp);
        let allocations = device.memory().allocations;
        let mut reports = Vec::new();
        // Only generation reads between the passes, since waiting for a stream would hide races.
        for (pass, &training) in self.passes.iter().enumerate() {
            if self.generates {
                self.compare_gathered(&mut fsdp, &buffers, &reference.earlier_weights[pass])?;
            }
            let batches = workload::batches(self, pass, training, rank);
            fsdp.set_learning_rate(pass as f64);
            let mut step = if training { fsdp.step(batches.len())? } else { fsdp.evaluate(batches.len())? };
            batches.iter().try_for_each(|batch| buffers.micro_batch(&mut step.micro_batch()?, batch, &self.spec))?;
            let tokens = batches.iter().map(|batch| batch.counted_tokens).sum();
            let report = if self.is_declined(pass) {
                step.finish_if(tokens, |_| rank + 1 < self.ranks)
            } else {
                step.finish(tokens)
            };
            reports.push(report?);
        }

        if self.generates {
            self.compare_gathered(&mut fsdp, &buffers, &reference.weights)?;
        }

        let after = device.memory();
        let planned = plan.peak_memory_bytes();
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
            let held = held_elements(self, param, rank);
            ensure!(
                weight.ranges().flatten().eq(held.iter().copied()),
                "other elements of {} are streamed",
                param.name
            );
            let want = &Vec::from_iter(held.into_iter().map(|index| reference.weights[param.index][index]));
            compare(&format!("the streamed {}", param.name), &buffers.read(weight)?, want)
        })
    }

    fn compare_gathered(&self, fsdp: &mut Fsdp, buffers: &Buffers, weights: &Tensors) -> Result<()> {
        let rank = fsdp.world().rank();
        fsdp.with_gathered(|gathered| {
            self.spec.params().try_for_each(|param| {
                let held = held_elements(self, param, rank);
                let want = &Vec::from_iter(held.into_iter().map(|index| weights[param.index][index]));
                gathered.forward(param.unit, |unit| {
                    compare(&format!("the gathered {}", param.name), &buffers.read_gathered(unit, param.id())?, want)
                })
            })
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
        let got = named(report.untouched());
        let untouched = named(&untouched);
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
