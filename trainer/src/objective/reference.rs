//! The frozen model that DPO and GRPO compare with: the weights that the run began with, without any adapters.

use std::path::PathBuf;

use flatshard_fsdp::Fsdp;
use flatshard_kernels::Result;
use flatshard_models::{LanguageModel, Reference};

use crate::Job;
use crate::weights::WeightSources;

/// Where those lie: a model's folder or a checkpoint. `None` for random ones.
pub(crate) type ReferenceWeights = Option<PathBuf>;

/// Its own engine, unless the trained model's serves, or none is needed.
pub(super) struct ReferenceModel(Option<(Fsdp, LanguageModel)>);

impl ReferenceModel {
    /// Beside `policy`, with the random weights of `seed`. Collective.
    pub fn new(job: &Job, policy: &Fsdp, seed: u64) -> Result<Self> {
        let Some((spec, blueprint)) = job.declare_reference()? else { return Ok(Self(None)) };
        let fsdp =
            Fsdp::builder(spec).options(job.reference_options().seed(seed)).build(policy.world(), policy.device())?;
        let model = LanguageModel::new(blueprint, &fsdp)?;
        Ok(Self(Some((fsdp, model))))
    }

    pub fn load(&mut self, weights: &ReferenceWeights) -> Result<()> {
        let Some((fsdp, model)) = &mut self.0 else { return Ok(()) };
        let loaded = WeightSources { model: weights.clone(), ..WeightSources::default() }.load(model, fsdp);
        loaded.map_err(|error| error.context("the reference model"))
    }

    pub fn lend(&mut self) -> Reference<'_> {
        self.0.as_mut().map_or(Reference::BaseModel, |(fsdp, model)| Reference::Frozen(fsdp, model))
    }
}
