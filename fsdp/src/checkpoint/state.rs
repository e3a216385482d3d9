//! The engine's state besides its tensors.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::ParamSpec;

/// `engine.json`. Its fields are part of the format: a new one needs a default. The default is a run's start.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct EngineState {
    /// Of each trained parameter. The others have no optimizer state.
    pub updates: BTreeMap<String, u64>,
    pub optimizer_states: Vec<String>,
    /// Those of them that have had no update yet.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub new_states: BTreeSet<String>,
    pub learning_rate: Option<f64>,
    /// `None` outside fp16.
    pub loss_scale: Option<f64>,
    pub good_steps: u64,
    pub skipped_in_a_row: u64,
}

impl EngineState {
    /// Whether a parameter is trained, and was so in the saved run too.
    pub(crate) fn has_state(&self, param: &ParamSpec) -> bool {
        !param.frozen && self.updates.contains_key(&param.name)
    }
}
