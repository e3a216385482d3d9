//! A model's tokenizer, with the tokens that begin and end a text.

use std::collections::BTreeMap;
use std::ops::Range;

use flatshard_base::{Error, Result};
use serde_json::{Value, json};
use tokenizers::AddedToken;
use xxhash_rust::xxh3::xxh3_128;

use crate::model::files::{CONFIG, GENERATION_CONFIG, ModelFiles, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, ids};
use crate::text::floor_char_boundary;

pub(crate) const ADDED_TOKENS: &str = "added_tokens_decoder";

/// Stands for the text before a cut. See [`Tokenizer::encode_continuation`].
const ANCHOR: &str = "a";

/// A long text is tokenised in pieces of about this many bytes, since the library takes over 100 for each.
pub(crate) const PIECE: usize = 1 << 15;

/// A chat without a word end is cut anywhere after this many.
const MAX_CHAT_PIECE: usize = 1 << 18;

/// The last place between a letter and white space, where no tokenizer in use joins the two sides.
pub(crate) fn last_word_end(text: &str) -> Option<usize> {
    let mut spaces = text.rmatch_indices([' ', '\n']).map(|(at, _)| at);
    spaces.find(|&at| text[..at].ends_with(char::is_alphabetic))
}

/// How many bytes at the start of `text` are tokenised together.
fn chat_piece_length(text: &str) -> usize {
    let cut_within = |bytes: usize| match floor_char_boundary(text, bytes) {
        end if end == text.len() => Some(end),
        end => last_word_end(&text[..end]),
    };
    cut_within(PIECE).or_else(|| cut_within(MAX_CHAT_PIECE)).unwrap_or(floor_char_boundary(text, MAX_CHAT_PIECE))
}

/// A token, and where it lies in its text.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Token {
    pub id: u32,
    start: u32,
    end: u32,
}

impl Token {
    pub fn bytes(&self) -> Range<usize> {
        self.start as usize..self.end as usize
    }
}

/// Turns text into tokens and back, as the model's `tokenizer.json` says.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    start: Vec<u32>,
    anchor: Vec<u32>,
    /// The end token comes first.
    stops: Vec<u32>,
    named: BTreeMap<String, String>,
    hash: u128,
}

impl Tokenizer {
    /// The tokenizer among a model's files.
    pub fn new(files: &ModelFiles) -> Result<Self> {
        let text = files.text(TOKENIZER).ok_or_else(|| {
            Error::invalid(format_args!(
                "text needs a tokenizer, and {} has no {TOKENIZER}; name one with --tokenizer-model, or use token files",
                files.origin
            ))
        })?;
        let unreadable = |cause| Error::invalid(cause).context(files.place(TOKENIZER));
        let config = files.json(TOKENIZER_CONFIG)?;
        let rebuilt = as_llama_tokenizer(files, &config);
        let text = rebuilt.as_deref().unwrap_or(text);
        let mut inner: tokenizers::Tokenizer = text.parse().map_err(unreadable)?;
        inner.with_padding(None).with_truncation(None).map_err(unreadable)?;
        add_tokens_of_config(&mut inner, &config).map_err(|error| error.context(files.place(TOKENIZER_CONFIG)))?;

        let mut named = read_named_tokens(files)?;
        let mut stops = Vec::from_iter(named.get("eos_token").and_then(|token| inner.token_to_id(token)));
        for file in [CONFIG, GENERATION_CONFIG] {
            stops.extend(ids(files.json(file)?.get("eos_token_id")));
        }
        stops.retain(|&id| inner.id_to_token(id).is_some());
        if let Some(end) = stops.first().and_then(|&id| inner.id_to_token(id)) {
            named.entry("eos_token".to_owned()).or_insert(end);
        }

        let framed = inner.encode(ANCHOR, true).map_err(unreadable)?;
        let added = framed.get_special_tokens_mask().iter().take_while(|&&added| added == 1).count();
        let anchor = inner.encode(ANCHOR, false).map_err(unreadable)?.get_ids().to_vec();
        Ok(Self {
            start: framed.get_ids()[..added].to_vec(),
            anchor,
            stops,
            named,
            hash: xxh3_128(format!("{text}{}", config[ADDED_TOKENS]).as_bytes()),
            inner,
        })
    }

    /// The tokens that the tokenizer puts before a text, such as Llama's begin token, unless `tokens` start with them.
    pub(crate) fn missing_start(&self, tokens: impl Iterator<Item = u32>) -> &[u32] {
        if tokens.take(self.start.len()).eq(self.start.iter().copied()) { &[] } else { &self.start }
    }

    /// The tokens of `text`, after the begin token if the tokenizer has one.
    pub fn encode_with_start(&self, text: &str) -> Result<Vec<u32>> {
        let tokens = self.encode(text)?;
        Ok([self.missing_start(tokens.iter().copied()), &tokens].concat())
    }

    /// The tokens at which the model stops writing.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stops
    }

    /// The token that ends a document.
    pub fn end_token(&self) -> Result<u32> {
        self.stops.first().copied().ok_or_else(|| {
            Error::invalid(
                "the model names no end token; set eos_token in tokenizer_config.json, or eos_token_id in config.json",
            )
        })
    }

    /// The padding token, unless that also is another of the special tokens.
    pub(crate) fn distinct_pad_token(&self) -> Option<u32> {
        let others = ["bos_token", "eos_token", "unk_token"].map(|name| self.named_id(name));
        self.named_id("pad_token").filter(|&token| !others.contains(&Some(token)))
    }

    /// The tokens of `text`, with none added.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(text, false).map_err(Error::invalid)?.get_ids().to_vec())
    }

    /// The text of `tokens`, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, false).map_err(Error::invalid)
    }

    /// The tokens of `text` where it follows a word. Some tokenizers mark the start of a text, and a long document
    /// that is tokenised in pieces must get that mark only once.
    pub(crate) fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        match self.encode(&format!("{ANCHOR}{text}"))?.strip_prefix(&self.anchor[..]) {
            Some(tokens) => Ok(tokens.to_vec()),
            None => self.encode(text),
        }
    }

    /// Each token of `text` with its bytes. The ranges leave no gaps, also where a tokenizer trims white space off them.
    pub(crate) fn encode_with_ranges(&self, text: &str) -> Result<Vec<Token>> {
        let mut tokens = Vec::new();
        let mut start = 0;
        while start < text.len() {
            let end = start + chat_piece_length(&text[start..]);
            let anchor = if start > 0 { ANCHOR } else { "" };
            let mut piece = self.encode_piece(&format!("{anchor}{}", &text[start..end]))?;
            let mut skipped = anchor.len() as u32;
            if piece.iter().any(|token| token.start < skipped && token.end > skipped) {
                piece = self.encode_piece(&text[start..end])?;
                skipped = 0;
            }
            let moved = |at: u32| at + start as u32 - skipped;
            let own = piece.into_iter().filter(|token| token.start >= skipped);
            tokens.extend(own.map(|token| Token { start: moved(token.start), end: moved(token.end), ..token }));
            start = end;
        }
        Ok(tokens)
    }

    fn encode_piece(&self, text: &str) -> Result<Vec<Token>> {
        use tokenizers::{Model, OffsetType, PreTokenizer};
        // The steps of `encode` without its post-processor, which is what trims.
        let mut pieces = self.inner.get_added_vocabulary().extract_and_normalize(self.inner.get_normalizer(), text);
        if let Some(splitter) = self.inner.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut pieces).map_err(Error::invalid)?;
        }
        pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get())).map_err(Error::invalid)?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::Byte).map_err(Error::invalid)?;
        let token = |(&id, &(start, end)): (&u32, &(usize, usize))| Token { id, start: start as u32, end: end as u32 };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).map(token).collect())
    }

    /// Everything that decides which tokens a document gets. Caches and checkpoints hold a hash of this text, so its
    /// spelling must stay.
    pub(crate) fn fingerprint(&self) -> String {
        fingerprint(self.hash, self.stops.first().copied(), &self.named)
    }

    /// The highest id of any token.
    pub fn highest_token(&self) -> u32 {
        self.inner.get_vocab(true).into_values().max().unwrap_or(0)
    }

    /// The id of the token that is spelt so in the vocabulary.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// How the vocabulary spells a token.
    pub fn token(&self, id: u32) -> Option<String> {
        self.inner.id_to_token(id)
    }

    /// The id of the token that goes by a name such as `eos_token`.
    pub fn named_id(&self, name: &str) -> Option<u32> {
        self.inner.token_to_id(self.named.get(name)?)
    }

    pub(crate) fn is_added(&self, token: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().contains_key(&token)
    }

    /// Whether it differs from `other` in nothing but further added tokens.
    pub(crate) fn extends(&self, other: &Self) -> bool {
        let steps = |tokenizer: &tokenizers::Tokenizer| {
            serde_json::to_value((tokenizer.get_normalizer(), tokenizer.get_pre_tokenizer(), tokenizer.get_model()))
                .ok()
        };
        let added = other.inner.get_added_vocabulary().get_vocab();
        self.start == other.start
            && added.iter().all(|(token, &id)| self.inner.token_to_id(token) == Some(id))
            && steps(&self.inner) == steps(&other.inner)
    }

    pub(crate) fn is_special(&self, token: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&token).is_some_and(|added| added.special)
    }

    /// Special tokens by the names that chat templates use, such as `eos_token`.
    pub(crate) fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.named
    }
}

/// Special tokens by names such as `eos_token`. The tokenizer's config overrules the map.
fn read_named_tokens(files: &ModelFiles) -> Result<BTreeMap<String, String>> {
    let mut named = BTreeMap::new();
    for file in [SPECIAL_TOKENS, TOKENIZER_CONFIG] {
        for (name, value) in files.json(file)?.as_object().into_iter().flatten() {
            if name.ends_with("_token")
                && let Some(content) = value.as_str().or(value["content"].as_str())
            {
                named.insert(name.clone(), content.to_owned());
            }
        }
    }
    Ok(named)
}

/// An old Llama `tokenizer.json` puts a `▁` after every special token. Transformers' class overrules that, and puts one
/// only at the start, unless its config says `legacy`.
fn as_llama_tokenizer(files: &ModelFiles, config: &Value) -> Option<String> {
    config["tokenizer_class"].as_str().filter(|class| class.starts_with("LlamaTokenizer"))?;
    let mut json = files.json(TOKENIZER).ok()?;
    let marks_spaces =
        json["normalizer"]["normalizers"][0]["type"] == "Prepend" || json["pre_tokenizer"]["type"] == "Metaspace";
    if !marks_spaces {
        return None;
    }
    let scheme = match (config["add_prefix_space"] == false, config["legacy"] == true) {
        (true, _) => "never",
        (false, true) => "always",
        (false, false) => "first",
    };
    json["normalizer"] = Value::Null;
    json["pre_tokenizer"] =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
    Some(json.to_string())
}

/// Transformers adds the tokens that only the config lists, in the order of their ids.
fn add_tokens_of_config(tokenizer: &mut tokenizers::Tokenizer, config: &Value) -> Result<()> {
    let listed = config[ADDED_TOKENS].as_object().into_iter().flatten();
    let by_id: BTreeMap<u32, &Value> = listed.filter_map(|(id, token)| Some((id.parse().ok()?, token))).collect();
    let mut missing = Vec::new();
    for token in by_id.values() {
        let Some(content) = token["content"].as_str() else { continue };
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(content) {
            let is_special = token["special"] == true;
            missing.push(
                AddedToken::from(content, is_special)
                    .single_word(token["single_word"] == true)
                    .lstrip(token["lstrip"] == true)
                    .rstrip(token["rstrip"] == true)
                    .normalized(token["normalized"].as_bool().unwrap_or(!is_special)),
            );
        }
    }
    tokenizer.add_tokens(missing).map(drop).map_err(Error::invalid)
}

fn fingerprint(hash: u128, end_token: Option<u32>, named: &BTreeMap<String, String>) -> String {
    let end_token = match end_token {
        Some(id) => format!("Some({id})"),
        None => "None".to_owned(),
    };
    let named: Vec<String> = named.iter().map(|(name, token)| format!("{}: {}", quoted(name), quoted(token))).collect();
    format!("{hash:x} {end_token} {{{}}}", named.join(", "))
}

fn quoted(text: &str) -> String {
    let mut out = String::from('"');
    for character in text.chars() {
        match character {
            '\'' => out.push(character),
            _ => out.extend(character.escape_debug()),
        }
    }
    out.push('"');
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fingerprint_keeps_the_spelling_that_checkpoints_hashed() {
        let named = [("bos_token", "<｜a▁b｜>"), ("eos_token", "'\"\\\n\u{200b}")];
        let named = named.into_iter().map(|(name, token)| (name.to_owned(), token.to_owned())).collect();
        assert_eq!(
            fingerprint(0xab, Some(2), &named),
            r#"ab Some(2) {"bos_token": "<｜a▁b｜>", "eos_token": "'\"\\\n\u{200b}"}"#
        );
        assert_eq!(fingerprint(1, None, &BTreeMap::new()), "1 None {}");
    }
}
