//! Checking that all ranks were started alike.

use std::collections::{HashMap, HashSet};

use easy_ext::ext;
use flatshard_kernels::{Error, ErrorKind, Result};

use crate::World;
use crate::control::message::encode;
use crate::exchange::WorldExchange;
use crate::identity::some_of;

/// A value that is longer would bury the difference.
const LONGEST_SHOWN_WHOLE: usize = 120;

type Settings = Vec<(String, String)>;

/// Comparing settings.
#[ext(WorldAgreement)]
pub impl World {
    /// Checks that every rank has the same named settings, in the same order. If not, every rank gets one
    /// [`ErrorKind::Mismatch`] error that names the first differences.
    fn agree(&self, what: &str, settings: &[(String, String)]) -> Result<()> {
        // Digests first: a model's settings from thousands of ranks would not fit into one exchange.
        let digest = xxhash_rust::xxh3::xxh3_128(&encode(&settings));
        let other = self.reduce(what, &digest, |all| all.iter().position(|digest| *digest != all[0]))?;
        let Some(other) = other else { return Ok(()) };
        let own = if [0, other].contains(&self.rank()) { settings.to_vec() } else { Vec::new() };
        let rank_table = &self.control().rank_table;
        let message: String = self.reduce(what, &own, |all| {
            let differences = differences(&all[0], &all[other]);
            format!(
                "{} and {} differ in {what}: {differences}; start every rank alike",
                rank_table.get(0),
                rank_table.get(other)
            )
        })?;
        Err(Error::new(ErrorKind::Mismatch, message))
    }
}

fn differences(first: &Settings, second: &Settings) -> String {
    fn values(settings: &Settings) -> HashMap<&String, &str> {
        settings.iter().map(|(name, value)| (name, value.as_str())).collect()
    }
    let firsts = values(first);
    let seconds = values(second);
    let mut seen = HashSet::new();
    let names = first.iter().chain(second).map(|(name, _)| name).filter(|name| seen.insert(*name));
    let listed = some_of(names.filter_map(|name| {
        let [a, b] = [&firsts, &seconds].map(|values| values.get(name).copied());
        let [a, b] = (a != b).then(|| shortened([a, b].map(|value| value.unwrap_or("absent"))))?;
        Some(format!("{name} is {a} and {b}"))
    }));
    match first.iter().zip(second).find(|(a, b)| a != b) {
        Some(((a, x), (b, y))) if listed.is_empty() => format!("one has {a} = {x} where the other has {b} = {y}"),
        None if listed.is_empty() => "one repeats a setting".into(),
        _ => listed,
    }
}

/// Of two long lists, such as the fields of a struct, only the first item in which they differ.
fn shortened(values: [&str; 2]) -> [String; 2] {
    let is_long = values.iter().any(|value| value.len() > LONGEST_SHOWN_WHOLE);
    match values[0].split(", ").zip(values[1].split(", ")).find(|(a, b)| a != b) {
        Some((a, b)) if is_long => [a, b].map(|item| format!("\"… {item} …\"")),
        _ => values.map(str::to_owned),
    }
}
