//! Keeps the ids of special tokens in a model's configs true to what it is trained with.

use flatshard_base::{Error, Result};
use serde_json::{Map, Value};

use super::files::{CONFIG, GENERATION_CONFIG, ModelFiles, ids};
use crate::tokenizer::Tokenizer;

const NAMES: [&str; 3] = ["bos_token", "eos_token", "pad_token"];

impl ModelFiles {
    /// After the tokenizer has changed from `old`, an id stays only if it still is the same special token.
    pub(super) fn follow_tokenizer(&mut self, old: &ModelFiles) -> Result<()> {
        // Without the configs, whose ids are in doubt.
        let mut tokenizer_files = self.clone();
        tokenizer_files.texts.retain(|file, _| ![CONFIG, GENERATION_CONFIG].contains(&file.as_str()));
        let new = Tokenizer::new(&tokenizer_files)?;
        let old = Tokenizer::new(old).ok();
        if new.named_id("eos_token").is_none() {
            // The configs are then all that says where a text ends.
            return Ok(());
        }
        // A bare config was written for some tokenizer, which may be this one.
        let is_kept = |&id: &u32| old.as_ref().map_or(new.is_special(id), |old| old.token(id) == new.token(id));
        let vocab_size = self.json(CONFIG)?["vocab_size"].as_u64().unwrap_or(u64::MAX);
        for file in [CONFIG, GENERATION_CONFIG] {
            self.edit(file, |config| {
                for name in NAMES {
                    let key = format!("{name}_id");
                    let was = ids(config.get(&key));
                    let mut now: Vec<u32> = was.iter().copied().filter(is_kept).collect();
                    let named = new.named_id(name).filter(|&id| u64::from(id) < vocab_size && !now.contains(&id));
                    if name == "eos_token" || (now.is_empty() && !was.is_empty()) {
                        now.splice(0..0, named);
                    }
                    if now != was {
                        config.insert(key, spelt(now));
                    }
                }
            })?;
        }
        Ok(())
    }

    /// The token that ends a document, for a model without a tokenizer.
    pub(crate) fn end_token_of_config(&self) -> Result<u32> {
        ids(self.json(CONFIG)?.get("eos_token_id")).first().copied().ok_or_else(|| {
            Error::invalid(
                "the ends of documents are unknown; set eos_token_id in config.json, or give --tokenizer-model",
            )
        })
    }

    /// Makes generation stop at these tokens too.
    pub fn add_stop_tokens(&mut self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Ok(());
        }
        let mut stops = Tokenizer::new(self)?.stop_tokens().to_vec();
        stops.extend(tokens);
        let mut seen = std::collections::HashSet::new();
        stops.retain(|&token| seen.insert(token));
        if self.text(GENERATION_CONFIG).is_none() {
            let config = self.json(CONFIG)?;
            let keys = NAMES.map(|name| format!("{name}_id")).into_iter().filter(|key| !config[key].is_null());
            let ids: Map<_, _> = keys.map(|key| (key.clone(), config[&key].clone())).collect();
            self.texts.insert(GENERATION_CONFIG.to_owned(), Value::Object(ids).to_string());
        }
        self.edit(GENERATION_CONFIG, |config| drop(config.insert("eos_token_id".into(), spelt(stops))))
    }

    /// A file that is absent, or that the edit leaves equal, keeps its text.
    pub fn edit(&mut self, file: &str, edit: impl FnOnce(&mut Map<String, Value>)) -> Result<()> {
        let Value::Object(old) = self.json(file)? else { return Ok(()) };
        let mut new = old.clone();
        edit(&mut new);
        if new != old {
            self.texts.insert(file.to_owned(), format!("{:#}\n", Value::Object(new)));
        }
        Ok(())
    }
}

fn spelt(ids: Vec<u32>) -> Value {
    match ids[..] {
        [] => Value::Null,
        [only] => only.into(),
        _ => ids.into(),
    }
}
