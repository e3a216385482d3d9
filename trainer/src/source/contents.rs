//! A model's files as they go into a checkpoint, and come out of it.

use std::fs;

use flatshard_kernels::Result;

use super::{ModelFiles, Place, TOKENIZER};
use crate::files::IoContext;
use crate::text;

/// A tokenizer's files that flatshard does not read, but other programs that open an export do.
const COMPANIONS: [&str; 4] = ["added_tokens.json", "merges.txt", "tokenizer.model", "vocab.json"];

impl ModelFiles {
    /// Keeps the bytes of the tokenizer's files in `place`, instead of any earlier ones.
    pub(super) fn keep_originals(&mut self, place: &Place) -> Result<()> {
        self.originals.clear();
        for name in COMPANIONS.into_iter().chain(super::TOKENIZER_FILES) {
            if let Some(path) = place.file(name)? {
                self.originals.insert(name.to_owned(), fs::read(&path).to("read", &path)?);
            }
        }
        Ok(())
    }

    /// Adds a file from its bytes.
    pub(crate) fn insert(&mut self, name: &str, bytes: Vec<u8>) -> Result<()> {
        if !COMPANIONS.contains(&name) {
            self.texts.insert(name.to_owned(), text::decode(&bytes).map_err(|error| error.context(self.place(name)))?);
        }
        self.originals.insert(name.to_owned(), bytes);
        Ok(())
    }

    /// Each file byte for byte. One with a byte-order mark or in UTF-16, which Transformers cannot read, is plain UTF-8.
    pub(crate) fn contents(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let texts = self.texts.iter().map(|(name, text)| {
            let is_plain =
                |bytes: &&Vec<u8>| str::from_utf8(bytes).is_ok_and(|plain| plain.replace("\r\n", "\n") == *text);
            (name.as_str(), self.originals.get(name).filter(is_plain).map_or(text.as_bytes(), Vec::as_slice))
        });
        texts.chain(COMPANIONS.into_iter().filter_map(|name| Some((name, self.originals.get(name)?.as_slice()))))
    }

    /// Whether `other` describes a model with the same shapes and math.
    /// Another tokenizer brings its own padding token.
    pub(crate) fn has_same_config(&self, other: &Self, has_other_tokenizer: bool) -> Result<bool> {
        let config = |files: &Self| {
            let mut files = files.clone();
            if has_other_tokenizer {
                files.edit(super::CONFIG, |config| drop(config.shift_remove("pad_token_id")))?;
            }
            files.config()
        };
        Ok(config(self)? == config(other)?)
    }

    /// Whether `other` gives any text the same tokens.
    pub(crate) fn has_same_tokenizer(&self, other: &Self) -> bool {
        self.text(TOKENIZER) == other.text(TOKENIZER) || self.json(TOKENIZER) == other.json(TOKENIZER)
    }
}
