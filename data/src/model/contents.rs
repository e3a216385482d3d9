//! A model's files as they go into a checkpoint, and come out of it.

use std::fs;

use flatshard_base::{IoContext, Result};
use serde_json::Value;

use super::files::{ModelFiles, TOKENIZER};
use super::location::Location;
use crate::text;
use crate::tokenizer::Tokenizer;

/// A tokenizer's files that flatshard does not read, but other programs that open an export do.
const COMPANIONS: [&str; 4] = ["added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json"];

impl ModelFiles {
    /// Keeps the bytes of the tokenizer's files in `place`, instead of any earlier ones.
    pub(super) fn keep_originals(&mut self, place: &Location) -> Result<()> {
        self.originals.clear();
        for name in COMPANIONS.into_iter().chain(super::TOKENIZER_FILES) {
            if let Some(path) = place.file(name)? {
                self.originals.insert(name.to_owned(), fs::read(&path).to("read", &path)?);
            }
        }
        Ok(())
    }

    /// Adds a file from its bytes.
    pub fn insert(&mut self, name: &str, bytes: Vec<u8>) -> Result<()> {
        if !COMPANIONS.contains(&name) {
            self.texts.insert(name.to_owned(), text::decode(&bytes).map_err(|error| error.context(self.place(name)))?);
        }
        self.originals.insert(name.to_owned(), bytes);
        Ok(())
    }

    /// Each file byte for byte. One with a byte-order mark or in UTF-16, which Transformers cannot read, is plain UTF-8.
    pub fn contents(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let texts = self.texts.iter().map(|(name, text)| {
            let is_plain =
                |bytes: &&Vec<u8>| str::from_utf8(bytes).is_ok_and(|plain| plain.replace("\r\n", "\n") == *text);
            (name.as_str(), self.originals.get(name).filter(is_plain).map_or(text.as_bytes(), Vec::as_slice))
        });
        texts.chain(COMPANIONS.into_iter().filter_map(|name| Some((name, self.originals.get(name)?.as_slice()))))
    }

    /// If this tokenizer only adds tokens to the vocabulary of `saved`, it takes that one's rules for splitting text.
    /// Transformers rewrites those whenever it saves a tokenizer, and a run must go on with its own.
    pub fn keep_rules_of(&mut self, saved: &Self) -> Result<()> {
        if self.text(TOKENIZER).is_none() || saved.text(TOKENIZER).is_none() || self.extends_tokenizer(saved) {
            return Ok(());
        }
        let mut new = self.json(TOKENIZER)?;
        let mut old = saved.json(TOKENIZER)?;
        let added = |tokenizer: &Value| tokenizer["added_tokens"].as_array().map_or(0, Vec::len);
        if new["model"]["vocab"] == old["model"]["vocab"] && added(&new) > added(&old) {
            old["added_tokens"] = new["added_tokens"].take();
            self.texts.insert(TOKENIZER.to_owned(), old.to_string());
        }
        Ok(())
    }

    /// Whether this is the tokenizer of `saved`, perhaps with more added tokens.
    pub fn extends_tokenizer(&self, saved: &Self) -> bool {
        let extends = || Result::<bool>::Ok(Tokenizer::new(self)?.extends(&Tokenizer::new(saved)?));
        self.text(TOKENIZER) == saved.text(TOKENIZER) || extends().unwrap_or(false)
    }
}
