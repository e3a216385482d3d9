//! CSV and TSV as spreadsheets save them, whose rows are read like JSON records.

use std::io::{BufRead, Read};

use csv::{ReaderBuilder, StringRecord};
use flatshard_kernels::{Error, Result, ensure};
use serde_json::Value;

use super::reader::Sink;
use super::record::Record;
use crate::text::TextReader;

const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];
/// A table of one column has no separator, so it is read with one that no text holds.
const NO_SEPARATOR: u8 = 0;
/// Read after the last row. A quote that is never closed takes it in, with all rows on the way.
const END: &str = "\n\u{ffff}";
/// So many rows may stand above the header.
const MAX_TITLE_ROWS: usize = 20;
/// A header has one of these.
const MAIN_COLUMNS: [&str; 5] = ["text", "messages", "conversations", "completion", "output"];

struct Header {
    separator: u8,
    /// Counted from 0, without blank lines.
    row: usize,
    names: Vec<String>,
}

pub(super) fn read<R: Read>(text: &mut TextReader<R>, text_key: Option<&str>, sink: Sink) -> Result<()> {
    let text_key = text_key.map(column_name);
    let header = find_header(text.fill_buf().map_err(Error::invalid)?, text_key.as_deref())?;
    for row in reader(header.separator, text.chain(END.as_bytes())).into_records().skip(header.row + 1) {
        let row = row.map_err(Error::invalid)?;
        let line = row.position().map_or(0, |position| position.line() as usize);
        ensure!(!row.iter().any(|cell| cell.ends_with(END)), "line {line}: a quote is opened and never closed");
        if row.as_slice() != END.trim() && row.iter().any(|cell| !cell.trim().is_empty()) {
            let record = object(&header.names, &row).and_then(|object| Record::from_json(object, text_key.as_deref()));
            sink(record.map_err(|error| error.context(format_args!("line {line}")))?, line)?;
        }
    }
    Ok(())
}

fn reader<R: Read>(separator: u8, text: R) -> csv::Reader<R> {
    ReaderBuilder::new().delimiter(separator).has_headers(false).flexible(true).from_reader(text)
}

fn column_name(cell: &str) -> String {
    cell.trim().to_lowercase()
}

/// The first row that names a column to train on, under the separator that gives it the most columns.
fn find_header(start: &[u8], text_key: Option<&str>) -> Result<Header> {
    let is_main = |name: &String| text_key.map_or(MAIN_COLUMNS.contains(&name.as_str()), |key| key == name);
    let with = |separator: u8| {
        let rows = reader(separator, start).into_records().map_while(Result::ok).take(MAX_TITLE_ROWS + 1);
        let mut headers = rows.enumerate().map(|(row, cells)| {
            let separator = if cells.len() > 1 { separator } else { NO_SEPARATOR };
            Header { separator, row, names: cells.iter().map(column_name).collect() }
        });
        headers.find(|header| header.names.iter().any(is_main))
    };
    let best =
        SEPARATORS.into_iter().filter_map(with).min_by_key(|header| (header.row, usize::MAX - header.names.len()));
    best.ok_or_else(|| {
        Error::invalid(format_args!(
            "no header has a column named {}; --json-key names the one to train on",
            text_key.unwrap_or("text, messages, prompt and completion, or instruction and output")
        ))
    })
}

fn object(names: &[String], row: &StringRecord) -> Result<Value> {
    ensure!(
        row.iter().skip(names.len()).all(|cell| cell.trim().is_empty()),
        "it has {} cells, and the header {}; put text that holds the separator in quotes",
        row.len(),
        names.len()
    );
    // A text may be empty. Any other empty cell has no value.
    let is_text = |name: &str| !Record::FIELDS.contains(&name) || ["prompt", "instruction"].contains(&name);
    let cells = names.iter().zip(row).filter(|(name, cell)| !cell.is_empty() || is_text(name));
    let value = |name: &str, cell: &str| match cell.trim().to_lowercase().parse::<bool>() {
        Ok(flag) if ["label", "kto_tag"].contains(&name) => Value::from(flag),
        _ => Value::from(cell),
    };
    Ok(cells.map(|(name, cell)| (name.clone(), value(name, cell))).collect())
}
