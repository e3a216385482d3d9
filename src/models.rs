//! The stock language models, with cross-entropy, [`Dpo`], [`Grpo`] or a loss of one's own, and generation. [`Config`] lists their families.
//!
//! ```
//! use flatshard::models::{Batch, Blueprint, Config, LanguageModel, ModelOptions};
//! use flatshard::{AdamW, Device, Fsdp, ModelSpec, World};
//!
//! let config = Config::from_json(
//!     r#"{"model_type": "llama", "vocab_size": 16, "hidden_size": 32, "intermediate_size": 64,
//!         "num_hidden_layers": 2, "num_attention_heads": 2}"#,
//! )?;
//! let mut spec = ModelSpec::new();
//! let blueprint = Blueprint::new(&mut spec, &config, &ModelOptions::new(1, 4))?;
//! let mut fsdp = Fsdp::builder(spec).optimizer(AdamW::new(1e-3)).build(&World::alone(), &Device::cpu())?;
//! let model = LanguageModel::new(blueprint, &fsdp)?;
//!
//! let mut step = fsdp.step(1)?;
//! model.train(&mut step.micro_batch()?, Batch::new(4, &[1, 2, 3, 4], &[2, 3, 4, 5]))?;
//! assert!((step.finish(4)?.loss() - 16f64.ln()).abs() < 0.3);
//! # Ok::<(), flatshard::Error>(())
//! ```

pub use flatshard_models::{
    Backbone, Batch, Blueprint, Completion, Config, Dpo, DpoReport, Grpo, GrpoReport, LanguageModel, ModelOptions,
    Prompt, Reference, Sampling,
};
