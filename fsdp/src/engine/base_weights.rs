//! Frozen weights that checkpoints leave out, and know by their fingerprints.

use flatshard_checkpoints::{self as format, BaseWeight, BaseWeights, Fingerprint, WEIGHTS};
use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldExchange, WorldInternals};
use flatshard_kernels::Result;

use super::Fsdp;

impl Fsdp {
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
}

/// Refuses a checkpoint unless the engine's `own` base weights are those that it has left out, or it holds them itself.
pub(super) fn check_base(checkpoint: &format::Checkpoint, own: &BaseWeights, world: &World) -> Result<()> {
    let path = checkpoint.path().display();
    let saved = checkpoint.base_weights()?;
    if let Some(name) = saved.keys().find(|name| !own.contains_key(*name)) {
        return Err(format::failure(format_args!(
            "{path} holds only what was trained on top of a base model, and not {name}; load it into a model with the same \
             adapters, or merge them into the base with `flatshard checkpoint export --merge`"
        )));
    }
    for (name, weight) in own.iter().filter(|(name, _)| checkpoint.tensor(&format!("{WEIGHTS}{name}")).is_none()) {
        match saved.get(name) {
            // A fingerprint is a sum over all ranks' shards, which a pretended world lacks.
            Some(saved) if world.is_pretended() && saved.shape == weight.shape => {}
            Some(saved) => saved.check(name, weight, checkpoint.path())?,
            None => return Err(format::failure(format_args!("{path} holds another model, which has no {name}"))),
        }
    }
    Ok(())
}
