//! The settings of rotary position embeddings, and the frequencies that follow from them.

use std::f64::consts::TAU;

use flatshard_kernels::{Error, Result, ensure};
use serde_json::json;

use super::fields::Fields;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rope {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    None,
    Linear { factor: f64 },
    Llama3 { factor: f64, low: f64, high: f64, original_length: f64 },
}

impl Rope {
    /// Reads `rope_parameters` (Transformers 5) or `rope_theta` and `rope_scaling` (Transformers 4).
    pub(super) fn read(config: Fields) -> Result<Self> {
        config.require("partial_rotary_factor", &[json!(1.0)])?;
        let old_theta = config.positive("rope_theta")?;
        let spelled = |key: &str| -> Result<Option<(Option<f64>, Scaling)>> {
            let Some(value) = config.get(key) else { return Ok(None) };
            let fields = Fields::new(value, key)?;
            Ok(Some((fields.positive("rope_theta")?, Scaling::read(fields).map_err(|error| error.context(key))?)))
        };
        let (old, new) = (spelled("rope_scaling")?, spelled("rope_parameters")?);
        if let (Some((_, old)), Some((_, new))) = (old, new) {
            ensure!(old == new, "rope_scaling and rope_parameters disagree; remove the wrong one");
        }
        let (new_theta, scaling) = new.or(old).unwrap_or((None, Scaling::None));
        if let (Some(old), Some(new)) = (old_theta, new_theta) {
            ensure!(old == new, "rope_theta is {old}, but {new} in rope_parameters; remove the wrong one");
        }
        Ok(Self { theta: new_theta.or(old_theta).unwrap_or(10_000.0), scaling })
    }

    /// For each position, the cosines and then the sines of the angles by which a head's pairs turn.
    pub fn table(&self, positions: usize, head_dim: usize) -> Vec<f32> {
        let plain = |pair: usize| self.theta.powf(-2.0 * pair as f64 / head_dim as f64);
        let frequencies: Vec<f32> = (0..head_dim / 2).map(|pair| self.scaling.apply(plain(pair)) as f32).collect();
        let row = |position: usize| {
            // Angles are rounded to f32, as they were when the model was trained.
            let angles = frequencies.iter().map(move |frequency| f64::from(frequency * position as f32));
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32)
        };
        (0..positions).flat_map(row).collect()
    }
}

impl Scaling {
    fn read(fields: Fields) -> Result<Self> {
        fields.require("partial_rotary_factor", &[json!(1.0)])?;
        let needed = |key: &str| fields.positive(key)?.ok_or_else(|| Error::invalid(format_args!("{key} is missing")));
        match fields.text("rope_type")?.or(fields.text("type")?) {
            None | Some("default") => Ok(Self::None),
            Some("linear") => Ok(Self::Linear { factor: needed("factor")? }),
            Some("llama3") => {
                let (low, high) = (needed("low_freq_factor")?, needed("high_freq_factor")?);
                ensure!(low < high, "low_freq_factor ({low}) must be below high_freq_factor ({high})");
                let original_length = needed("original_max_position_embeddings")?;
                Ok(Self::Llama3 { factor: needed("factor")?, low, high, original_length })
            }
            Some(other) => Err(Error::invalid(format_args!(
                "rope_type {other:?} is not supported, only \"default\", \"linear\" and \"llama3\""
            ))),
        }
    }

    fn apply(self, frequency: f64) -> f64 {
        match self {
            Self::None => frequency,
            Self::Linear { factor } => frequency / factor,
            Self::Llama3 { factor, low, high, original_length } => {
                let turns = original_length * frequency / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
