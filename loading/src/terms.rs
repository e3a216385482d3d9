//! The library's names for the command's flags.
//!
//! The errors of `flatshard-data` name their remedy as a flag, which a user of the library does not have. Every error
//! of that crate passes through here on its way out, and a test keeps the table whole.

use flatshard_base::Error;

const TERMS: &[(&str, &str)] = &[
    ("--adapter", "`Adapter::open`"),
    ("--allow-changed-data", "`allow_changed_data`"),
    ("--allow-dropped-text", "`allow_dropped_text`"),
    ("--chat-template", "`Pretrained::replace_chat_template`"),
    ("--data-cache-path", "`cache_path`"),
    ("--data-columns", "`column`"),
    ("--data-encoding", "`encoding`"),
    ("--data-path", "the loader's paths"),
    ("--eod-mask-loss", "`eod_mask_loss`"),
    ("--json-key", "`json_key`"),
    ("--load", "`Fsdp::load`"),
    ("--model", "`Pretrained::open`"),
    ("--no-shuffle", "`shuffle(false)`"),
    ("--null-tokenizer-eod-id", "`Pretrained::replace_tokenizer`"),
    ("--objective", "`flatshard train` the objective"),
    ("--pack", "`pack`"),
    ("--pretrained-checkpoint", "`Fsdp::load_checkpoint_weights`"),
    ("--reset-attention-mask", "`reset_attention_mask`"),
    ("--reset-position-ids", "`reset_position_ids`"),
    ("--revision", "the revision"),
    ("--sample-order", "`megatron_order`"),
    ("--seed", "`seed`"),
    ("--seq-length", "`seq_length`"),
    ("--split", "`split`"),
    ("--token-dtype", "`token_type`"),
    ("--tokenizer-model", "`Pretrained::replace_tokenizer`"),
    ("--valid-data-path", "`validation_paths`"),
];

pub(crate) fn in_library_terms(error: Error) -> Error {
    Error::new(error.kind(), translate(&error.to_string()))
}

/// Only at the start of a word, since the hub's cache has such dashes inside the names of its folders.
pub(crate) fn translate(message: &str) -> String {
    let word = |word: &str| {
        let term = TERMS.iter().find_map(|(flag, term)| Some(format!("{term}{}", word.strip_prefix(flag)?)));
        term.unwrap_or_else(|| word.to_owned())
    };
    Vec::from_iter(message.split(' ').map(word)).join(" ")
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    fn untranslated(path: &Path) -> Vec<String> {
        if let Ok(entries) = fs::read_dir(path) {
            return entries.flat_map(|entry| untranslated(&entry.unwrap().path())).collect();
        }
        let source = fs::read_to_string(path).unwrap().replace('"', " ");
        let code = source.lines().filter(|line| !line.trim_start().starts_with("//"));
        let is_flag = |word: &str| word.strip_prefix("--").is_some_and(|name| name.starts_with(char::is_lowercase));
        code.map(translate).filter(|line| line.split(' ').any(is_flag)).collect()
    }

    #[test]
    fn every_flag_that_the_data_crate_names_has_a_term() {
        assert_eq!(untranslated(&Path::new(env!("CARGO_MANIFEST_DIR")).join("../data/src")), [""; 0]);
    }
}
