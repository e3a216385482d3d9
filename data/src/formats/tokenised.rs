//! Records that hold `input_ids`, as Transformers' and TRL's preprocessing leaves them.

use flatshard_base::{Error, Result, ensure};
use serde_json::{Map, Value};

use crate::cache::samples::COUNTS;
use crate::chat::parsed;

/// The fields that say which tokens count. Each has one value for each token.
pub(crate) const LOSS_FIELDS: [&str; 4] = ["labels", "completion_mask", "assistant_masks", "loss_mask"];

/// The label of a token that does not count.
const IGNORE_INDEX: i64 = -100;

pub(crate) enum Tokenised {
    Document(Vec<u32>),
    /// Each token with whether it counts.
    Sample(Vec<(u32, bool)>),
}

/// A sample if any field says which tokens count, and else a document. Padding is removed.
pub(crate) fn read(mut fields: Map<String, Value>) -> Result<Tokenised> {
    let ids = take_numbers(&mut fields, "input_ids")?.unwrap_or_default();
    if let Some(id) = ids.iter().find(|&&id| !(0..i64::from(COUNTS)).contains(&id)) {
        return Err(Error::invalid(format_args!("input_ids holds {id}, which is no token")));
    }
    let mut per_token = |name: &str| {
        let values = take_numbers(&mut fields, name)?;
        let count = values.as_ref().map_or(ids.len(), Vec::len);
        ensure!(count == ids.len(), "{name} has {count} values, and input_ids has {}", ids.len());
        Ok(values)
    };

    let mut counts: Option<Vec<bool>> = None;
    for name in LOSS_FIELDS {
        let Some(values) = per_token(name)? else { continue };
        let counts = counts.get_or_insert_with(|| vec![true; ids.len()]);
        for (index, value) in values.into_iter().enumerate() {
            if name == "labels" {
                ensure!(
                    value == IGNORE_INDEX || value == ids[index],
                    "label {index} is {value}, and must be -100 or its token, {}; labels are not shifted",
                    ids[index]
                );
                counts[index] &= value != IGNORE_INDEX;
            } else {
                counts[index] &= is_set(name, value)?;
            }
        }
    }
    let mut is_real = vec![true; ids.len()];
    for (is_real, value) in is_real.iter_mut().zip(per_token("attention_mask")?.unwrap_or_default()) {
        *is_real = is_set("attention_mask", value)?;
    }
    let real = || (0..ids.len()).filter(|&index| is_real[index]);
    let restarts =
        per_token("position_ids")?.is_some_and(|positions| real().skip(1).any(|index| positions[index] == 0));
    let is_packed = restarts || take_numbers(&mut fields, "seq_lengths")?.is_some_and(|lengths| lengths.len() > 1);
    ensure!(!is_packed, "it holds several packed samples; save them unpacked, as a run lays samples end to end itself");

    Ok(match counts {
        Some(counts) => Tokenised::Sample(real().map(|index| (ids[index] as u32, counts[index])).collect()),
        None => Tokenised::Document(real().map(|index| ids[index] as u32).collect()),
    })
}

fn is_set(name: &str, value: i64) -> Result<bool> {
    ensure!(matches!(value, 0 | 1), "{name} holds {value}, and may hold only 0 and 1");
    Ok(value == 1)
}

fn take_numbers(fields: &mut Map<String, Value>, name: &str) -> Result<Option<Vec<i64>>> {
    let Some(list) = fields.shift_remove(name) else { return Ok(None) };
    let number = |value: &Value| {
        let whole = value.as_f64().filter(|number| number.fract() == 0.0);
        whole.map(|number| number as i64).or(value.as_bool().map(i64::from))
    };
    let numbers = parsed(list, name)?.as_array().and_then(|values| values.iter().map(number).collect());
    numbers.map(Some).ok_or_else(|| Error::invalid(format_args!("{name} must be a list of whole numbers")))
}
