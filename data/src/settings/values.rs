//! Parsers of flag values, whose errors say what is wanted.

use clap::{Arg, ArgAction};
use serde_json::{Map, Value};

use super::MAX_COUNT;

/// A whole number from 1.
pub fn count(text: &str) -> Result<usize, String> {
    let valid = text.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count));
    valid.ok_or_else(|| format!("it must be a whole number from 1 to {MAX_COUNT}"))
}

fn number(text: &str, wanted: &str, is_valid: fn(f64) -> bool) -> Result<f64, String> {
    let valid = text.parse().ok().filter(|&number: &f64| number.is_finite() && is_valid(number));
    valid.ok_or_else(|| format!("it must be a number {wanted}"))
}

/// A number above 0.
pub fn positive(text: &str) -> Result<f64, String> {
    number(text, "above 0", |number| number > 0.0)
}

/// A number from 0.
pub fn not_negative(text: &str) -> Result<f64, String> {
    number(text, "that is 0 or more", |number| number >= 0.0)
}

/// A number from 0 to below 1.
pub fn fraction(text: &str) -> Result<f64, String> {
    number(text, "from 0 up to, but not including, 1", |number| (0.0..1.0).contains(&number))
}

/// The numbers of Megatron's `969,30,1`: training, validation and a share that is not used.
pub(crate) fn split(text: &str) -> Result<[f64; 3], String> {
    let parts: Result<Vec<_>, _> = text.split([',', '/']).map(|part| not_negative(part.trim())).collect();
    match parts.as_deref() {
        // One share, as in `--split 0.9`, would hold nothing out. Megatron's scripts mean that by 1 or 100.
        Ok(parts @ ([train @ (1.0 | 100.0)] | [train, _] | [train, _, _])) if *train > 0.0 => {
            Ok([0, 1, 2].map(|index| parts.get(index).copied().unwrap_or(0.0)))
        }
        _ => Err("it must be the shares of training and validation, such as 98,2".to_owned()),
    }
}

/// Such as the variables of a chat template.
pub fn json_object(text: &str) -> Result<Map<String, Value>, String> {
    serde_json::from_str(text).map_err(|cause| format!("it must be a JSON object: {cause}"))
}

/// A switch that a run saves, which a resume must be able to turn off again with `=false`.
pub fn switch(arg: Arg) -> Arg {
    arg.action(ArgAction::Set)
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .default_value("false")
        .hide_default_value(true)
        .hide_possible_values(true)
}
