//! The caller's walk through a step.

use std::cell::Cell;
use std::fmt;

use candle_core::{DType, Tensor};
use flatshard_fsdp::Report;
use flatshard_kernels::{Error, Result, ensure};

use super::memory::explain;
use super::model::Model;
use super::tape::Tape;

/// How many parameters an error lists by name.
const MOST_NAMES: usize = 12;

#[derive(Default)]
struct StepCounters {
    tokens: Cell<u64>,
    /// Training micro-batches that were started and not finished.
    unfinished: Cell<usize>,
}

/// A training step or an evaluation pass under way. Dropping it unfinished ends every rank with an error.
#[must_use = "a step does nothing until `finish`"]
pub struct Step<'a> {
    step: flatshard_fsdp::Step<'a>,
    model: &'a Model,
    counters: StepCounters,
}

impl<'a> Step<'a> {
    pub(super) fn new(step: flatshard_fsdp::Step<'a>, model: &'a Model) -> Self {
        Self { step, model, counters: StepCounters::default() }
    }

    /// Starts this rank's next micro-batch.
    pub fn micro_batch(&mut self) -> Result<MicroBatch<'_>> {
        let mut pass = self.step.micro_batch()?;
        let counters = &self.counters;
        // Autograd decides which units the loss reaches, and `finish` reports parameters that it never does.
        pass.skip_backward();
        counters.unfinished.set(counters.unfinished.get() + usize::from(pass.is_training()));
        Ok(MicroBatch { pass, model: self.model, counters, tape: Tape::new(self.model) })
    }

    /// As the engine's [`catch_up`](flatshard_fsdp::Step::catch_up): call it before the ranks meet elsewhere in a step.
    pub fn catch_up(&mut self) -> Result<()> {
        self.step.catch_up()
    }

    /// Ends the step: averages over the tokens of all ranks, clips, and queues the update.
    ///
    /// If a trained parameter got no gradient on any rank, and is not [allowed](super::Builder::allow_unused) to, every
    /// rank gets an error that names it. The other parameters have then been updated, and training can go on.
    pub fn finish(self) -> Result<Report> {
        self.end(flatshard_fsdp::Step::finish)
    }

    /// As [`finish`](Self::finish), but the update is made only if `accept`, having seen the loss and the norms,
    /// returns true on every rank. If one rank calls this, all must.
    pub fn finish_if(self, accept: impl FnOnce(&Report) -> bool) -> Result<Report> {
        self.end(|step, tokens| step.finish_if(tokens, accept))
    }

    fn end(self, finish: impl FnOnce(flatshard_fsdp::Step<'a>, u64) -> Result<Report>) -> Result<Report> {
        if self.counters.unfinished.get() > 0 {
            let error = Error::invalid("a micro-batch never got its loss: end each with `MicroBatch::finish`");
            self.model.world.abort(&error);
            // An earlier failure is why it was left.
            return self.model.world.check().and(Err(error));
        }
        let report = finish(self.step, self.counters.tokens.get())?;
        if report.untouched().is_empty() || report.tokens() == 0 {
            return Ok(report);
        }
        let needed = self.model.params.iter().filter(|param| !param.may_be_unused).map(|param| param.name.as_str());
        let missing: Vec<_> = needed.filter(|&name| report.untouched().iter().any(|other| other == name)).collect();
        let more = missing.len().saturating_sub(MOST_NAMES);
        ensure!(
            missing.is_empty(),
            "no gradient reached {}{}. candle_nn's rms_norm, layer_norm, softmax_last_dim, rope and sdpa drop \
             gradients: use those in flatshard::candle::nn. If it is meant, say so with `allow_unused`",
            missing[..missing.len() - more].join(", "),
            if more > 0 { format!(" and {more} more") } else { String::new() },
        );
        Ok(report)
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.step.fmt(f)
    }
}

/// One micro-batch's way through the units, in the order in which they were added. It may leave any of them out.
///
/// An error in it ends the work of every rank with that cause.
#[must_use = "a micro-batch counts for nothing until `finish`"]
pub struct MicroBatch<'a> {
    pass: flatshard_fsdp::MicroBatch<'a>,
    model: &'a Model,
    counters: &'a StepCounters,
    tape: Tape<'a>,
}

impl fmt::Debug for MicroBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.pass.fmt(f)
    }
}

impl MicroBatch<'_> {
    /// Runs `work` with the unit's weights gathered, and returns its result.
    ///
    /// `work` may use any earlier results of this micro-batch. What it computes from weights must leave it as its
    /// result, or detached. The error type is candle's, so that a model's `forward` can pass it on.
    pub fn forward(
        &mut self,
        unit: &str,
        work: impl FnOnce() -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<Tensor> {
        self.forward_many(unit, || Ok([work()?])).map(|[result]| result)
    }

    /// As [`forward`](Self::forward), for a unit with several results, such as an output and a router's loss.
    pub fn forward_many<const N: usize>(
        &mut self,
        unit: &str,
        work: impl FnOnce() -> candle_core::Result<[Tensor; N]>,
    ) -> candle_core::Result<[Tensor; N]> {
        let results = self.tape.forward(&mut self.pass, unit, work);
        results.inspect_err(|error| self.model.world.abort(error)).map_err(candle_core::Error::wrap)
    }

    /// Whether it is part of a training step, and not of an evaluation.
    pub fn is_training(&self) -> bool {
        self.pass.is_training()
    }

    /// Adds its loss to the step's, and in training runs the backward pass.
    ///
    /// `loss` is one number: the mean over this micro-batch's `tokens` tokens or samples, as `candle_nn::loss` gives it.
    /// The step weighs each micro-batch by that count. With a count of 0 the loss is ignored.
    pub fn finish(self, loss: &Tensor, tokens: usize) -> Result<()> {
        let Self { mut pass, model, counters, tape } = self;
        counters.unfinished.set(counters.unfinished.get() - usize::from(pass.is_training()));
        counters.tokens.set(counters.tokens.get().saturating_add(tokens as u64));
        let run = || {
            ensure!(loss.elem_count() == 1, "the loss has the shape {:?}: take its mean", loss.shape());
            let sum = loss.to_dtype(DType::F32).and_then(|mean| mean * tokens as f64).map_err(explain)?;
            model.devices.with_views(pass.stream(), [&sum], |[sum]| pass.add_loss(sum))?;
            if !pass.is_training() {
                return Ok(());
            }
            let scaled = (sum * f64::from(pass.loss_scale())).map_err(explain)?;
            tape.backward(&mut pass, &scaled)
        };
        if tokens == 0 { Ok(()) } else { run().inspect_err(|error| model.world.abort(error)) }
    }
}
