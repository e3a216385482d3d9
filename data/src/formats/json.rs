//! JSON records, one a line or in one array.

use std::io::{BufRead, Read};

use flatshard_base::{Error, Result, ensure};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use super::fields::Fields;
use super::record::{MAX_RECORD_BYTES, Sink};
use crate::text::TextReader;

/// A value takes about 100 bytes once it is parsed, however short its text.
const MAX_VALUES: usize = 1 << 22;

/// What Python writes for numbers that JSON lacks. They are read as null.
const NOT_FINITE: [&[u8]; 3] = [b"-Infinity", b"Infinity", b"NaN"];

/// Reads JSON objects that follow each other, one a line or not, or that lie in one array.
pub(crate) fn read<R: Read>(text: &mut TextReader<R>, fields: &Fields, sink: Sink) -> Result<()> {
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
                let record = next_object(text, fields)?.and_then(|object| fields.record(object));
                sink(record.map_err(|error| error.context(format_args!("line {line}")))?, line)?;
            }
            _ => return Err(Error::invalid(format_args!("line {line}: a record must be a JSON object, in {{ }}"))),
        }
    }
    ensure!(!in_array, "line {}: the file ends before its array does; it is cut short", text.line());
    Ok(())
}

/// The outer error is the file's, and names its own line.
fn next_object(text: &mut impl BufRead, fields: &Fields) -> Result<Result<Value>> {
    let mut scan = Scan::default();
    while !scan.is_closed && scan.bytes.len() <= MAX_RECORD_BYTES && scan.values <= MAX_VALUES {
        let block = text.fill_buf().map_err(Error::invalid)?;
        if block.is_empty() {
            break;
        }
        let taken = scan.take(block);
        text.consume(taken);
    }
    let is_too_large = scan.bytes.len() > MAX_RECORD_BYTES || scan.values > MAX_VALUES;
    let mut parser = serde_json::Deserializer::from_slice(&scan.bytes);
    // A record that lacks its end runs on into the next ones, and where it breaks says more than how long it is.
    let used = if is_too_large { None } else { Some(fields) };
    Ok(match parser.deserialize_map(UsedFields(used)) {
        Err(cause) if !(is_too_large && cause.is_eof()) => Err(syntax_error(cause)),
        Ok(object) if !is_too_large => Ok(object),
        _ => Err(Error::invalid(format_args!(
            "the record has over {} MiB or {MAX_VALUES} values; split it, or remove the fields that are not trained on",
            MAX_RECORD_BYTES >> 20
        ))),
    })
}

/// Collects the text of one object.
#[derive(Default)]
struct Scan {
    bytes: Vec<u8>,
    values: usize,
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    is_closed: bool,
}

impl Scan {
    /// Returns how many bytes of `block` belong to the object.
    fn take(&mut self, block: &[u8]) -> usize {
        for (index, &byte) in block.iter().enumerate() {
            self.bytes.push(byte);
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'"' => self.in_string = !self.in_string,
                b'\\' => self.is_escaped = self.in_string,
                _ if self.in_string => {}
                b',' => self.values += 1,
                b'{' | b'[' => {
                    self.depth += 1;
                    self.values += 1;
                }
                b'}' | b']' => self.depth -= 1,
                b'N' | b'y' => self.replace_not_finite(),
                _ => {}
            }
            if self.depth == 0 {
                self.is_closed = true;
                return index + 1;
            }
        }
        block.len()
    }

    fn replace_not_finite(&mut self) {
        if let Some(word) = NOT_FINITE.iter().find(|word| self.bytes.ends_with(word)) {
            self.bytes.truncate(self.bytes.len() - word.len());
            self.bytes.extend(b"null");
        }
    }
}

/// Parses the fields that are used, and leaves only the names of the others.
struct UsedFields<'a>(Option<&'a Fields>);

impl<'de> Visitor<'de> for UsedFields<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut object = Map::new();
        while let Some(name) = map.next_key::<String>()? {
            let value = match self.0 {
                Some(fields) if fields.uses(&name) => map.next_value()?,
                _ => map.next_value::<IgnoredAny>().map(|_| Value::Null)?,
            };
            object.insert(name, value);
        }
        Ok(Value::Object(object))
    }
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
    use crate::formats::record::Record;

    fn records(bytes: &[u8]) -> Result<Vec<Record>> {
        let mut found = Vec::new();
        read(&mut TextReader::new(bytes, encoding_rs::UTF_8), &Fields::default(), &mut |record, _| {
            found.push(record);
            Ok(())
        })?;
        Ok(found)
    }

    #[test]
    fn pythons_numbers_that_json_lacks_are_null_outside_of_strings() {
        let found = records(br#"{"score": [NaN, -Infinity, Infinity], "system": NaN, "text": "NaN \" Infinity"}"#);
        assert_eq!(found.unwrap(), [Record::Text { text: "NaN \" Infinity".into(), first: true, last: true }]);
    }

    #[test]
    fn a_record_of_too_many_values_is_refused_and_one_that_lacks_its_end_is_broken() {
        let numbers = "0,".repeat(MAX_VALUES + 70_000);
        let refusal = |start: &str| records(format!("{start}{numbers}0]}}").as_bytes()).unwrap_err().to_string();
        assert!(refusal(r#"{"messages": ["#).starts_with("line 1: the record has over"));
        assert!(refusal("{\"text\": \"a\"\n{\"ids\": [").starts_with("line 1: the record that starts here is broken"));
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
            for (at, byte) in edits {
                bytes[at] = byte;
            }
            if let Err(error) = records(&bytes) {
                prop_assert!(error.to_string().starts_with("line "), "{error}");
            }
        }
    }
}
