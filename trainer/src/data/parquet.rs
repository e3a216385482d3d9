//! Parquet tables, whose rows are read like JSON records.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};

use flatshard_kernels::{Error, Result};
use indicatif::ProgressBar;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::reader::Sink;
use super::record::Record;

pub(super) fn read(file: File, text_key: Option<&str>, bar: &ProgressBar, sink: Sink) -> Result<()> {
    let (start, size) = (bar.position(), file.metadata().map_err(Error::invalid)?.len());
    let table = SerializedFileReader::new(file).map_err(Error::invalid)?;
    let about = table.metadata().file_metadata();
    let is_needed = |name: &str| name == text_key.unwrap_or("text") || Record::FIELDS.contains(&name);
    let columns: Vec<_> = about.schema().get_fields().iter().filter(|field| is_needed(field.name())).cloned().collect();
    // With no known column, all are read, so that the error can list them.
    let needed =
        (!columns.is_empty()).then(|| Type::group_type_builder(about.schema().name()).with_fields(columns).build());
    let rows = needed.transpose().and_then(|needed| RowIter::from_file(needed, &table));
    let mut rows = rows.map_err(Error::invalid)?.with_batch_size(64);
    for number in 1.. {
        // The library panics on some damaged pages.
        let row = panic::catch_unwind(AssertUnwindSafe(|| rows.next()));
        let Some(row) = row.map_err(|_| Error::invalid(format_args!("row {number} is damaged")))? else { break };
        let record = row.map_err(Error::invalid).and_then(|row| Record::from_json(object(&row)?, text_key));
        sink(record.map_err(|error| error.context(format_args!("row {number}")))?, number)?;
        bar.set_position(start + (size as f64 * number as f64 / about.num_rows().max(1) as f64) as u64);
    }
    Ok(())
}

/// A table gives each row the fields of all rows, so one that is null was never there.
fn object(row: &Row) -> Result<Value> {
    let present = row.get_column_iter().filter(|(_, field)| !matches!(field, Field::Null));
    present.map(|(name, field)| Ok((name.clone(), value(field).map_err(|error| error.context(name))?))).collect()
}

fn value(field: &Field) -> Result<Value> {
    match field {
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::Bytes(bytes) => bytes.as_utf8().map(Value::from).map_err(|_| Error::invalid("its bytes are not UTF-8")),
        plain => Ok(plain.to_json_value()),
    }
}
