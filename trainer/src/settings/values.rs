//! Parsers of flag values, whose errors say what is wanted.

use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use flatshard_kernels::Error;

/// The largest count that a flag takes, which keeps products of two from overflowing.
const MAX_COUNT: usize = u32::MAX as usize;

pub(crate) fn count(text: &str) -> Result<usize, String> {
    let valid = text.parse().ok().filter(|count| (1..=MAX_COUNT).contains(count));
    valid.ok_or_else(|| format!("it must be a whole number from 1 to {MAX_COUNT}"))
}

fn number(text: &str, wanted: &str, is_valid: fn(f64) -> bool) -> Result<f64, String> {
    let valid = text.parse().ok().filter(|&number: &f64| number.is_finite() && is_valid(number));
    valid.ok_or_else(|| format!("it must be a number {wanted}"))
}

pub(crate) fn positive(text: &str) -> Result<f64, String> {
    number(text, "above 0", |number| number > 0.0)
}

pub(crate) fn not_negative(text: &str) -> Result<f64, String> {
    number(text, "that is 0 or more", |number| number >= 0.0)
}

pub(crate) fn fraction(text: &str) -> Result<f64, String> {
    number(text, "from 0 up to, but not including, 1", |number| (0.0..1.0).contains(&number))
}

pub(crate) fn one_of<T>(all: &[T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Copy + FromStr<Err = Error> + Send + Sync + 'static,
{
    PossibleValuesParser::new(all.iter().map(|&choice| name(choice))).try_map(|text| text.parse())
}

/// The shares of training and validation in Megatron's `969,30,1`.
pub(crate) fn split(text: &str) -> Result<[f64; 2], String> {
    let parts: Result<Vec<_>, _> = text.split([',', '/']).map(|part| not_negative(part.trim())).collect();
    match parts.as_deref() {
        Ok(parts @ [train, rest @ ..]) if *train > 0.0 && rest.len() <= 2 => {
            let total: f64 = parts.iter().sum();
            Ok([train / total, rest.first().unwrap_or(&0.0) / total])
        }
        _ => Err("it must be the shares of training and validation, such as 98,2".to_owned()),
    }
}
