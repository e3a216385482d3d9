//! Parsers of flag values, whose errors say what is wanted.

use std::ops::RangeInclusive;
use std::str::FromStr;

use clap::builder::{PossibleValuesParser, TypedValueParser};
pub(crate) use flatshard_data::settings::values::{count, fraction, not_negative, positive, switch};
use flatshard_kernels::Error;

pub(crate) fn one_of<T>(all: &[T], name: fn(T) -> &'static str) -> impl TypedValueParser<Value = T> + use<T>
where
    T: Copy + FromStr<Err = Error> + Send + Sync + 'static,
{
    PossibleValuesParser::new(all.iter().map(|&choice| name(choice))).try_map(|text| text.parse())
}

pub(super) fn one_of_or_none<T>(
    all: &[T],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = Option<T>> + use<T>
where
    T: Copy + FromStr + Send + Sync + 'static,
{
    PossibleValuesParser::new(all.iter().map(|&choice| name(choice)).chain(["none"])).map(|text| text.parse().ok())
}

/// A step, or the steps from one to another, as in `57-60`.
pub(crate) fn steps(text: &str) -> Result<RangeInclusive<u64>, String> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    match [first, last].map(|number| number.trim().parse::<u64>()) {
        [Ok(first), Ok(last)] if (1..=last).contains(&first) => Ok(first..=last),
        _ => Err("it must be a step, counted from 1, or a range of steps such as 57-60".to_owned()),
    }
}

pub(super) fn probability(text: &str) -> Result<f32, &'static str> {
    text.parse().ok().filter(|number| (0.0..1.0).contains(number)).ok_or("it must be at least 0 and less than 1")
}

/// One entry of a schedule of batch sizes, such as `2.4B:320`.
pub(super) fn batch_from(text: &str) -> Result<(u64, usize), &'static str> {
    let number = |text: &str| {
        let units = [('K', 1e3), ('M', 1e6), ('B', 1e9), ('T', 1e12)];
        let text = text.trim_matches(',').to_uppercase();
        let with_unit = units.into_iter().find_map(|(letter, unit)| Some((text.strip_suffix(letter)?, unit)));
        let (digits, unit) = with_unit.unwrap_or((&text, 1.0));
        not_negative(digits).ok().map(|number| (number * unit) as u64)
    };
    let entry = text
        .split_once(':')
        .and_then(|(tokens, size)| Some((number(tokens)?, count(&number(size)?.to_string()).ok()?)));
    entry.ok_or("it must be tokens and a batch size, such as 2.4B:320")
}
