use flatshard_fsdp::testing::LoopCheck;
use flatshard_fsdp::{AdamW, Fsdp, ModelSpec, Precision};
use flatshard_kernels::{Device, Result};
use flatshard_models::{Batch, Blueprint, LanguageModel, ModelOptions};
use serde_json::json;

use crate::config::{model_types, small};

#[test]
fn every_family_trains_alike_on_any_mesh_and_through_a_resume() -> Result<()> {
    for (seed, model_type) in model_types().into_iter().enumerate() {
        let config = small(json!({ "model_type": model_type, "head_dim": 6, "pad_token_id": null }))?;
        let options = ModelOptions::new(1, 5).recompute(seed % 2 == 0);
        let check = LoopCheck::new().cases(4).seed(seed as u64).precisions(&[Precision::Fp32, Precision::Bf16]);
        let outcome = check.run(
            || Ok(Device::cpu_with_threads(1)),
            |trial| {
                let mut spec = ModelSpec::new();
                let blueprint = Blueprint::new(&mut spec, &config, &options)?;
                let mut fsdp = trial.build(Fsdp::builder(spec).optimizer(AdamW::new(0.01)))?;
                let model = LanguageModel::new(blueprint, &fsdp)?;
                trial.train(&mut fsdp, |fsdp, number, micro_batches| {
                    let mut step = fsdp.step(micro_batches.len())?;
                    for index in micro_batches {
                        let ids = Vec::from_iter((0..6).map(|place| ((place * (number + 2) + 5 * index) % 31) as u32));
                        model.train(&mut step.micro_batch()?, Batch::new(5, &ids[..5], &ids[1..]))?;
                    }
                    step.finish(5 * micro_batches.len() as u64)
                })
            },
        );
        outcome.map_err(|error| error.context(model_type))?;
    }
    Ok(())
}
