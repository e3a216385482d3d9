//! Tokenised data on disk, keyed by the data's content and the tokenizer.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use flatshard_kernels::Result;
use rayon::prelude::*;
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use super::encode::{Encoder, INDEX, SAMPLES, TEXT};
use super::paths::{DataFile, Format};
use super::reader;
use super::record::Record;
use super::samples::Samples;
use super::tokens::{self, Integer, Tokens};
use crate::files::{self, IoContext};
use crate::progress;
use crate::source::ModelFiles;
use crate::tokenizer::Tokenizer;

/// Changes whenever the same input would give other files.
const VERSION: u32 = 1;

pub(super) struct Cache<'a> {
    pub folder: PathBuf,
    pub model: &'a ModelFiles,
    pub text_key: Option<&'a str>,
}

impl Cache<'_> {
    /// The documents and the samples in `inputs`, which messages call `name`. Of several processes that want them at
    /// once, one tokenises and the others wait.
    pub fn open(&self, name: &Path, inputs: &[&DataFile]) -> Result<(Tokens, Samples)> {
        let tokenizer = Tokenizer::new(self.model).map_err(|error| error.context(name.display()))?;
        let token_bytes = if tokenizer.highest_token() <= u16::MAX.into() { 2 } else { 4 };
        let contents: Vec<_> = inputs.par_iter().map(|file| content(file)).collect::<Result<_>>()?;
        let recipe = (VERSION, &contents, self.text_key, tokenizer.fingerprint(), self.model.chat_template()?);
        let entry = self.folder.join(format!("{:032x}", xxh3_128(format!("{recipe:?}").as_bytes())));

        if !entry.exists() {
            let _lock =
                files::lock(&entry.with_extension("lock")).map_err(|error| error.context("--data-cache-path"))?;
            if !entry.exists() {
                let bytes = contents.iter().map(|&(_, size, _)| size).sum();
                let partial = entry.with_extension("partial");
                let written = Encoder::new(self.model, tokenizer, &partial, token_bytes)
                    .and_then(|encoder| self.tokenise(inputs, bytes, encoder))
                    .and_then(|()| fs::rename(&partial, &entry).to("create", &entry));
                // The first error is the one to report.
                written.inspect_err(|_| drop(fs::remove_dir_all(&partial)))?;
            }
        }
        let open = |file| tokens::open(&entry.join(file));
        let text = Tokens::new(name, open(TEXT)?, 0, Integer::new(token_bytes, false));
        let samples = Samples::new(Tokens::new(name, open(SAMPLES)?, 0, Integer::new(4, false)), open(INDEX)?);
        Ok((text, samples.map_err(|error| error.context(entry.display()))?))
    }

    fn tokenise<'a>(&self, inputs: &[&'a DataFile], bytes: u64, mut encoder: Encoder<'a>) -> Result<()> {
        let bar = progress::bytes("tokenising", bytes);
        for file in inputs {
            let unit = if file.format == Format::Parquet { "row" } else { "line" };
            let mut sink = |record: Record, number| encoder.add(record, &file.path, (unit, number));
            reader::read(file, self.text_key, &bar, &mut sink)?;
        }
        encoder.finish()
    }
}

/// A file's format, size and hash.
fn content(file: &DataFile) -> Result<(Format, u64, u128)> {
    let mut opened = File::open(&file.path).to("open", &file.path)?;
    let (mut hash, mut size, mut block) = (Xxh3::new(), 0, vec![0; 1 << 16]);
    loop {
        match opened.read(&mut block).to("read", &file.path)? {
            0 => return Ok((file.format, size, hash.digest128())),
            count => {
                hash.update(&block[..count]);
                size += count as u64;
            }
        }
    }
}
