//! The names of a model folder's files.

pub(super) const SINGLE: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
pub(super) const TORCH_SINGLE: &str = "pytorch_model.bin";
pub(super) const TORCH_INDEX: &str = "pytorch_model.bin.index.json";
pub(crate) const CONFIG: &str = "config.json";
pub(super) const GENERATION_CONFIG: &str = "generation_config.json";

/// The settings in a PEFT folder. A checkpoint of adapters has it attached.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// The tensors in a PEFT folder.
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";
/// What their names start with.
pub(super) const PEFT_PREFIX: &str = "base_model.model.";

/// The files of a model folder, besides its weights, that an export takes from a checkpoint's attached files.
pub const FILES: &[&str] = &[
    CONFIG,
    GENERATION_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
];
