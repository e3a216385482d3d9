//! What a step found, read from its totals.

use flatshard_kernels::ops::ExactSum;

use crate::ModelSpec;
use crate::plan::{PassKind, totals};

/// What a step or an evaluation found. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    loss: f64,
    tokens: u64,
    grad_norm: f64,
    loss_scale: f64,
    unit_grad_norms: Vec<(String, f64)>,
    pub(super) skipped: bool,
    /// Whether there is a gradient, and no count to divide it by.
    pub(super) lacks_count: bool,
    cancelled: bool,
    untouched: Vec<String>,
}

impl Report {
    pub(super) fn new(spec: &ModelSpec, pass: PassKind, sums: &[i64], loss_scale: f64) -> Self {
        let tokens = sums[totals::TOKENS] as u64;
        let per_token = if tokens == 0 { 0.0 } else { 1.0 / tokens as f64 };
        let mut report = Self {
            loss: ExactSum::value(&sums[totals::LOSS]) * per_token,
            tokens,
            grad_norm: 0.0,
            loss_scale,
            unit_grad_norms: Vec::new(),
            skipped: false,
            lacks_count: false,
            cancelled: sums[totals::CANCELS] > 0,
            untouched: Vec::new(),
        };
        if pass == PassKind::Evaluation {
            return report;
        }

        let touched = &sums[totals::touched(spec)];
        let mut trains = vec![false; spec.units.len()];
        for param in spec.params.iter().filter(|param| !param.frozen) {
            trains[param.unit.0] = true;
            if touched[param.index] == 0 {
                report.untouched.push(param.name.clone());
            }
        }

        let norm = |squares: &[i64]| ExactSum::value(squares).sqrt() * per_token / loss_scale;
        let mut all_squares = [0i64; ExactSum::LEN];
        for unit in spec.units.iter().filter(|unit| trains[unit.id.0]) {
            let squares = &sums[totals::squares(spec, unit.id)];
            report.unit_grad_norms.push((unit.name.clone(), norm(squares)));
            for (total, word) in all_squares.iter_mut().zip(squares) {
                *total = total.wrapping_add(*word);
            }
        }
        report.grad_norm = norm(&all_squares);
        report.skipped = !report.grad_norm.is_finite() || tokens == 0;
        report.lacks_count = tokens == 0 && ExactSum::value(&all_squares) > 0.0;
        report
    }

    /// The mean over all counted tokens of all ranks, or 0 if there were none.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// The counted tokens of all ranks.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The norm of the mean loss's gradient, before clipping. It is NaN if a gradient was not finite, and 0 after an
    /// evaluation.
    pub fn grad_norm(&self) -> f64 {
        self.grad_norm
    }

    /// The same norm for each unit that trains, by name, in the order of their declaration. A parameter that several
    /// units use counts with the one that declared it.
    pub fn unit_grad_norms(&self) -> &[(String, f64)] {
        &self.unit_grad_norms
    }

    /// The loss scale that the step ran with.
    pub fn loss_scale(&self) -> f64 {
        self.loss_scale
    }

    /// Whether a training step left the weights alone, because a gradient was not finite, no token counted, or the
    /// caller declined the update.
    pub fn skipped(&self) -> bool {
        self.skipped
    }

    /// Whether any rank [asked to cancel](crate::Step::cancel_if) the evaluation, so that its loss may cover only a part.
    pub fn cancelled(&self) -> bool {
        self.cancelled
    }

    /// The trained parameters that got no gradient on any rank. The optimizer left them alone.
    pub fn untouched(&self) -> &[String] {
        &self.untouched
    }
}
