//! The settings of rotary position embeddings, and the angles that follow from them.

use std::f64::consts::TAU;

use flatshard_kernels::{Result, ensure};

/// Rotary position embeddings, in the terms of Transformers' `rope_parameters`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct RopeConfig {
    /// The base of the frequencies.
    pub theta: f64,
    /// How many of a head's first elements turn.
    pub rotary_dim: usize,
    /// How the frequencies are stretched for a longer context.
    pub scaling: RopeScaling,
}

/// Transformers' `rope_type`. In each, `original_length` is its `original_max_position_embeddings`.
#[derive(Clone, Debug, PartialEq)]
#[expect(missing_docs, reason = "the fields have the names of Transformers' settings")]
#[non_exhaustive]
pub enum RopeScaling {
    /// `default`
    None,
    /// `linear`: all frequencies are divided.
    Linear { factor: f64 },
    /// `llama3`: low frequencies are divided, and high ones kept.
    Llama3 { factor: f64, low_freq_factor: f64, high_freq_factor: f64, original_length: usize },
    /// `yarn`: the same with another ramp between the two, and larger queries and keys.
    Yarn { factor: f64, beta_fast: f64, beta_slow: f64, truncate: bool, attention_factor: f64, original_length: usize },
    /// `longrope`: a divisor for each frequency, from one list for short samples and from another for long ones.
    LongRope { short_factor: Vec<f64>, long_factor: Vec<f64>, attention_factor: f64, original_length: usize },
}

impl RopeConfig {
    /// Turns a head's first `rotary_dim` elements, usually all, with element `i` paired to `i + rotary_dim / 2`.
    pub fn new(theta: f64, rotary_dim: usize) -> Self {
        Self { theta, rotary_dim, scaling: RopeScaling::None }
    }

    /// Stretches the frequencies.
    #[must_use]
    pub fn scaling(self, scaling: RopeScaling) -> Self {
        Self { scaling, ..self }
    }

    pub(crate) fn check(&self, head_dim: usize) -> Result<()> {
        let &Self { theta, rotary_dim, .. } = self;
        ensure!(theta > 0.0 && theta.is_finite(), "RoPE's theta must be positive, not {theta}");
        ensure!(
            (2..=head_dim).contains(&rotary_dim) && rotary_dim.is_multiple_of(2),
            "RoPE turns pairs within a head of {head_dim} elements, so it cannot turn {rotary_dim}"
        );
        if let RopeScaling::LongRope { short_factor, long_factor, .. } = &self.scaling {
            let pairs = rotary_dim / 2;
            ensure!(short_factor.len() == pairs && long_factor.len() == pairs, "LongRoPE needs {pairs} of each factor");
        }
        Ok(())
    }

    /// The most positions of a sample that takes the short factors, if longer ones take others.
    pub(super) fn short_length(&self) -> Option<usize> {
        match self.scaling {
            RopeScaling::LongRope { original_length, .. } => Some(original_length),
            _ => None,
        }
    }

    /// For each position, the cosines and then the sines of the angles by which a head's pairs turn.
    pub(super) fn table(&self, positions: usize, is_long: bool) -> Vec<f32> {
        let frequencies: Vec<f32> = (0..self.rotary_dim / 2).map(|pair| self.frequency(pair, is_long) as f32).collect();
        let amplitude = match self.scaling {
            RopeScaling::Yarn { attention_factor, .. } | RopeScaling::LongRope { attention_factor, .. } => {
                attention_factor
            }
            _ => 1.0,
        };
        let row = |position: usize| {
            // Angles are rounded to f32, as they were when the model was trained.
            let angles = frequencies.iter().map(move |frequency| f64::from(frequency * position as f32));
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| (value * amplitude) as f32)
        };
        (0..positions).flat_map(row).collect()
    }

    fn frequency(&self, pair: usize, is_long: bool) -> f64 {
        let rotary_dim = self.rotary_dim as f64;
        let plain = self.theta.powf(-2.0 * pair as f64 / rotary_dim);
        let blend = |kept: f64, factor: f64| plain * (kept + (1.0 - kept) / factor);
        match self.scaling {
            RopeScaling::None => plain,
            RopeScaling::Linear { factor } => plain / factor,
            RopeScaling::Llama3 { factor, low_freq_factor, high_freq_factor, original_length } => {
                let turns = original_length as f64 * plain / TAU;
                let kept = (turns - low_freq_factor) / (high_freq_factor - low_freq_factor);
                blend(kept.clamp(0.0, 1.0), factor)
            }
            RopeScaling::Yarn { factor, beta_fast, beta_slow, truncate, original_length, .. } => {
                let pair_with_turns =
                    |turns: f64| rotary_dim / 2.0 * (original_length as f64 / (turns * TAU)).log(self.theta);
                let mut first = pair_with_turns(beta_fast).max(0.0);
                let mut last = pair_with_turns(beta_slow).min(rotary_dim - 1.0);
                if truncate {
                    first = first.floor();
                    last = last.ceil();
                }
                // A ramp of no length is a step.
                let ramp_length = if first == last { 0.001 } else { last - first };
                let divided = (pair as f64 - first) / ramp_length;
                blend(1.0 - divided.clamp(0.0, 1.0), factor)
            }
            RopeScaling::LongRope { ref short_factor, ref long_factor, .. } => {
                plain / if is_long { long_factor[pair] } else { short_factor[pair] }
            }
        }
    }
}
