//! Streams the records of text, JSON and Parquet files, in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::Encoding;
use flatshard_kernels::{Error, Result, ensure};
use indicatif::ProgressBar;
use serde::Deserialize;
use serde_json::Value;

use super::paths::{DataFile, Format};
use super::record::Record;
use super::{parquet, table};
use crate::files::IoContext;
use crate::text::TextReader;

/// A long document is tokenised in pieces of about this many bytes.
const PIECE: usize = 1 << 15;

/// Text without a word end is cut anywhere after this many bytes.
const MAX_PIECE: usize = 1 << 20;

const MAX_RECORD: u64 = 256 << 20;

/// Takes a record with the line or row on which it starts.
pub(super) type Sink<'a> = &'a mut dyn FnMut(Record, usize) -> Result<()>;

/// Gives each record of `file` to `sink`, and advances `bar` by the file's size.
pub(super) fn read(
    file: &DataFile,
    text_key: Option<&str>,
    encoding: &'static Encoding,
    bar: &ProgressBar,
    sink: Sink,
) -> Result<()> {
    let path = &file.path;
    let opened = File::open(path).to("open", path)?;
    // The sink's errors name their own place, which can be in an earlier file.
    let mut sink_error = None;
    let mut sink = |record, line| {
        let given = match record {
            Record::Text { text, first: true, last: true } if text.len() > PIECE => {
                let mut rest = &text[..];
                cut_document(|out| Ok(move_block(&mut rest, out)), &mut |piece, _| sink(piece, line))
            }
            record => sink(record, line),
        };
        given.inspect_err(|error| sink_error = Some(error.clone()))
    };
    let result = if file.format == Format::Parquet {
        parquet::read(opened, text_key, bar, &mut sink)
    } else {
        let mut text = TextReader::new(decompressed(bar.wrap_read(opened)).to("read", path)?, encoding);
        match file.format {
            Format::Json => read_json(&mut text, text_key, &mut sink),
            Format::Table => table::read(&mut text, text_key, &mut sink),
            Format::Unnamed if starts_like_json(text.fill_buf().to("read", path)?) => {
                read_json(&mut text, text_key, &mut sink)
            }
            _ => cut_document(|out| text.read_block(out).map_err(Error::invalid), &mut sink),
        }
    };
    result.map_err(|error| sink_error.unwrap_or_else(|| error.context(path.display())))
}

fn starts_like_json(text: &[u8]) -> bool {
    let start: Vec<u8> = text.iter().copied().filter(|byte| !byte.is_ascii_whitespace()).take(3).collect();
    start.starts_with(b"{\"") || start.starts_with(b"[{\"")
}

fn move_block(rest: &mut &str, out: &mut String) -> bool {
    let end = (PIECE..rest.len()).find(|&at| rest.is_char_boundary(at)).unwrap_or(rest.len());
    out.push_str(&rest[..end]);
    *rest = &rest[end..];
    end > 0
}

fn decompressed<'a>(file: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let mut file = BufReader::new(file);
    Ok(match file.fill_buf()? {
        [0x1F, 0x8B, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(file)?;
            decoder.window_log_max(31)?;
            Box::new(decoder)
        }
        _ => Box::new(file),
    })
}

/// Cuts a document between a letter and white space, where no tokenizer in use joins the two sides.
fn cut_document(mut append_block: impl FnMut(&mut String) -> Result<bool>, sink: Sink) -> Result<()> {
    let (mut pending, mut first) = (String::new(), true);
    while append_block(&mut pending)? {
        if pending.len() <= PIECE {
            continue;
        }
        let spaces = pending.rmatch_indices([' ', '\n']).map(|(at, _)| at);
        let word_end = { spaces }.find(|&at| pending[..at].ends_with(char::is_alphabetic));
        if let Some(cut) = word_end.or((pending.len() > MAX_PIECE).then_some(pending.len())) {
            let rest = pending.split_off(cut);
            sink(Record::Text { text: std::mem::replace(&mut pending, rest), first, last: false }, 1)?;
            first = false;
        }
    }
    sink(Record::Text { text: pending, first, last: true }, 1)
}

/// Reads JSON objects that follow each other, one a line or not, or that lie in one array.
fn read_json<R: Read>(text: &mut TextReader<R>, text_key: Option<&str>, sink: Sink) -> Result<()> {
    let mut in_array = false;
    while let Some(&next) = text.fill_buf().map_err(Error::invalid)?.first() {
        let line = text.line();
        match next {
            b' ' | b'\t' | b'\n' | b',' => text.consume(1),
            b'[' | b']' if in_array == (next == b']') => {
                in_array = !in_array;
                text.consume(1);
            }
            b'{' => {
                let mut limited = text.by_ref().take(MAX_RECORD);
                let object = Value::deserialize(&mut serde_json::Deserializer::from_reader(&mut limited));
                ensure!(limited.limit() > 0, "line {line}: the record is over {} MiB long", MAX_RECORD >> 20);
                let record = object.map_err(syntax_error).and_then(|object| Record::from_json(object, text_key));
                sink(record.map_err(|error| error.context(format_args!("line {line}")))?, line)?;
            }
            _ => return Err(Error::invalid(format_args!("line {line}: a record must be a JSON object, in {{ }}"))),
        }
    }
    ensure!(!in_array, "the file ends before its array does; it is cut short");
    Ok(())
}

/// Restates an error whose position counts from the start of the record.
fn syntax_error(cause: serde_json::Error) -> Error {
    let message = cause.to_string();
    let what = message.split(" at line ").next().unwrap_or_default();
    match cause.line() {
        0 | 1 if cause.is_syntax() => Error::invalid(format_args!("{what} at column {}", cause.column())),
        _ => Error::invalid(format_args!("the record that starts here is broken: {what}")),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn records(bytes: &[u8]) -> Result<Vec<Record>> {
        let mut found = Vec::new();
        read_json(&mut TextReader::new(bytes, encoding_rs::UTF_8), None, &mut |record, _| {
            found.push(record);
            Ok(())
        })?;
        Ok(found)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn lines_and_arrays_hold_the_same_records(texts in prop::collection::vec(".*", 0..4)) {
            let objects: Vec<_> = texts.iter().map(|text| json!({ "id": [{}], "text": text })).collect();
            let want: Vec<_> = texts.into_iter().map(|text| Record::Text { text, first: true, last: true }).collect();
            let lines: String = objects.iter().map(|object| format!("{object}\r\n\r\n")).collect();
            prop_assert_eq!(&records(lines.as_bytes()).unwrap(), &want);
            prop_assert_eq!(&records(format!("{:#}", json!(objects)).as_bytes()).unwrap(), &want);
        }

        #[test]
        fn damaged_json_is_read_or_refused_with_a_line(edits in prop::collection::vec((0..90_usize, any::<u8>()), 1..4)) {
            let mut bytes = br#"{"messages": [{"role": "user", "content": "a"}]}
                {"prompt": "b", "completion": "c"}"#.to_vec();
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            if let Err(error) = records(&bytes) {
                prop_assert!(error.to_string().starts_with("line "), "{error}");
            }
        }
    }
}
