//! Cross-entropy over a vocabulary that is cut across ranks. They exchange two numbers for each token, once.

#[cfg(test)]
mod tests;

use std::fmt;

use super::IGNORED;
use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use super::rows::{Rows, on_cpu};
use super::simd::{self, vectorised};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("vocab_shard", "../softmax/normalizer.cuh", "statistics.cuh");

/// One rank's part of a vocabulary, and its way to the others.
#[derive(Clone, Copy)]
pub struct VocabShard<'a> {
    /// The word of its first column of logits.
    pub first_word: usize,
    /// Room for `[tokens, 2]` in fp32. See statistics.cuh.
    pub statistics: View<'a>,
    /// Room for those of every rank.
    pub all_statistics: View<'a>,
    /// Queues the all-gather of the former into the latter.
    pub all_gather: &'a dyn Fn(View, View) -> Result<()>,
}

impl VocabShard<'_> {
    /// As [`cross_entropy`](super::cross_entropy), for this rank's columns of the logits. Every rank is given the same
    /// targets, and gets the same losses. A target that no rank has gives an infinite loss.
    pub fn cross_entropy(
        self,
        stream: &Stream,
        logits: View,
        targets: View,
        weights: Option<View>,
        losses: View,
        gradient_scale: Option<f32>,
    ) -> Result<()> {
        self.write_statistics(stream, logits, targets)?;
        (self.all_gather)(self.statistics, self.all_statistics)?;

        let check = &Check::new("cross_entropy", stream);
        let tokens = logits.rows();
        let words = logits.cols();
        let ranks = self.check(check, tokens)?;
        if gradient_scale.is_some() {
            check.output("logits", logits)?;
        }
        check.output("losses", losses)?;
        let mut views =
            vec![("logits", logits), ("losses", losses), ("targets", targets), ("all_statistics", self.all_statistics)];
        views.extend(weights.map(|weights| ("weights", weights)));
        check.apart(&views)?;
        let targets = check.flat("targets", targets, DType::U32, tokens)?;
        let weights = weights.map(|view| check.flat("weights", view, DType::F32, tokens)).transpose()?;
        let losses = check.flat("losses", losses, DType::F32, tokens)?;
        let first_word = self.first_word;
        if let Some(cuda) = stream.cuda() {
            let kernel = SOURCE.kernel("losses_and_gradient", logits.dtype()).whole_packs(words, [Some(logits)]);
            let [targets, weights, all, losses] =
                [Some(targets), weights, Some(self.all_statistics), Some(losses)].map(address);
            let scale = gradient_scale.unwrap_or(0.0);
            let with_gradient = u32::from(gradient_scale.is_some());
            #[rustfmt::skip]
            return kernel.for_each_row(cuda, logits, &[
                &Matrix::of(logits), &targets, &weights, &first_word, &words, &all, &ranks, &losses, &scale, &with_gradient,
            ]);
        }
        let [logits, targets, all, losses] = Rows::all([logits, targets, self.all_statistics, losses]);
        let weights = Rows::optional(weights);
        on_cpu(stream, move |pool| {
            pool.for_pieces(logits.shape(), words, |token, cols, [buffer]| {
                let target = targets.get::<u32>(0, token);
                if target == IGNORED {
                    if gradient_scale.is_some() {
                        logits.overwrite(token, cols, buffer, |row| row.fill(0.0));
                    }
                    return losses.store(0, token, &[0.0]);
                }
                let [lse, target_logit] = combine((0..ranks).map(|rank| all.slice(rank * tokens + token, 0..2)));
                let weight = weights.as_ref().map_or(1.0, |weights| weights.get(0, token));
                losses.store(0, token, &[weight * (lse - target_logit)]);
                if let Some(scale) = gradient_scale {
                    let own_target = (target as usize).wrapping_sub(first_word);
                    logits.update(token, cols, buffer, |row| to_gradient(row, lse, own_target, scale * weight));
                }
            });
            Ok(())
        })
    }

    fn write_statistics(self, stream: &Stream, logits: View, targets: View) -> Result<()> {
        let check = &Check::new("cross_entropy", stream);
        let tokens = logits.rows();
        let words = logits.cols();
        check.float("logits", logits)?;
        ensure!(words > 0, "cross_entropy: a rank has no part of the vocabulary");
        self.check(check, tokens)?;
        check.apart(&[("logits", logits), ("targets", targets), ("statistics", self.statistics)])?;
        let targets = check.flat("targets", targets, DType::U32, tokens)?;
        let first_word = self.first_word;
        if let Some(cuda) = stream.cuda() {
            let kernel = SOURCE.kernel("row_statistics", logits.dtype()).whole_packs(words, [Some(logits)]);
            let [targets, statistics] = [targets, self.statistics].map(address);
            return kernel.for_each_row(
                cuda,
                logits,
                &[&Matrix::of(logits), &targets, &first_word, &words, &statistics],
            );
        }
        let [logits, targets, statistics] = Rows::all([logits, targets, self.statistics]);
        on_cpu(stream, move |pool| {
            pool.for_pieces(logits.shape(), words, |token, _, [row]| {
                logits.load(token, 0, row);
                let own_target = (targets.get::<u32>(0, token) as usize).wrapping_sub(first_word);
                let target_logit = row.get(own_target).copied().unwrap_or(f32::NEG_INFINITY);
                statistics.store(token, 0, &[log_sum_exp(row), target_logit]);
            });
            Ok(())
        })
    }

    /// Returns the number of ranks.
    pub(super) fn check(self, check: &Check, tokens: usize) -> Result<usize> {
        let ranks = self.all_statistics.rows() / tokens.max(1);
        for (name, view, rows) in
            [("statistics", self.statistics, tokens), ("all_statistics", self.all_statistics, ranks * tokens)]
        {
            check.matrix(name, view, DType::F32, [rows, 2])?;
            check.flat(name, view, DType::F32, 2 * rows)?;
        }
        check.output("statistics", self.statistics)?;
        Ok(ranks)
    }
}

impl fmt::Debug for VocabShard<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VocabShard(from word {})", self.first_word)
    }
}

/// The statistics of a whole row, from each rank's.
fn combine<'a>(parts: impl Iterator<Item = &'a [f32]> + Clone) -> [f32; 2] {
    let [top, target_logit] =
        [0, 1].map(|index| parts.clone().map(|part| part[index]).fold(f32::NEG_INFINITY, f32::max));
    let sum: f32 = parts.map(|part| (part[0] - top).exp()).sum();
    [top + sum.ln(), target_logit]
}

vectorised! {
    /// It uses `row` up.
    fn log_sum_exp(row: &mut [f32]) -> f32 {
        // The least finite number, so that a logit of minus infinity counts as zero.
        let top = simd::max(row).max(f32::MIN);
        top + simd::exponentiate(row, top).ln() as f32
    }

    fn to_gradient(row: &mut [f32], lse: f32, own_target: usize, factor: f32) {
        for logit in row.iter_mut() {
            *logit = factor * simd::exp(*logit - lse);
        }
        if let Some(gradient) = row.get_mut(own_target) {
            *gradient -= factor;
        }
    }
}
