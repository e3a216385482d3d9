//! CSV and TSV as spreadsheets save them, whose rows are read like JSON records.

use std::io::{BufRead, Read};

use csv::{ReaderBuilder, StringRecord};
use flatshard_base::{Error, Result, ensure};
use serde_json::Value;

use super::fields::Fields;
use super::quotes::StrictQuotes;
use super::record::{MAX_RECORD_BYTES, Record, Sink};
use crate::text::TextReader;

const SEPARATORS: [u8; 3] = [b',', b';', b'\t'];
/// A table of one column has no separator, so it is read with one that no text holds.
const NO_SEPARATOR: u8 = 0;
/// Read after the last row. A quote that is never closed takes it in, with all rows on the way.
const END: &str = "\n\u{ffff}";
/// So many rows may stand above the header.
const MAX_TITLE_ROWS: usize = 20;

struct Header {
    separator: u8,
    /// Counted from 0, without blank lines.
    row: usize,
    names: Vec<String>,
}

pub(crate) fn read<R: Read>(text: &mut TextReader<R>, fields: &Fields, sink: Sink) -> Result<()> {
    let fields = &fields.in_lower_case();
    let header = find_header(text.fill_buf().map_err(Error::invalid)?, fields)?;
    let mut rows = reader(header.separator, StrictQuotes::new(text, header.separator).chain(END.as_bytes()).take(0));
    let mut names = header.names.iter().enumerate().filter(|(_, name)| fields.uses(name));
    if let Some((_, name)) = names.find(|&(index, name)| header.names[..index].contains(name)) {
        return Err(Error::invalid(format_args!("two columns are named {name}; rename one")));
    }
    let mut row = StringRecord::new();
    for number in 0.. {
        rows.get_mut().set_limit(MAX_RECORD_BYTES as u64);
        if !rows.read_record(&mut row).map_err(Error::invalid)? {
            break;
        }
        let line = row.position().map_or(0, |position| position.line() as usize);
        ensure!(
            rows.get_ref().limit() > 0,
            "line {line}: the row is over {} MiB long, or a quote is never closed",
            MAX_RECORD_BYTES >> 20
        );
        if number <= header.row {
            continue;
        }
        ensure!(!row.iter().any(|cell| cell.ends_with(END)), "line {line}: a quote is opened and never closed");
        if row.as_slice() != END.trim() && row.iter().any(|cell| !cell.trim().is_empty()) {
            let record = object(&header.names, &row, fields).and_then(|object| fields.record(object));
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
fn find_header(start: &[u8], fields: &Fields) -> Result<Header> {
    let text_key = fields.text_key.as_deref();
    let is_main = |name: &String| {
        let known = fields.known_name(name).unwrap_or(name);
        text_key.map_or(fields.kind.main_fields().contains(&known), |key| key == known)
    };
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
        let first_line = start.split(|&byte| byte == b'\n').next().unwrap_or_default();
        let first_line: String = String::from_utf8_lossy(first_line).chars().take(100).collect();
        Error::invalid(format_args!(
            "no header has a column named {}, and the first line is {first_line:?}; {}",
            text_key.unwrap_or(fields.kind.described()),
            fields.kind.naming()
        ))
    })
}

fn object(names: &[String], row: &StringRecord, fields: &Fields) -> Result<Value> {
    ensure!(
        row.iter().skip(names.len()).all(|cell| cell.trim().is_empty()),
        "it has {} cells, and the header {}; put text that holds the separator in quotes",
        row.len(),
        names.len()
    );
    let value = |name: &str, cell: &str| match fields.known_name(name).unwrap_or(name) {
        // A text may be empty. Any other empty cell has no value.
        "prompt" | "instruction" => Value::from(cell),
        known if cell.is_empty() && Record::FIELDS.contains(&known) => Value::Null,
        "label" | "kto_tag" => cell.trim().to_lowercase().parse::<bool>().map_or(Value::from(cell), Value::from),
        _ => Value::from(cell),
    };
    Ok(names.iter().zip(row).map(|(name, cell)| (name.clone(), value(name, cell))).collect())
}
