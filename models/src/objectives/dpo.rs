//! Direct preference optimisation.

use std::ops::Range;

use flatshard_fsdp::{Fsdp, Report};
use flatshard_kernels::{Result, ensure};

use super::{Reference, Sum, check_has_no_dropout};
use crate::{Batch, LanguageModel};

/// TRL's default loss: the mean over pairs of `-log σ(margin)`. The margin is β times how much more the model prefers
/// the chosen reply to the rejected one than the reference does.
///
/// In each micro-batch, a chosen sample comes just before its rejected one. Only targets that are not ignored count.
#[derive(Clone, Copy, Debug)]
pub struct Dpo {
    beta: f64,
}

/// What a step or an evaluation found, on all ranks together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DpoReport {
    /// The engine's. Its tokens are the pairs.
    pub report: Report,
    /// The share of the pairs whose margin is positive.
    pub accuracy: f64,
    /// Their mean margin.
    pub margin: f64,
}

impl Dpo {
    /// TRL's β is 0.1.
    pub fn new(beta: f64) -> Self {
        Self { beta }
    }

    /// Takes a training step on this rank's micro-batches. Collective.
    pub fn step(
        self,
        fsdp: &mut Fsdp,
        model: &LanguageModel,
        reference: Reference,
        batches: &[Batch],
    ) -> Result<DpoReport> {
        check_has_no_dropout(model)?;
        self.run(fsdp, model, reference, batches, true)
    }

    /// The same with no update.
    pub fn evaluate(
        self,
        fsdp: &mut Fsdp,
        model: &LanguageModel,
        reference: Reference,
        batches: &[Batch],
    ) -> Result<DpoReport> {
        self.run(fsdp, model, reference, batches, false)
    }

    fn run(
        self,
        fsdp: &mut Fsdp,
        model: &LanguageModel,
        reference: Reference,
        batches: &[Batch],
        trains: bool,
    ) -> Result<DpoReport> {
        let beta = self.beta;
        ensure!(beta.is_finite() && beta > 0.0, "DPO's beta must be positive, not {beta}");
        let samples = Vec::from_iter(batches.iter().map(Batch::samples));
        ensure!(
            samples.iter().all(|samples| samples.len().is_multiple_of(2)),
            "a micro-batch has an odd number of samples; each chosen one needs its rejected one after it"
        );
        let frozen = reference.log_probabilities(fsdp, model, batches)?;

        let mut wins = Sum::default();
        let mut margins = Sum::default();
        let mut step = if trains { fsdp.step(batches.len()) } else { fsdp.evaluate(batches.len()) }?;
        for ((&batch, samples), frozen) in batches.iter().zip(&samples).zip(&frozen) {
            let mut pass = step.micro_batch()?;
            let own = model.log_probabilities(&mut pass, batch)?;
            let log_ratio = |tokens: &Range<usize>| {
                tokens.clone().map(|token| f64::from(own[token]) - f64::from(frozen[token])).sum::<f64>()
            };
            let mut gradients = vec![0.0; own.len()];
            for [chosen, rejected] in samples.as_chunks().0 {
                let margin = beta * (log_ratio(chosen) - log_ratio(rejected));
                pass.add_host_loss(&[(-margin).max(0.0) + (-margin.abs()).exp().ln_1p()]);
                let slope = (beta / (1.0 + margin.exp())) as f32;
                gradients[chosen.clone()].fill(-slope);
                gradients[rejected.clone()].fill(slope);
                wins.add(f64::from(margin > 0.0));
                margins.add(margin);
            }
            if trains {
                model.backward_with_balance(&mut pass, batch, &gradients, samples.len() / 2)?;
            }
        }
        let report = step.finish(samples.iter().map(|samples| samples.len() as u64 / 2).sum())?;
        let pairs = report.tokens().max(1) as f64;
        Ok(DpoReport { report, accuracy: wins.total(fsdp)? / pairs, margin: margins.total(fsdp)? / pairs })
    }
}
