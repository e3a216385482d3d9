//! Keeps a config's vocabulary and context as large as what the model is trained with.

use flatshard_base::Result;
use serde_json::Value;

use super::files::{CONFIG, ModelFiles, TOKENIZER, TOKENIZER_CONFIG};
use crate::tokenizer::{ADDED_TOKENS, Tokenizer};

const VOCAB_SIZE: &str = "vocab_size";
const MAX_POSITIONS: &str = "max_position_embeddings";
const ORIGINAL_POSITIONS: &str = "original_max_position_embeddings";

impl ModelFiles {
    /// Makes room for added tokens that lie past the config's vocabulary.
    pub fn grow_vocabulary(&mut self) -> Result<()> {
        let Some(vocab_size) = self.json(CONFIG).ok().and_then(|config| config[VOCAB_SIZE].as_u64()) else {
            return Ok(());
        };
        if self.highest_listed_token().is_none_or(|highest| highest < vocab_size) {
            return Ok(());
        }
        let tokenizer = Tokenizer::new(self)?;
        let needed = tokenizer.highest_token() + 1;
        // A tokenizer whose ordinary tokens do not fit is that of another model, which the data's check will say.
        if (vocab_size as u32..needed).any(|id| !tokenizer.is_added(id)) || u64::from(needed) <= vocab_size {
            return Ok(());
        }
        self.grown_from.get_or_insert(vocab_size as usize);
        self.edit(CONFIG, |config| drop(config.insert(VOCAB_SIZE.into(), needed.into())))
    }

    /// From the files' lists of added tokens, which spares most runs from building the tokenizer twice.
    fn highest_listed_token(&self) -> Option<u64> {
        #[derive(serde::Deserialize)]
        struct Listed {
            added_tokens: Vec<Value>,
        }
        let listed: Listed = serde_json::from_str(self.text(TOKENIZER)?).ok()?;
        let config = self.json(TOKENIZER_CONFIG).ok()?;
        let in_config = config[ADDED_TOKENS].as_object().into_iter().flatten().filter_map(|(id, _)| id.parse().ok());
        listed.added_tokens.iter().filter_map(|token| token["id"].as_u64()).chain(in_config).max()
    }

    /// Writes out the settings of RoPE's scaling that follow from the context length, so that another length leaves the
    /// model's math as it is.
    pub fn pin_rope_scaling(&mut self) -> Result<()> {
        self.edit(CONFIG, |config| {
            let Some(length) = config.get(MAX_POSITIONS).and_then(Value::as_u64) else { return };
            let original = config.get(ORIGINAL_POSITIONS).and_then(Value::as_u64);
            for key in ["rope_scaling", "rope_parameters"] {
                if let Some(table) = config.get_mut(key) {
                    pin_rope_table(table, length, original);
                }
            }
        })
    }

    /// States a longer context in the files, so that a server lets the model use all that it was trained on.
    pub fn raise_positions(&mut self, positions: usize) -> Result<()> {
        self.pin_rope_scaling()?;
        self.edit(CONFIG, |config| drop(config.insert(MAX_POSITIONS.into(), positions.into())))?;
        self.edit(TOKENIZER_CONFIG, |config| {
            let is_shorter = |length: &&mut Value| length.as_u64().is_some_and(|length| length < positions as u64);
            if let Some(length) = config.get_mut("model_max_length").filter(is_shorter) {
                *length = positions.into();
            }
        })
    }
}

/// `original` is the config's own `original_max_position_embeddings`, which comes before the table's.
fn pin_rope_table(table: &mut Value, length: u64, original: Option<u64>) {
    let Some(entries) = table.as_object_mut() else { return };
    // There may be a table for each type of layer.
    for inner in entries.values_mut() {
        pin_rope_table(inner, length, original);
    }
    let rope_type = table["rope_type"].as_str().or(table["type"].as_str());
    if !matches!(rope_type, Some("llama3" | "yarn" | "longrope" | "su")) {
        return;
    }
    let original = original.or(table[ORIGINAL_POSITIONS].as_u64()).unwrap_or(length);
    table[ORIGINAL_POSITIONS] = original.into();
    if table["factor"].is_null() {
        table["factor"] = (length as f64 / original as f64).into();
    }
}
