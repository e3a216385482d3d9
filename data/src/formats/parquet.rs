//! Parquet tables, whose rows are read like JSON records.

use std::fs::File;
use std::panic::{self, AssertUnwindSafe};

use flatshard_base::{Error, Result};
use indicatif::ProgressBar;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde_json::Value;

use super::fields::Fields;
use super::record::{Record, Sink};

pub(crate) fn read(file: File, fields: &Fields, bar: &ProgressBar, sink: Sink) -> Result<()> {
    let start = bar.position();
    let size = file.metadata().map_err(Error::invalid)?.len();
    let table = SerializedFileReader::new(file).map_err(Error::invalid)?;
    let about = table.metadata().file_metadata();
    let columns: Vec<_> =
        about.schema().get_fields().iter().filter(|field| fields.uses(field.name())).cloned().collect();
    // With no known column, all are read, so that the error can list them.
    let needed =
        (!columns.is_empty()).then(|| Type::group_type_builder(about.schema().name()).with_fields(columns).build());
    let rows = needed.transpose().and_then(|needed| RowIter::from_file(needed, &table));
    let mut rows = rows.map_err(Error::invalid)?.with_batch_size(64);
    for number in 1.. {
        // The library panics on some damaged pages.
        let row = panic::catch_unwind(AssertUnwindSafe(|| rows.next()));
        let Some(row) = row.map_err(|_| Error::invalid(format_args!("row {number} is damaged")))? else { break };
        let record = row.map_err(Error::invalid).and_then(|row| fields.record(record(&row)?));
        sink(record.map_err(|error| error.context(format_args!("row {number}")))?, number)?;
        bar.set_position(start + (size as f64 * number as f64 / about.num_rows().max(1) as f64) as u64);
    }
    Ok(())
}

/// Of a picture or a sound, it only matters that it is there.
fn record(row: &Row) -> Result<Value> {
    let column = |(name, field): (&String, &Field)| {
        let value = match field {
            Field::ListInternal(list) if Record::MEDIA_FIELDS.contains(&name.as_str()) => {
                (list.len() > 0).then_some(true).into()
            }
            Field::Group(_) | Field::Bytes(_) if Record::MEDIA_FIELDS.contains(&name.as_str()) => true.into(),
            _ => value(field).map_err(|error| error.context(name))?,
        };
        Ok((name.clone(), value))
    };
    row.get_column_iter().map(column).collect()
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
