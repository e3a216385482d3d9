//! What a family's file provides.

use flatshard_checkpoints::hf::ExpertNames;
use flatshard_kernels::Result;
use serde_json::Value;

use crate::decoder::DecoderConfig;
use crate::fields::Fields;

pub(crate) struct Family {
    pub model_type: &'static str,
    /// The class in Transformers.
    pub architecture: &'static str,
    /// How its files name the experts, if it has any.
    pub expert_names: Option<ExpertNames>,
    /// Transformers' values for the settings that a config leaves out.
    pub defaults: fn() -> Value,
    /// Refuses by name a setting that changes the math and is not supported.
    pub read: fn(Fields) -> Result<ModelShape>,
}

/// What a config describes.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct ModelShape {
    pub decoder: DecoderConfig,
    /// The longest sequence that it was made for.
    pub max_positions: usize,
}
