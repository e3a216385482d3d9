//! One file for each model family. It reads a `config.json` into layers, under Transformers' names, which both import
//! and export use.
//!
//! To add a family, write such a file and list it in [`FAMILIES`]. Most start from [`standard::StandardConfig`] and change
//! what differs, as `qwen3.rs` and `gemma3.rs` do. `docs/architecture.md` lists the tests to add.

mod family;
mod gemma3;
mod gpt2;
mod llama;
mod mistral;
mod mixtral;
mod olmo2;
mod olmoe;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_moe;
mod smollm3;
mod standard;

use flatshard_checkpoints::hf::ExpertNames;

pub(crate) use self::family::{Family, ModelShape};
pub(crate) const FAMILIES: &[Family] = &[
    gemma3::FAMILY,
    gpt2::FAMILY,
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    olmo2::FAMILY,
    olmoe::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::FAMILY,
    qwen3_moe::FAMILY,
    smollm3::FAMILY,
];

pub(crate) fn find(model_type: &str) -> Option<&'static Family> {
    FAMILIES.iter().find(|family| family.model_type == model_type)
}

/// Transformers' class for a `model_type`, which servers and converters go by.
pub fn architecture_of(model_type: &str) -> Option<&'static str> {
    find(model_type).map(|family| family.architecture)
}

/// How the files of a `model_type` name its experts, if it has any.
pub fn expert_names_of(model_type: &str) -> Option<ExpertNames> {
    find(model_type)?.expert_names
}
