//! Optimizer state that goes by numbers, as `optimizer.state_dict()` gives it and Megatron-FSDP's guide saves it.
//!
//! The numbers count the weights of each group in turn, and the checkpoint does not say which those are. But groups are
//! nearly always filtered from `model.parameters()`, whose order is that of the saved weights. So if no shape is in two
//! groups, a group is the weights of its shapes, in that order. Its sequence of shapes then confirms this.

use std::collections::{BTreeMap, BTreeSet};

use super::source::{Fields, HEADS, MOMENTS, Source, is_buffer};
use crate::error::Result;

/// The weight that each number stands for, or `None` unless all are certain in that way.
pub(super) fn names(source: &Source<'_>, states: &BTreeMap<u64, Fields<'_>>) -> Result<Option<BTreeMap<u64, String>>> {
    let mut groups = Vec::new();
    for key in source.groups.values().filter_map(|fields| fields.get("params")) {
        let Ok(numbers) = serde_json::from_value::<Vec<u64>>(source.dcp.value(key)?) else { return Ok(None) };
        // This also bounds the work on a file of many long groups.
        if groups.iter().map(Vec::len).sum::<usize>() + numbers.len() > states.len() {
            return Ok(None);
        }
        groups.extend((!numbers.is_empty()).then_some(numbers));
    }
    Ok(match_shapes(source, states, &groups).filter(|names| names.len() == states.len()))
}

fn match_shapes(
    source: &Source<'_>,
    states: &BTreeMap<u64, Fields<'_>>,
    groups: &[Vec<u64>],
) -> Option<BTreeMap<u64, String>> {
    let mut weights = Vec::new();
    for (name, key) in source.weights.iter().filter(|(name, _)| !is_buffer(name)) {
        weights.push((source.dcp.position(key)?, name, source.dcp.shape(key)?));
    }
    weights.sort();

    let mut names = BTreeMap::new();
    for numbers in groups {
        let shape_of = |number| source.dcp.shape(states.get(number)?.get(MOMENTS[0])?);
        let shapes: Vec<&[u64]> = numbers.iter().map(shape_of).collect::<Option<_>>()?;
        let own_shapes = BTreeSet::from_iter(&shapes);
        let mut members = Vec::from_iter(weights.extract_if(.., |(.., shape)| own_shapes.contains(shape)));
        // A tied head is saved twice, and counted once.
        if members.len() > shapes.len() {
            members.retain(|(_, name, _)| !HEADS.contains(&name.as_str()));
        }
        if !members.iter().map(|(.., shape)| shape).eq(&shapes) {
            return None;
        }
        names.extend(numbers.iter().zip(members).map(|(&number, (_, name, _))| (number, name.clone())));
    }
    Some(names)
}
