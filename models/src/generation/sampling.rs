//! How tokens are chosen, and when a sample ends.

use flatshard_kernels::ops::Sampler;
use flatshard_kernels::{Result, ensure};

/// The settings of [`LanguageModel::generate`](crate::LanguageModel::generate), by the names of Transformers'
/// `GenerationConfig`. They apply in the order of the fields.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// A sample ends after so many tokens.
    pub max_new_tokens: usize,
    /// How many samples each prompt gets.
    pub num_return_sequences: usize,
    /// With a prompt's id, it decides that prompt's samples.
    pub seed: u64,
    /// A sample ends with one of these.
    pub stop_tokens: Vec<u32>,
    /// Whether a sample that fills the model's sequence length goes on, seeing only its end. Otherwise it ends there.
    pub slides: bool,
    /// Makes tokens less likely that the text has already. 1 is off.
    pub repetition_penalty: f32,
    /// No run of so many tokens comes twice. 0 is off.
    pub no_repeat_ngram_size: usize,
    /// No stop token comes before so many others.
    pub min_new_tokens: usize,
    /// These never come.
    pub suppress_tokens: Vec<u32>,
    /// 0 takes the likeliest token.
    pub temperature: f32,
    /// Draws among only so many of the likeliest tokens. 0 is off.
    pub top_k: usize,
    /// Draws among only the likeliest tokens that have this probability together. 1 is off.
    pub top_p: f32,
    /// Draws among only the tokens that are at least this share as likely as the likeliest. 0 is off.
    pub min_p: f32,
}

impl Sampling {
    /// One sample for each prompt, from the model's own distribution, with no stop token.
    pub fn new(max_new_tokens: usize) -> Self {
        Self {
            max_new_tokens,
            num_return_sequences: 1,
            seed: 0,
            stop_tokens: Vec::new(),
            slides: false,
            repetition_penalty: 1.0,
            no_repeat_ngram_size: 0,
            min_new_tokens: 0,
            suppress_tokens: Vec::new(),
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
        }
    }

    /// Sets how many samples each prompt gets.
    #[must_use]
    pub fn num_return_sequences(self, num_return_sequences: usize) -> Self {
        Self { num_return_sequences, ..self }
    }

    /// Sets the seed.
    #[must_use]
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets the tokens that end a sample.
    #[must_use]
    pub fn stop_tokens(self, tokens: impl Into<Vec<u32>>) -> Self {
        Self { stop_tokens: tokens.into(), ..self }
    }

    /// Sets whether a sample goes on past the model's sequence length.
    #[must_use]
    pub fn slides(self, slides: bool) -> Self {
        Self { slides, ..self }
    }

    /// Sets the penalty on tokens that the text has already.
    #[must_use]
    pub fn repetition_penalty(self, repetition_penalty: f32) -> Self {
        Self { repetition_penalty, ..self }
    }

    /// Sets the length of the runs that may not come twice.
    #[must_use]
    pub fn no_repeat_ngram_size(self, no_repeat_ngram_size: usize) -> Self {
        Self { no_repeat_ngram_size, ..self }
    }

    /// Sets how many tokens come before any stop token.
    #[must_use]
    pub fn min_new_tokens(self, min_new_tokens: usize) -> Self {
        Self { min_new_tokens, ..self }
    }

    /// Sets the tokens that never come.
    #[must_use]
    pub fn suppress_tokens(self, tokens: impl Into<Vec<u32>>) -> Self {
        Self { suppress_tokens: tokens.into(), ..self }
    }

    /// Sets the temperature.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// Sets how many of the likeliest tokens it draws among.
    #[must_use]
    pub fn top_k(self, top_k: usize) -> Self {
        Self { top_k, ..self }
    }

    /// Sets the probability that the tokens which it draws among have together.
    #[must_use]
    pub fn top_p(self, top_p: f32) -> Self {
        Self { top_p, ..self }
    }

    /// Sets how likely a token must be, as a share of the likeliest.
    #[must_use]
    pub fn min_p(self, min_p: f32) -> Self {
        Self { min_p, ..self }
    }

    pub(super) fn sampler(&self) -> Result<Sampler> {
        let &Self { repetition_penalty, temperature, top_p, min_p, .. } = self;
        ensure!(
            self.max_new_tokens > 0 && self.num_return_sequences > 0,
            "max_new_tokens and num_return_sequences must be at least 1"
        );
        ensure!(
            repetition_penalty.is_normal() && repetition_penalty > 0.0,
            "the repetition penalty must be positive, not {repetition_penalty}"
        );
        ensure!(temperature.is_finite() && temperature >= 0.0, "the temperature must be at least 0, not {temperature}");
        ensure!(top_p > 0.0 && top_p <= 1.0, "top_p must be above 0 and at most 1, not {top_p}");
        ensure!((0.0..=1.0).contains(&min_p), "min_p must be from 0 to 1, not {min_p}");
        // A subnormal one has no finite inverse.
        let temperature = if temperature.is_normal() { temperature } else { 0.0 };
        Ok(Sampler { repetition_penalty, temperature, top_k: self.top_k.try_into().unwrap_or(0), top_p, min_p })
    }

    /// The tokens of `context` that get the repetition penalty.
    pub(super) fn penalised<'a>(&self, context: &'a [u32]) -> &'a [u32] {
        if self.repetition_penalty == 1.0 { &[] } else { context }
    }

    /// The tokens that may not follow `context`, of which `new_tokens` were generated.
    pub(super) fn banned(&self, context: &[u32], new_tokens: usize) -> Vec<u32> {
        let mut banned = self.suppress_tokens.clone();
        if new_tokens < self.min_new_tokens {
            banned.extend(&self.stop_tokens);
        }
        if let Some(start) = self.no_repeat_ngram_size.checked_sub(1) {
            let repeats = context.windows(start + 1).filter(|ngram| context.ends_with(&ngram[..start]));
            banned.extend(repeats.map(|ngram| ngram[start]));
        }
        banned
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_bans_its_own_tokens() {
        let plain = Sampling { stop_tokens: vec![3], ..Sampling::new(9) };
        for (sampling, banned) in [
            (plain.clone(), vec![]),
            (Sampling { no_repeat_ngram_size: 2, ..plain.clone() }, vec![1]),
            (Sampling { suppress_tokens: vec![2, 99], ..plain.clone() }, vec![2, 99]),
            (Sampling { min_new_tokens: 2, ..plain.clone() }, vec![3]),
            (Sampling { min_new_tokens: 1, ..plain.clone() }, vec![]),
        ] {
            assert_eq!(sampling.banned(&[0, 1, 0], 1), banned, "{sampling:?}");
        }
    }
}
