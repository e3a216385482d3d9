//! Streams the records of text, JSON and Parquet files, in bounded memory.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};

use encoding_rs::Encoding;
use flatshard_base::{Error, IoContext, Result};
use indicatif::ProgressBar;

use super::data_file::{DataFile, Format};
use super::fields::{Fields, RecordKind};
use super::prompt::PromptRecord;
use super::record::{Record, Sink};
use super::{json, parquet, table};
use crate::text::TextReader;
use crate::tokenizer::{PIECE, last_word_end};

/// Text without a word end is cut anywhere after this many bytes.
const MAX_PIECE: usize = 1 << 20;

/// Gives each record of `file` to `sink`, and advances `bar` by the file's size.
pub(crate) fn read(
    file: &DataFile,
    fields: &Fields,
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
        parquet::read(opened, fields, bar, &mut sink)
    } else {
        let mut text = TextReader::new(decompressed(bar.wrap_read(opened)).to("read", path)?, encoding);
        if file.format == Format::Text && starts_like_json(text.fill_buf().to("read", path)?) {
            tracing::info!(
                "{} starts like JSON, and is read as plain text; name it .jsonl if it holds records",
                path.display()
            );
        }
        match file.format {
            Format::Json => json::read(&mut text, fields, &mut sink),
            Format::Table => table::read(&mut text, fields, &mut sink),
            Format::Unnamed if starts_like_json(text.fill_buf().to("read", path)?) => {
                json::read(&mut text, fields, &mut sink)
            }
            _ if fields.kind == RecordKind::Pairs => Err(Error::invalid(format_args!(
                "it is plain text; give a file of records with {}",
                fields.kind.described()
            ))),
            _ if fields.kind == RecordKind::Prompts => read_lines(text, &mut sink),
            _ => cut_document(|out| text.read_block(out).map_err(Error::invalid), &mut sink),
        }
    };
    result.map_err(|error| sink_error.unwrap_or_else(|| error.context(path.display())))
}

/// A prompt on each line that is not blank.
fn read_lines(text: impl BufRead, sink: Sink) -> Result<()> {
    for (line, number) in text.lines().zip(1..) {
        let line = line.map_err(Error::invalid)?;
        if !line.trim().is_empty() {
            sink(Record::Prompt(PromptRecord::of_text(&line)), number)?;
        }
    }
    Ok(())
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

/// Cuts a document into pieces that can be tokenised one by one.
fn cut_document(mut append_block: impl FnMut(&mut String) -> Result<bool>, sink: Sink) -> Result<()> {
    let mut pending = String::new();
    let mut first = true;
    while append_block(&mut pending)? {
        if pending.len() <= PIECE {
            continue;
        }
        let cut = match last_word_end(&pending) {
            Some(word_end) => word_end,
            None if pending.len() > MAX_PIECE => pending.len(),
            None => continue,
        };
        let rest = pending.split_off(cut);
        sink(Record::Text { text: std::mem::replace(&mut pending, rest), first, last: false }, 1)?;
        first = false;
    }
    sink(Record::Text { text: pending, first, last: true }, 1)
}
