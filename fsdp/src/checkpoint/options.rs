//! What a save does besides writing the engine's state.

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::sync::Arc;

use ciborium::Value;
use flatshard_checkpoints::hf::{ADAPTER_CONFIG, AdapterConfig};
use flatshard_checkpoints::{
    self as format, BASE_FILE, BaseWeights, ENGINE_FILE, Label, Retention, STATE_FILE, Validation,
};
use flatshard_kernels::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::peers::Peers;
use super::rank_states::{self, RANK_STATES_FILE};
use super::state::EngineState;

/// What [`Fsdp::save_with`](crate::Fsdp::save_with) does besides saving the engine.
///
/// Once the new checkpoint is committed, the earlier ones of its line that no `keep_` rule keeps are removed. Files
/// that flatshard did not write, and checkpoints of other lines, never are.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SaveOptions {
    keep_last: Option<usize>,
    keep_temporary: Option<usize>,
    keep_every: Option<u64>,
    keep_best: usize,
    keep_steps: Vec<u64>,
    pub(crate) label: Label,
    pub(crate) files: BTreeMap<String, Arc<[u8]>>,
    /// As JSON. An error waits for the save, which gives it to all ranks.
    rank_state: Option<Result<String>>,
}

impl SaveOptions {
    /// Keeps all checkpoints that are not [temporary](Self::temporary), and attaches no files.
    pub fn new() -> Self {
        Self::default()
    }

    /// Keeps only this many of the newest checkpoints, at least 1, besides those that another rule keeps.
    pub fn keep_last(self, checkpoints: usize) -> Self {
        Self { keep_last: Some(checkpoints), ..self }
    }

    /// Also keeps the steps that are multiples of this.
    pub fn keep_every(self, steps: u64) -> Self {
        Self { keep_every: Some(steps), ..self }
    }

    /// Also keeps this many checkpoints with the lowest [validation loss](Self::validation_loss).
    pub fn keep_best(self, checkpoints: usize) -> Self {
        Self { keep_best: checkpoints, ..self }
    }

    /// Also keeps this step, such as while it is being copied.
    pub fn keep_step(mut self, step: u64) -> Self {
        self.keep_steps.push(step);
        self
    }

    /// Keeps a [temporary](Self::temporary) checkpoint while it is among this many of the newest. The default is 2.
    pub fn keep_temporary(self, checkpoints: usize) -> Self {
        Self { keep_temporary: Some(checkpoints), ..self }
    }

    /// Marks the checkpoint as a mere safeguard, such as one that a timer asked for. Later saves remove it, and it does
    /// not count towards [`keep_last`](Self::keep_last).
    pub fn temporary(mut self, temporary: bool) -> Self {
        self.label.temporary = temporary;
        self
    }

    /// Records how good the weights are, on the `data` that this text names. Losses on different data are never
    /// compared, and one that is not finite is left out.
    pub fn validation_loss(mut self, loss: f64, data: impl Into<String>) -> Self {
        self.label.validation = loss.is_finite().then(|| Validation { loss, data: data.into() });
        self
    }

    /// Attaches a file, whose name has only ASCII letters, digits, `.`, `_` and `-`. An export copies `config.json`
    /// and a tokenizer's files. Rank 0's files are the ones that are saved.
    pub fn file(mut self, name: impl Into<String>, bytes: impl AsRef<[u8]>) -> Self {
        self.files.insert(name.into(), bytes.as_ref().into());
        self
    }

    /// Saves a state of this rank's own, such as its random generator or its place in the data. If one rank gives one,
    /// all must. It is saved as JSON, like the shared state, and
    /// [`Fsdp::load_with_rank_states`](crate::Fsdp::load_with_rank_states) returns it.
    pub fn rank_state<R: Serialize + DeserializeOwned>(self, state: &R) -> Self {
        Self { rank_state: Some(to_json("the rank's state", state)), ..self }
    }

    /// Adds the file of all ranks' own states, on rank 0. Collective.
    pub(crate) fn with_rank_states(mut self, peers: &Peers) -> Result<Self> {
        let mut own = self.rank_state.take().transpose();
        if matches!(own, Ok(Some(_))) && self.files.contains_key(RANK_STATES_FILE) {
            own =
                Err(format::failure(format_args!("the name {RANK_STATES_FILE} is taken by `rank_state`; use another")));
        }
        Ok(match rank_states::gather(peers, own)? {
            Some(file) => self.file(RANK_STATES_FILE, file),
            None => self,
        })
    }

    pub(crate) fn with_base_weights(self, weights: &BaseWeights) -> Result<Self> {
        if weights.is_empty() {
            return Ok(self);
        }
        Ok(self.file(BASE_FILE, serde_json::to_vec(weights).map_err(format::failure)?))
    }

    /// A config that the caller has attached stays, since it may know a better name for the base model.
    pub(crate) fn with_adapters(self, config: Option<AdapterConfig>) -> Self {
        match config.filter(|_| !self.files.contains_key(ADAPTER_CONFIG)) {
            Some(config) => self.file(ADAPTER_CONFIG, format!("{:#}\n", config.to_json())),
            None => self,
        }
    }

    /// Adds the two files of state, after checking all that could fail the save in the background.
    pub(crate) fn with_state<S: Serialize + DeserializeOwned>(&self, engine: &EngineState, state: &S) -> Result<Self> {
        if self.keep_last == Some(0) || self.keep_temporary == Some(0) {
            return Err(format::failure("keeping the last 0 checkpoints would remove the new one; keep at least 1"));
        }
        if self.keep_every == Some(0) {
            return Err(format::failure("no step is a multiple of 0; give `keep_every` at least 1"));
        }
        for name in self.files.keys() {
            format::check_file_name(name)?;
            if [BASE_FILE, ENGINE_FILE, STATE_FILE].contains(&name.as_str()) {
                return Err(format::failure(format_args!("the name {name} is taken in a checkpoint; use another")));
            }
        }
        let text = to_json("the state", state)?;
        let engine = serde_json::to_vec(engine).map_err(format::failure)?;
        Ok(self.clone().file(STATE_FILE, text).file(ENGINE_FILE, engine))
    }
}

/// Refuses a state that would not come back as it is.
fn to_json<S: Serialize + DeserializeOwned>(what: &str, state: &S) -> Result<String> {
    let text =
        serde_json::to_string(state).map_err(|cause| format::failure(format_args!("{what} is no JSON: {cause}")))?;
    if Value::serialized(state).is_ok_and(|value| !is_finite(&value)) {
        let cause = "JSON has no NaN or infinity";
        return Err(format::failure(format_args!("{what} would not load again, as {cause}; save `None`")));
    }
    serde_json::from_str::<S>(&text)
        .map_err(|cause| format::failure(format_args!("{what} would not load again: {cause}")))?;
    Ok(text)
}

/// serde_json writes any other float as `null`, which an `Option` would read as `None`.
fn is_finite(value: &Value) -> bool {
    match value {
        Value::Float(number) => number.is_finite(),
        Value::Array(items) => items.iter().all(is_finite),
        Value::Map(entries) => entries.iter().all(|(_, value)| is_finite(value)),
        _ => true,
    }
}

/// The rules of `options`, in the format's own terms.
pub fn retention(options: &SaveOptions) -> Retention {
    Retention {
        last: options.keep_last.and_then(NonZeroUsize::new),
        temporary: options.keep_temporary.and_then(NonZeroUsize::new).unwrap_or(Retention::default().temporary),
        every: options.keep_every.and_then(NonZeroU64::new),
        best: options.keep_best,
        steps: options.keep_steps.clone(),
    }
}
