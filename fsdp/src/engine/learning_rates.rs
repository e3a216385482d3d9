//! The learning rates, which the ranks settle at the start of each step.

use std::collections::{BTreeMap, BTreeSet};

use flatshard_kernels::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::ModelSpec;
use crate::optimizer::check_non_negative;

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct LearningRates {
    pub(super) default: f64,
    /// What replaces that, by the parameter's index.
    pub(super) overrides: BTreeMap<usize, f64>,
}

impl LearningRates {
    pub(super) fn of_param(&self, param: usize) -> f64 {
        self.overrides.get(&param).copied().unwrap_or(self.default)
    }

    /// The rates that all ranks take, given those of each. Replicas that updated at their own would drift apart.
    pub(super) fn settle(of_ranks: &[Self], spec: &ModelSpec) -> Result<Self> {
        let defaults = Vec::from_iter(of_ranks.iter().map(|rates| rates.default));
        let default = common_rate(&defaults, "the learning rate", "set_learning_rate")?;
        let mut overrides = BTreeMap::new();
        for &param in BTreeSet::from_iter(of_ranks.iter().flat_map(|rates| rates.overrides.keys())) {
            let rates = Vec::from_iter(of_ranks.iter().map(|rates| rates.of_param(param)));
            let what = format!("the learning rate of {}", spec.params[param].name);
            overrides.insert(param, common_rate(&rates, &what, "set_learning_rate_of")?);
        }
        Ok(Self { default, overrides })
    }
}

/// Rank 0's rate. The others' may differ by rounding, as two machines' cosines do.
fn common_rate(rates: &[f64], what: &str, setter: &str) -> Result<f64> {
    rates.iter().try_for_each(|&rate| check_non_negative("learning rate", rate))?;
    let first = rates[0];
    let Some(rank) = rates.iter().position(|rate| (rate - first).abs() > 1e-6 * first) else { return Ok(first) };
    let remedy = format!("call `{setter}` alike on every rank");
    let message = format!("{what} is {first} on rank 0, and {} on rank {rank}: {remedy}", rates[rank]);
    Err(Error::new(ErrorKind::Mismatch, message))
}
