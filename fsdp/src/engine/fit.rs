//! Whether a checkpoint holds this engine's model and optimizer.

use std::collections::BTreeSet;

use flatshard_checkpoints::{self as format, WEIGHTS};
use flatshard_kernels::Result;

use crate::checkpoint::{EngineState, weights_name};
use crate::{Fsdp, ParamSpec};

const LISTED_DIFFERENCES: usize = 20;

impl Fsdp {
    pub(super) fn check_fit(&self, checkpoint: &format::Checkpoint, engine: Option<&EngineState>) -> Result<()> {
        // As a step of this run, it could be removed by a later save that needs it.
        if let Some(name) = engine.and(self.base_weight_in(checkpoint)) {
            return Err(format::failure(format_args!(
                "{} holds {name}, which this model's checkpoints leave out; to train adapters on it, begin a new run with \
                 `load_checkpoint_weights`, and save to another folder",
                checkpoint.path().display()
            )));
        }
        self.check_adapters_fit(checkpoint)?;
        self.check_params_fit(checkpoint)?;
        match engine {
            Some(engine) if self.spec().params().any(|param| engine.has_state(param)) => {
                self.check_states_fit(checkpoint, engine)
            }
            _ => Ok(()),
        }
    }

    /// Their shapes show the rank, but not alpha.
    fn check_adapters_fit(&self, checkpoint: &format::Checkpoint) -> Result<()> {
        let (Some(own), Some(saved)) = (self.spec().adapters(), checkpoint.adapter_config()?) else { return Ok(()) };
        let [own_scale, saved_scale] = [own, &saved.lora].map(|lora| lora.scale() as f32);
        if own_scale == saved_scale {
            return Ok(());
        }
        Err(format::failure(format_args!(
            "the adapters of {} have a scale of {saved_scale}, and the model's {own_scale}; declare it with {:?}",
            checkpoint.path().display(),
            saved.lora
        )))
    }

    /// Lists how the checkpoint's weights differ from those that this engine needs.
    fn check_params_fit(&self, checkpoint: &format::Checkpoint) -> Result<()> {
        let params = &self.spec().params;
        let path = checkpoint.path().display();
        let mut differences = Vec::new();
        for param in params {
            let ParamSpec { name, shape, .. } = param;
            match checkpoint.tensor(&weights_name(param)) {
                None if param.allows_missing || param.is_base => {}
                None => differences.push(format!("{name} {shape:?} is not in the checkpoint")),
                Some(saved) if !fits(param, saved.shape) => {
                    differences
                        .push(format!("{name} is {:?} in the checkpoint, and {shape:?} in the model", saved.shape));
                }
                Some(saved) if !saved.dtype.is_float() => differences.push(format!("{name} is {}", saved.dtype)),
                Some(_) => {}
            }
        }
        let names: BTreeSet<&str> = params.iter().map(|param| param.name.as_str()).collect();
        for tensor in checkpoint.tensors() {
            let unknown = tensor.name.strip_prefix(WEIGHTS).filter(|name| !names.contains(name));
            differences.extend(unknown.map(|name| format!("{name} {:?} is not in the model", tensor.shape)));
        }
        if differences.is_empty() {
            return Ok(());
        }
        let mut message = format!("{path} holds another model:");
        for difference in differences.iter().take(LISTED_DIFFERENCES) {
            message += &format!("\n  {difference}");
        }
        if differences.len() > LISTED_DIFFERENCES {
            message += &format!("\n  and {} more", differences.len() - LISTED_DIFFERENCES);
        }
        Err(format::failure(message))
    }

    fn check_states_fit(&self, checkpoint: &format::Checkpoint, engine: &EngineState) -> Result<()> {
        let path = checkpoint.path().display();
        let saved = &engine.optimizer_states;
        let needed = &self.state_names;
        let unused = saved.iter().find(|name| !needed.contains(name));
        let missing = needed.iter().find(|name| !saved.contains(name) && !self.optional_states.contains_key(*name));
        let remedy = match (unused, missing) {
            (None, None) => return Ok(()),
            (Some(name), None) => format!(", or drop {name:?} with `Builder::ignore_saved_state`"),
            (None, Some(name)) => format!(", or list {name:?} in `Optimizer::optional_states`"),
            (Some(_), Some(_)) => String::new(),
        };
        Err(format::failure(format_args!(
            "{path} holds the state {saved:?} of another optimizer, and this one has {needed:?}; use the same \
             optimizer, or load only the weights{remedy}"
        )))
    }
}

fn fits(param: &ParamSpec, saved: &[u64]) -> bool {
    match (&param.shape[..], saved) {
        (&[rows, cols], &[saved_rows, saved_cols]) if param.allows_new_rows => {
            saved_rows <= rows as u64 && saved_cols == cols as u64
        }
        (shape, _) => saved.iter().copied().eq(shape.iter().map(|&side| side as u64)),
    }
}
