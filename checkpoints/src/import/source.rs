//! Sorts a checkpoint's items into weights, optimizer state and settings, however its writer nested and wrapped them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::Value;

use super::{ImportModel, numbered, some_of};
use crate::error::{Result, failure};
use crate::torch::Dcp;

/// AdamW's states, which PyTorch and flatshard name alike.
pub(super) const MOMENTS: [&str; 2] = ["exp_avg", "exp_avg_sq"];
/// Where PyTorch and Megatron keep an optimizer's settings.
const GROUP_MARKERS: [&str; 2] = ["param_groups", "param_to_group_meta"];
/// What wrappers of modules put into names.
const WRAPPERS: [&str; 4] = ["module", "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"];
/// The ends of the names of buffers, which a model computes anew.
const BUFFERS: [&str; 6] = ["_extra_state", "inv_freq", "freqs_cis", ".attn.bias", "masked_bias", "tokens_per_expert"];

/// One of the tensors that a parameter has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Weight,
    Moment(&'static str),
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Weight => f.write_str("weight"),
            Self::Moment(name) => f.write_str(name),
        }
    }
}

/// Whose names and order of rows the weights have.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Layout {
    Transformers,
    Torchtitan,
    Megatron,
}

impl Layout {
    pub fn name(self) -> &'static str {
        match self {
            Self::Transformers => "Transformers",
            Self::Torchtitan => "torchtitan",
            Self::Megatron => "Megatron",
        }
    }
}

/// Each layout is known by the name of its embedding.
const EMBEDDINGS: [(&str, Layout); 4] = [
    ("model.embed_tokens.weight", Layout::Transformers),
    ("transformer.wte.weight", Layout::Transformers),
    ("tok_embeddings.weight", Layout::Torchtitan),
    ("embedding.word_embeddings.weight", Layout::Megatron),
];
pub(super) const HEADS: [&str; 3] = ["lm_head.weight", "output.weight", "output_layer.weight"];

/// The checkpoint's keys, by the last part of each.
pub(super) type Fields<'a> = BTreeMap<String, &'a str>;

pub(super) struct Source<'a> {
    pub dcp: &'a Dcp,
    pub layout: Layout,
    pub embedding: &'static str,
    /// The keys of the tensors that lie beside the embedding, by their names within the model.
    pub weights: BTreeMap<String, &'a str>,
    /// The optimizer's state of each weight.
    pub states: BTreeMap<String, Fields<'a>>,
    /// The optimizers' groups by their whole names, which end in a number, or in a weight's name where each has a copy.
    pub groups: BTreeMap<String, Fields<'a>>,
    /// The weight that each number stands for, if the optimizer goes by numbers.
    pub numbered: BTreeMap<u64, String>,
    /// The arguments of Megatron's training script, or null.
    pub args: Value,
    pub notes: Vec<String>,
}

pub(super) fn is_buffer(name: &str) -> bool {
    BUFFERS.iter().any(|end| name.ends_with(end))
}

/// A name without its wrappers.
pub(super) fn unwrapped(name: &str) -> String {
    Vec::from_iter(name.split('.').filter(|part| !WRAPPERS.contains(part))).join(".")
}

/// What follows the last level named `marker` in a dotted path.
fn after<'a>(path: &'a str, marker: &str) -> Option<&'a str> {
    let nested = path.rsplit_once(&format!(".{marker}.")).map(|(_, rest)| rest);
    nested.or_else(|| path.strip_prefix(marker)?.strip_prefix('.'))
}

impl<'a> Source<'a> {
    pub fn sort(dcp: &'a Dcp, model: &ImportModel) -> Result<Self> {
        let names: Vec<(String, &str)> = dcp.keys().map(|key| (unwrapped(key), key)).collect();
        let mut notes = Vec::new();
        let (prefix, embedding, layout) = find_model(dcp, &names, model, &mut notes)?;
        let mut source = Self {
            dcp,
            layout,
            embedding,
            weights: BTreeMap::new(),
            states: BTreeMap::new(),
            groups: BTreeMap::new(),
            numbered: BTreeMap::new(),
            args: dcp.value("args")?,
            notes,
        };
        for (name, key) in &names {
            if let Some(name) = name.strip_prefix(prefix).filter(|_| dcp.shape(key).is_some()) {
                source.weights.insert(name.to_owned(), key);
            }
        }
        source.sort_optimizer(&names, prefix)?;
        Ok(source)
    }

    /// `names` are all keys, each after its unwrapped form. `prefix` stands before the weights' names.
    fn sort_optimizer(&mut self, names: &[(String, &'a str)], prefix: &str) -> Result<()> {
        let folder = self.dcp.folder().display();
        let mut strays = BTreeSet::new();
        let mut by_number: BTreeMap<u64, Fields<'a>> = BTreeMap::new();
        for &(ref name, key) in names {
            let (path, field) = name.rsplit_once('.').unwrap_or_default();
            if GROUP_MARKERS.iter().any(|marker| after(path, marker).is_some()) {
                self.groups.entry(path.to_owned()).or_default().insert(field.to_owned(), key);
                continue;
            }
            let owner = after(path, "state");
            let fields = if let Some(weight) = owner.and_then(|owner| self.weight_named(owner)) {
                self.states.entry(weight.to_owned()).or_default()
            } else if let Some(number) = owner.and_then(|owner| owner.parse().ok())
                && self.dcp.shape(key).is_some()
            {
                self.weights.remove(name.strip_prefix(prefix).unwrap_or(name));
                by_number.entry(number).or_default()
            } else {
                if name.contains("exp_avg") || name.contains("momentum") {
                    strays.insert(key);
                }
                continue;
            };
            if let Some(other) = fields.insert(field.to_owned(), key) {
                return Err(failure(format_args!(
                    "{folder} holds the state of several optimizers, such as {other} and {key}; save the model with \
                     its own alone"
                )));
            }
        }
        if !by_number.is_empty() && !self.name_numbered_states(&by_number)? {
            strays.extend(by_number.values().flat_map(|fields| fields.values()));
        }
        if !strays.is_empty() {
            return Err(failure(format_args!(
                "{folder} has optimizer state that names none of its weights: {}. Save what \
                 torch.distributed.checkpoint.state_dict.get_state_dict returns",
                some_of(strays)
            )));
        }
        Ok(())
    }

    /// Returns whether it could.
    fn name_numbered_states(&mut self, states: &BTreeMap<u64, Fields<'a>>) -> Result<bool> {
        let Some(names) = numbered::names(self, states)? else { return Ok(false) };
        for (number, name) in &names {
            self.states.insert(name.clone(), states[number].clone());
        }
        self.numbered = names;
        let note = "the source's optimizer goes by numbers; its groups were taken to be in the order of the model's \
                    parameters, which all shapes fit";
        self.notes.push(note.into());
        Ok(true)
    }

    /// The weight that the optimizer calls so. It may have known the model under more levels of nesting.
    pub fn weight_named<'n>(&self, mut name: &'n str) -> Option<&'n str> {
        while !self.has(name) {
            name = name.split_once('.')?.1;
        }
        Some(name)
    }

    pub fn has(&self, weight: &str) -> bool {
        self.weights.contains_key(weight)
    }

    /// Round another model than Megatron's own, it is known by the level that it adds to names.
    pub fn is_of_megatron_fsdp(&self) -> bool {
        let is_wrapped = |key: &str| key.split('.').any(|part| part == "module");
        self.layout == Layout::Megatron || self.key(self.embedding, Kind::Weight).is_some_and(is_wrapped)
    }

    pub fn has_optimizer(&self) -> bool {
        !self.states.is_empty()
    }

    /// The first of a weight's possible names that is there, or else the first, for an error to name.
    pub fn first_of<const N: usize>(&self, names: [String; N]) -> String {
        names.iter().find(|name| self.has(name)).unwrap_or(&names[0]).clone()
    }

    pub fn key(&self, weight: &str, kind: Kind) -> Option<&'a str> {
        match kind {
            Kind::Weight => self.weights.get(weight).copied(),
            Kind::Moment(moment) => self.states.get(weight)?.get(moment).copied(),
        }
    }
}

/// What stands before the weights' names, the embedding's name, and the layout.
fn find_model<'n>(
    dcp: &Dcp,
    names: &'n [(String, &str)],
    model: &ImportModel,
    notes: &mut Vec<String>,
) -> Result<(&'n str, &'static str, Layout)> {
    let folder = dcp.folder().display();
    let mut found = Vec::new();
    for (name, _) in names {
        for (embedding, layout) in EMBEDDINGS {
            let prefix = name.strip_suffix(embedding).filter(|prefix| prefix.is_empty() || prefix.ends_with('.'));
            found.extend(prefix.map(|prefix| (prefix, embedding, layout)));
        }
    }
    if found.is_empty() {
        return Err(failure(format_args!(
            "{folder} has no embedding under a name of Transformers, torchtitan or Megatron, so its weights cannot be \
             placed in {}. It has {}",
            model.name,
            some_of(dcp.keys())
        )));
    }
    if found.len() > 1 {
        let all = some_of(found.iter().map(|(prefix, ..)| format!("{prefix:?}")));
        found.retain(|(prefix, ..)| prefix.is_empty() || *prefix == "model." || prefix.ends_with(".model."));
        let [(prefix, ..)] = found[..] else {
            return Err(failure(format_args!("{folder} holds several models, under {all}; save one alone")));
        };
        notes.push(format!("the source holds models under {all}, and only that under {prefix:?} was imported"));
    }
    Ok(found[0])
}
