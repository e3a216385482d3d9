//! Frozen weights that checkpoints leave out, and know by their fingerprints.

use std::path::Path;

use flatshard_base::absolute;
use flatshard_checkpoints::hf::AdapterConfig;
use flatshard_checkpoints::{self as format, BaseWeight, BaseWeights, Fingerprint, WEIGHTS};
use flatshard_collectives::internal::{WorldExchange, WorldInternals};
use flatshard_kernels::Result;

use super::Fsdp;

/// What an engine's checkpoints and exports say of its adapters, if it has any.
pub fn adapter_config(fsdp: &Fsdp) -> Option<AdapterConfig> {
    let lora = fsdp.spec().adapters()?.clone();
    Some(AdapterConfig { base_model: fsdp.base_model.clone(), ..AdapterConfig::new(lora) })
}

impl Fsdp {
    /// Says which folder the [base weights](crate::ModelSpec::base_weight) were loaded from. Checkpoints and exports of
    /// adapters name it, and no export goes into it. A stock model's `load_weights` says so itself.
    pub fn set_base_model(&mut self, folder: impl AsRef<Path>) {
        self.base_model = Some(absolute(folder.as_ref()));
    }

    /// That folder, as an absolute path.
    pub fn base_model(&self) -> Option<&str> {
        self.base_model.as_deref()
    }

    /// Until they are given others, they go by the seed.
    pub(super) fn fingerprint_first_values(&mut self) {
        let plan = &self.executor.plan;
        for param in plan.spec.params().filter(|param| param.is_base) {
            let term = if plan.mesh.rank() == 0 { param.key(plan.options.seed) } else { 0 };
            self.fingerprints.insert(param.index, Fingerprint::from(term));
        }
    }

    /// Collective.
    pub(super) fn base_weights(&self) -> Result<BaseWeights> {
        if self.fingerprints.is_empty() {
            return Ok(BaseWeights::new());
        }
        let terms = Vec::from_iter(self.fingerprints.values().copied());
        let sums: Vec<Fingerprint> = self.own_world().reduce("the fingerprints of base weights", &terms, |all| {
            (0..terms.len()).map(|index| all.iter().map(|terms| terms[index]).sum()).collect()
        })?;
        let params = self.fingerprints.keys().map(|&param| &self.spec().params[param]);
        Ok(params
            .zip(sums)
            .map(|(param, fingerprint)| (param.name.clone(), BaseWeight { shape: param.shape.clone(), fingerprint }))
            .collect())
    }

    /// Refuses a checkpoint unless the engine's `own` base weights are those that it has left out, or it holds them itself.
    pub(super) fn check_base(&self, checkpoint: &format::Checkpoint, own: &BaseWeights) -> Result<()> {
        let path = checkpoint.path().display();
        let saved = checkpoint.base_weights()?;
        if let Some(name) = saved.keys().find(|name| !own.contains_key(*name)) {
            return Err(format::failure(format_args!(
                "{path} holds only what was trained on top of a base model, and not {name}; load it into a model with the \
                 same adapters, or merge them into the base with `flatshard checkpoint export --merge`"
            )));
        }
        for (name, weight) in own.iter().filter(|(name, _)| !holds(checkpoint, name)) {
            match saved.get(name) {
                // A fingerprint is a sum over all ranks' shards, which a pretended world lacks.
                Some(saved) if self.world().is_pretended() && saved.shape == weight.shape => {}
                Some(saved) if saved != weight && !self.base_is_loaded => {
                    return Err(format::failure(format_args!(
                        "{path} holds only what was trained on top of a base model, which is not loaded; give --model, or \
                         in the library call `load_weights` first"
                    )));
                }
                Some(saved) => saved.check(name, weight, checkpoint.path())?,
                None => return Err(format::failure(format_args!("{path} holds another model, which has no {name}"))),
            }
        }
        Ok(())
    }

    /// A base weight of this engine that the checkpoint holds, and that later ones will leave out.
    pub(super) fn base_weight_in(&self, checkpoint: &format::Checkpoint) -> Option<&str> {
        let base = self.spec().params.iter().filter(|param| param.is_base);
        base.map(|param| param.name.as_str()).find(|name| holds(checkpoint, name))
    }
}

fn holds(checkpoint: &format::Checkpoint, param: &str) -> bool {
    checkpoint.tensor(&format!("{WEIGHTS}{param}")).is_some()
}
