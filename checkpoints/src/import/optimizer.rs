//! The optimizer's count of steps and its settings, and whether it is AdamW as flatshard has it.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::recipe::Recipe;
use super::source::{Fields, MOMENTS, Source, unwrapped};
use super::{ImportModel, some_of};
use crate::error::{Error, Result, failure};

/// Where Megatron, torchtitan and most scripts keep their own count.
const STEP_KEYS: [&str; 4] = ["iteration", "train_state.step", "step", "app.step"];

pub(super) struct Optimizer {
    pub step: u64,
    /// Of each parameter, for AdamW's bias correction.
    pub updates: BTreeMap<String, u64>,
    pub flags: BTreeMap<String, Vec<String>>,
}

struct Group {
    lr: Option<f64>,
    beta1: Option<f64>,
    beta2: Option<f64>,
    eps: Option<f64>,
    weight_decay: Option<f64>,
    /// The fused optimizers of Apex and Transformer Engine count here, and PyTorch's with each weight.
    step: Option<u64>,
}

#[derive(Default)]
struct Groups {
    all: Vec<Group>,
    index_of_weight: BTreeMap<String, usize>,
}

fn not_adamw(why: impl std::fmt::Display) -> Error {
    failure(format_args!(
        "the source's optimizer is not plain AdamW: {why}. Save the model without it to import the weights alone"
    ))
}

/// PyTorch keeps a count in a float.
fn count(value: &Value) -> Option<u64> {
    value.as_f64().filter(|count| (0.0..1e15).contains(count) && count.fract() == 0.0).map(|count| count as u64)
}

fn field(source: &Source<'_>, fields: &Fields<'_>, name: &str) -> Result<Value> {
    fields.get(name).map_or(Ok(Value::Null), |key| source.dcp.value(key))
}

/// Refuses the states of other optimizers, before their lack of moments is reported as a misfit.
pub(super) fn check_states(source: &Source<'_>) -> Result<()> {
    let fields = source.states.values().flat_map(|fields| fields.keys());
    let others: BTreeSet<_> = fields.filter(|name| *name != "step" && !MOMENTS.contains(&name.as_str())).collect();
    if others.is_empty() { Ok(()) } else { Err(not_adamw(format_args!("it keeps {}", some_of(others)))) }
}

impl Group {
    fn read(source: &Source<'_>, fields: &Fields<'_>) -> Result<Self> {
        let get = |name| field(source, fields, name);
        for (name, unusual) in [("amsgrad", true), ("maximize", true), ("bias_correction", false)] {
            if get(name)? == unusual {
                return Err(not_adamw(format_args!("its {name} is {unusual}")));
            }
        }
        let weight_decay = get("weight_decay")?.as_f64();
        let is_coupled = get("decoupled_weight_decay")? == false || source.args["decoupled_weight_decay"] == false;
        if is_coupled && weight_decay.is_some_and(|decay| decay != 0.0) {
            return Err(not_adamw("it adds its weight decay to the gradient, as Adam does"));
        }
        // `lr` itself is where the schedule stood.
        let rates = [get("max_lr")?, get("initial_lr")?, source.dcp.value("opt_param_scheduler.max_lr")?, get("lr")?];
        let betas = get("betas")?;
        Ok(Self {
            lr: rates.iter().find_map(Value::as_f64),
            beta1: betas[0].as_f64(),
            beta2: betas[1].as_f64(),
            eps: get("eps")?.as_f64(),
            weight_decay,
            step: count(&get("step")?),
        })
    }
}

impl Groups {
    fn read(source: &Source<'_>) -> Result<Self> {
        let name_of = |member: &Value| match member.as_u64() {
            Some(number) => source.numbered.get(&number).cloned(),
            None => member.as_str().map(unwrapped),
        };
        let mut groups = Self::default();
        for (owner, fields) in &source.groups {
            let members = match field(source, fields, "params")? {
                Value::Array(names) if names.is_empty() => continue,
                Value::Array(names) => names.iter().filter_map(name_of).collect(),
                _ => vec![owner.clone()],
            };
            for member in members {
                // Megatron's groups name `linear_fc1` whole, where its weights and moments are split.
                for name in [format!("{member}_w"), format!("{member}_v"), member] {
                    if let Some(weight) = source.weight_named(&name) {
                        groups.index_of_weight.insert(weight.to_owned(), groups.all.len());
                    }
                }
            }
            groups.all.push(Group::read(source, fields)?);
        }
        Ok(groups)
    }

    fn of(&self, weight: &str) -> Option<&Group> {
        self.index_of_weight.get(weight).map(|&index| &self.all[index])
    }

    fn largest(&self, setting: Setting) -> Option<f64> {
        self.all.iter().filter_map(setting).reduce(f64::max)
    }
}

type Setting = fn(&Group) -> Option<f64>;

const WEIGHT_DECAY: Setting = |group| group.weight_decay;
const SHARED_SETTINGS: [(&str, Setting); 4] = [
    ("--lr", |group| group.lr),
    ("--adam-beta1", |group| group.beta1),
    ("--adam-beta2", |group| group.beta2),
    ("--adam-eps", |group| group.eps),
];
/// Each flag, and its name in Megatron's arguments.
const DECOUPLED_RATES: [(&str, &str); 3] =
    [("--lr", "lr"), ("--decoupled-lr", "decoupled_lr"), ("--decoupled-min-lr", "decoupled_min_lr")];

impl Optimizer {
    pub fn read(source: &Source<'_>, model: &ImportModel, recipes: &[Recipe], notes: &mut Vec<String>) -> Result<Self> {
        let groups = Groups::read(source)?;
        let mut own_step = None;
        for key in STEP_KEYS {
            own_step = own_step.or(count(&source.dcp.value(key)?));
        }
        let updates = if source.has_optimizer() { updates(source, model, recipes, &groups)? } else { BTreeMap::new() };
        let step = updates.values().copied().max().or(own_step).unwrap_or(0);
        if let Some(own_step) = own_step.filter(|&own_step| own_step != step) {
            notes
                .push(format!("the source is at its step {own_step}, but its optimizer counts {step}, which is taken"));
        }

        let mut flags = flags(source, &groups, notes);
        if let Some(decay) = groups.largest(WEIGHT_DECAY) {
            flags.insert("--weight-decay".into(), vec![decay.to_string()]);
            note_other_decay(model, recipes, &groups, decay, notes);
        }
        Ok(Self { step, updates, flags })
    }
}

/// All but the weight decay, which groups are expected to differ in.
fn flags(source: &Source<'_>, groups: &Groups, notes: &mut Vec<String>) -> BTreeMap<String, Vec<String>> {
    let mut flags = BTreeMap::new();
    // The largest rate of a group may then be the embedding's, so the rates come from the arguments.
    let has_decoupled_lr = source.args["decoupled_lr"].is_number();
    if has_decoupled_lr {
        for (flag, name) in DECOUPLED_RATES {
            if let Some(rate) = source.args[name].as_f64() {
                flags.insert(flag.to_owned(), vec![rate.to_string()]);
            }
        }
    }
    for (flag, setting) in SHARED_SETTINGS {
        if flag == "--lr" && has_decoupled_lr {
            continue;
        }
        let Some(largest) = groups.largest(setting) else { continue };
        if groups.all.iter().filter_map(setting).any(|value| value != largest) {
            notes.push(format!("the source's groups differ in {flag}; all weights now get the largest, {largest}"));
        }
        flags.insert(flag.to_owned(), vec![largest.to_string()]);
    }
    if let Some(batch) = source.args["global_batch_size"].as_u64() {
        flags.insert("--global-batch-size".into(), vec![batch.to_string()]);
    }
    flags
}

fn updates(
    source: &Source<'_>,
    model: &ImportModel,
    recipes: &[Recipe],
    groups: &Groups,
) -> Result<BTreeMap<String, u64>> {
    let mut updates = BTreeMap::new();
    for ((name, _), recipe) in model.parameters.iter().zip(recipes) {
        // Experts that are stacked here share one count.
        let mut most = None;
        for input in &recipe.inputs {
            let own = source.states.get(&input.name).map(|fields| field(source, fields, "step")).transpose()?;
            most = most.max(own.as_ref().and_then(count).or_else(|| groups.of(&input.name)?.step));
        }
        let most = most.ok_or_else(|| not_adamw(format_args!("it has no count of steps for {name}")))?;
        updates.insert(name.clone(), most);
    }
    // A rank of Megatron-FSDP counts no update of a weight that it has no part of, and any rank's count may be saved.
    if source.is_of_megatron_fsdp() {
        let most = updates.values().copied().max().unwrap_or(0);
        for count in updates.values_mut() {
            *count = most;
        }
    }
    Ok(updates)
}

fn note_other_decay(model: &ImportModel, recipes: &[Recipe], groups: &Groups, decay: f64, notes: &mut Vec<String>) {
    let mut vectors = Vec::new();
    let mut matrices = Vec::new();
    for ((name, shape), recipe) in model.parameters.iter().zip(recipes) {
        let Some(own) = recipe.inputs.iter().find_map(|input| groups.of(&input.name)?.weight_decay) else { continue };
        if shape.len() < 2 && own != 0.0 {
            vectors.push(name);
        } else if shape.len() >= 2 && own != decay {
            matrices.push(name);
        }
    }
    if !vectors.is_empty() {
        notes.push(format!("the source decays norms or biases, and flatshard does not: {}", some_of(vectors)));
    }
    if !matrices.is_empty() {
        notes.push(format!(
            "flatshard decays all matrices by {decay}, and the source these less: {}",
            some_of(matrices)
        ));
    }
}
