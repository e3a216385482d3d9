//! Typed reads from a JSON object, with errors that name the setting.

use flatshard_kernels::{Error, Result, ensure};
use serde_json::{Map, Value};

/// The largest size in a config, which keeps products of sizes far from overflow.
const MAX_SIZE: u64 = 1 << 24;

#[derive(Clone, Copy)]
pub(super) struct Fields<'a>(&'a Map<String, Value>);

impl<'a> Fields<'a> {
    pub fn new(value: &'a Value, name: &str) -> Result<Self> {
        value.as_object().map(Self).ok_or_else(|| Error::invalid(format_args!("{name} must be a JSON object")))
    }

    /// The value, unless it is absent or null.
    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    fn typed<T>(self, key: &str, kind: &str, read: impl Fn(&'a Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value| Error::invalid(format_args!("{key} must be {kind}, not {value}"));
        self.get(key).map(|value| read(value).ok_or_else(|| wrong(value))).transpose()
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn switch(self, key: &str, default: bool) -> Result<bool> {
        Ok(self.typed(key, "true or false", Value::as_bool)?.unwrap_or(default))
    }

    pub fn number(self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a number that is not negative", |value| value.as_f64().filter(|&number| number >= 0.0))
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>> {
        self.typed(key, "a positive number", |value| value.as_f64().filter(|&number| number > 0.0))
    }

    pub fn optional_size(self, key: &str) -> Result<Option<usize>> {
        let read = |value: &Value| value.as_u64().filter(|size| (1..=MAX_SIZE).contains(size));
        Ok(self.typed(key, &format!("a whole number from 1 to {MAX_SIZE}"), read)?.map(|size| size as usize))
    }

    pub fn size(self, key: &str) -> Result<usize> {
        self.optional_size(key)?.ok_or_else(|| Error::invalid(format_args!("{key} is missing")))
    }

    /// A size for which null means something else than absence.
    pub fn nullable_size(self, key: &str, if_absent: usize) -> Result<Option<usize>> {
        if self.0.contains_key(key) { self.optional_size(key) } else { Ok(Some(if_absent)) }
    }

    /// Refuses any value but the `supported` ones.
    pub fn require(self, key: &str, supported: &[Value]) -> Result<()> {
        let Some(value) = self.get(key) else { return Ok(()) };
        let same = |other: &Value| other == value || other.is_number() && other.as_f64() == value.as_f64();
        ensure!(supported.iter().any(same), "{key} = {value} is not supported, only {}", supported[0]);
        Ok(())
    }
}
