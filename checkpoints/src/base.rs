//! The weights that a checkpoint of adapters leaves out, and what it knows them by.

use std::collections::BTreeMap;
use std::path::Path;

use half::bf16;
use serde::{Deserialize, Serialize};

use crate::error::{Result, damaged, failure};
use crate::read::Checkpoint;

/// The attached file that lists them.
pub const BASE_FILE: &str = "base.json";

/// By their names.
pub type BaseWeights = BTreeMap<String, BaseWeight>;

/// One of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BaseWeight {
    /// Its sides, outermost first.
    pub shape: Vec<usize>,
    /// Of its values.
    pub fingerprint: Fingerprint,
}

/// A sum over a tensor's elements, so that any ranks can each take some. It sees values rounded to bf16, so a model has
/// the same in fp32 and in bf16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fingerprint(u64);

impl Fingerprint {
    /// Adds the elements from the index `first` on.
    pub fn add(&mut self, first: usize, values: &[f32]) {
        for (index, &value) in (first as u64..).zip(values) {
            let mixed = (index << 16 | u64::from(bf16::from_f32(value).to_bits())).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            self.0 = self.0.wrapping_add(mixed ^ mixed >> 32);
        }
    }
}

impl From<u64> for Fingerprint {
    fn from(bits: u64) -> Self {
        Self(bits)
    }
}

impl std::iter::Sum for Fingerprint {
    fn sum<I: Iterator<Item = Self>>(terms: I) -> Self {
        Self(terms.fold(0, |sum, term| sum.wrapping_add(term.0)))
    }
}

impl BaseWeight {
    /// Refuses what was `found` in place of this weight of the checkpoint at `path`.
    pub fn check(&self, name: &str, found: &Self, path: &Path) -> Result<()> {
        if self == found {
            return Ok(());
        }
        let what = if self.shape == found.shape { "other values" } else { "another shape" };
        Err(failure(format_args!(
            "{} was trained on top of another base model: its {name} had {what}. Give it the model that the run began with",
            path.display()
        )))
    }
}

impl Checkpoint {
    /// Those that it leaves out. Most checkpoints have none.
    pub fn base_weights(&self) -> Result<BaseWeights> {
        let Some(text) = self.file(BASE_FILE)? else { return Ok(BaseWeights::new()) };
        serde_json::from_slice(&text).map_err(|cause| damaged(&self.path().join(BASE_FILE), cause))
    }
}
