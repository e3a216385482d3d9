//! Tokenised data on disk, keyed by the data's content and the tokenizer.

pub(crate) mod encode;
mod entry;
pub(crate) mod index;
pub(crate) mod samples;

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use flatshard_base::{Error, IoContext, Result};

use self::encode::{DETAILS_INDEX, Encoder, FILES_INDEX, RECORDS, SAMPLES, SAMPLES_INDEX, TEXT, TEXT_INDEX};
use self::entry::EntryPlace;
use self::index::{Document, Entry, FileSize, Table, damaged};
use self::samples::{Details, Samples};
use crate::chat::{ChatOptions, ChatTemplate};
use crate::claim::{Claim, Outcome};
use crate::formats::data_file::DataFile;
use crate::formats::fields::{Fields, RecordKind};
use crate::formats::reader;
use crate::formats::tokens::{self, Integer, Tokens};
use crate::hashes::{Hashed, digest};
use crate::model::{ModelFiles, TOKENIZER};
use crate::settings::{DataSettings, TokenType};
use crate::tokenizer::Tokenizer;
use crate::{files, progress};

/// Changes whenever the same input would give other files.
const VERSION: u32 = 5;

pub(crate) struct Cache<'a> {
    folder: PathBuf,
    model: &'a ModelFiles,
    pub fields: Fields,
    pub token_type: Option<TokenType>,
    text_encoding: &'static encoding_rs::Encoding,
    chat_options: ChatOptions,
    check: fn() -> Result<()>,
    /// Made on first use, since token files seldom need a tokenizer.
    encoding: OnceCell<Result<Encoding>>,
}

struct Encoding {
    /// Records of tokens need none.
    tokenizer: Result<Tokenizer>,
    /// Text needs no template, so the lack of one is an error only when a chat comes.
    template: Result<ChatTemplate>,
    token_bytes: usize,
    /// Of all but the data that decides the tokens.
    id: String,
}

/// One source's text and records, tokenised.
pub(crate) struct Cached {
    pub text: Tokens,
    pub documents: Table<Document>,
    pub samples: Samples,
    pub sizes: Table<FileSize>,
    /// Tells this tokenisation from any other.
    pub id: String,
}

impl<'a> Cache<'a> {
    pub fn new(
        folder: PathBuf,
        model: &'a ModelFiles,
        settings: &DataSettings,
        kind: RecordKind,
        check: fn() -> Result<()>,
    ) -> Self {
        let fields = Fields {
            text_key: settings.json_key.clone(),
            columns: settings.data_columns.clone(),
            kind,
            ..Fields::default()
        };
        let text_encoding = settings.data_encoding.unwrap_or(encoding_rs::UTF_8);
        Self {
            folder,
            model,
            fields,
            token_type: settings.token_dtype,
            text_encoding,
            chat_options: settings.chat_options(),
            check,
            encoding: OnceCell::new(),
        }
    }

    /// The documents and the samples in `inputs`, which messages call `name`. Of several processes that want them at
    /// once, one tokenises and the others wait. A damaged entry is made again.
    pub fn open(&self, name: &Path, inputs: &[(&DataFile, &Hashed)]) -> Result<Cached> {
        let encoding = self.encoding().map_err(|error| error.context(name.display()))?;
        let contents: Vec<_> = inputs.iter().map(|(file, hashed)| (file.format, &hashed.hash)).collect();
        let id = digest(&(contents, &encoding.id));
        let place = EntryPlace::new(&self.folder, &id, inputs.iter().all(|(file, _)| files::is_public(&file.path)));
        let open =
            |folder: &Path| Cached::open(folder, name, &id, encoding.token_bytes, inputs.len(), self.fields.kind);
        if let Some(cached) = place.find(open) {
            return Ok(cached);
        }
        let with_flag = |error: Error| error.context("--data-cache-path");
        fs::create_dir_all(&self.folder).to("create the folder", &self.folder).map_err(with_flag)?;
        let claim =
            Claim::take(&place.claim_path(), format_args!("tokenising {}", name.display()), || place.find(open));
        let _claim = match claim {
            Outcome::Done(cached) => return Ok(cached),
            Outcome::Mine(claim) => claim,
        };
        let partial = place.begin().map_err(with_flag)?;
        let made = self.tokenise(inputs, encoding, partial.path()).and_then(|()| open(partial.path()));
        if made.is_ok()
            && let Err(error) = place.publish(partial.path(), open)
        {
            tracing::warn!(
                "{error}; the next start will tokenise again, unless --data-cache-path names another folder"
            );
        }
        // Whatever became of this copy: a faster process removes it, which on NFS spoils even the files that are mapped.
        let Some(published) = place.find(open) else { return made };
        drop(made);
        place.remove_partials();
        Ok(published)
    }

    /// The tokens that close the chats of this cache, and that the model's files do not name.
    pub fn own_stop_tokens(&self) -> Vec<u32> {
        let template = self.encoding.get().and_then(|encoding| encoding.as_ref().ok()?.template.as_ref().ok());
        template.map_or(Vec::new(), |template| template.own_stop_tokens().to_vec())
    }

    /// The model's tokenizer, if it has one. It is parsed once, since that takes long.
    pub fn tokenizer(&self) -> Result<Option<&Tokenizer>> {
        if self.model.text(TOKENIZER).is_none() {
            return Ok(None);
        }
        self.encoding()?.tokenizer.as_ref().map(Some).map_err(Error::clone)
    }

    fn encoding(&self) -> Result<&Encoding> {
        self.encoding.get_or_init(|| self.new_encoding()).as_ref().map_err(Error::clone)
    }

    fn new_encoding(&self) -> Result<Encoding> {
        let tokenizer = Tokenizer::new(self.model);
        let template = |tokenizer| ChatTemplate::new(self.model, tokenizer, self.chat_options.clone());
        let template = tokenizer.as_ref().map_err(Clone::clone).and_then(template);
        // A checkpoint lists the template's own stop tokens among the model's, and must get the same id.
        let own_stops = template.as_ref().map_or(&[][..], ChatTemplate::own_stop_tokens);
        let stops: BTreeSet<&u32> = tokenizer.iter().flat_map(Tokenizer::stop_tokens).chain(own_stops).collect();
        let fits = |highest: usize| highest <= u16::MAX.into();
        let is_small = tokenizer.as_ref().is_ok_and(|tokenizer| fits(tokenizer.highest_token() as usize));
        Ok(Encoding {
            token_bytes: if is_small { 2 } else { 4 },
            id: digest(&(
                VERSION,
                &self.fields,
                &self.chat_options,
                tokenizer.as_ref().ok().map(Tokenizer::fingerprint),
                &stops,
                self.text_encoding.name(),
                self.model.chat_templates()?,
            )),
            tokenizer,
            template,
        })
    }

    fn tokenise(&self, inputs: &[(&DataFile, &Hashed)], encoding: &Encoding, folder: &Path) -> Result<()> {
        let files: Vec<&DataFile> = inputs.iter().map(|&(file, _)| file).collect();
        let mut encoder = Encoder::new(&encoding.tokenizer, &encoding.template, &files, folder, encoding.token_bytes)?;
        let bar = progress::bytes("tokenising", inputs.iter().map(|(_, hashed)| hashed.stamp.bytes).sum());
        for (number, (file, hashed)) in inputs.iter().enumerate() {
            reader::read(file, &self.fields, self.text_encoding, &bar, &mut |record, line| {
                (self.check)()?;
                encoder.add(record, number, line)
            })?;
            // Other content would be kept under this one's key.
            hashed.check_unchanged(&file.path)?;
        }
        self.fields.check_all_were_found().map_err(|error| error.context(inputs[0].0.path.display()))?;
        encoder.finish()
    }
}

impl Cached {
    fn open(folder: &Path, name: &Path, id: &str, token_bytes: usize, files: usize, kind: RecordKind) -> Result<Self> {
        let tokens = |file, bytes| {
            tokens::map(&folder.join(file)).map(|map| Tokens::cached(name, map, Integer::new(bytes, false)))
        };
        let details_index = folder.join(DETAILS_INDEX);
        let details = match kind {
            RecordKind::Text => Details::Text,
            RecordKind::Pairs => Details::Pairs(Table::open(&details_index)?),
            RecordKind::Prompts => Details::Prompts(Table::open(&folder.join(RECORDS))?, Table::open(&details_index)?),
        };
        let cached = Self {
            text: tokens(TEXT, token_bytes)?,
            documents: Table::open(&folder.join(TEXT_INDEX))?,
            samples: Samples {
                tokens: tokens(SAMPLES, 4)?,
                entries: Table::open(&folder.join(SAMPLES_INDEX))?,
                details,
            },
            sizes: Table::open(&folder.join(FILES_INDEX))?,
            id: id.to_owned(),
        };
        if cached.is_whole(files) { Ok(cached) } else { Err(damaged(folder)) }
    }

    fn is_whole(&self, files: usize) -> bool {
        let total = |size: fn(&FileSize) -> u64| self.sizes.iter().map(size).fold(0, u64::saturating_add);
        let end = |last: &Entry| last.start.saturating_add(last.length);
        let has_details = match &self.samples.details {
            Details::Text => true,
            Details::Pairs(sides) => sides.len() == self.samples.entries.len(),
            Details::Prompts(all, ends) => {
                ends.len() == self.samples.entries.len() && *ends.last().unwrap_or(&0) == all.len() as u64
            }
        };
        has_details
            && self.sizes.len() == files
            && total(|file| file.document_tokens) == self.text.len()
            && total(|file| file.documents) == self.documents.len() as u64
            && total(|file| file.samples) == self.samples.entries.len() as u64
            && self.samples.entries.last().map_or(0, end) == self.samples.tokens.len()
            && self.documents.first().map_or(self.text.len(), |first| first.start) == 0
    }
}
