//! Finds a recipe for each parameter, and checks that together they use all of the source and lack nothing.

use std::collections::BTreeSet;

use serde_json::Value;

use super::recipe::{Input, Recipe};
use super::source::{HEADS, Kind, Layout, MOMENTS, Source, is_buffer};
use super::{ImportModel, megatron, megatron_args, some_of, torchtitan, transformers};
use crate::error::{Result, failure};

const COMPARED_ELEMENTS: u64 = 1 << 20;

/// What the layouts need of the model's config.
pub(super) struct Architecture {
    pub model_type: String,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub config: Value,
}

impl Architecture {
    fn of(model: &ImportModel) -> Result<Self> {
        let wrong = |why: String| failure(format_args!("the config of {} {why}", model.name));
        let config: Value = serde_json::from_str(model.config.trim_start_matches('\u{feff}'))
            .map_err(|cause| wrong(format!("is no JSON: {cause}")))?;
        let size = |keys: &[&str]| {
            let size = keys.iter().find_map(|key| u32::try_from(config[key].as_u64()?).ok());
            size.filter(|&size| size > 0).map(|size| size as usize)
        };
        let needed = |keys: &[&str]| size(keys).ok_or_else(|| wrong(format!("needs {}", keys[0])));
        let heads = needed(&["num_attention_heads", "n_head"])?;
        // A family may have a default that its config leaves out, so the shapes come first.
        let rows = |end: &str| model.parameters.iter().find(|(name, _)| name.ends_with(end))?.1.first().copied();
        let head_dim = match rows("q_proj.weight").map(|rows| rows / heads).or(size(&["head_dim"])) {
            Some(head_dim) => head_dim,
            None => needed(&["hidden_size", "n_embd"])? / heads,
        };
        let kv_heads = rows("k_proj.weight").and_then(|rows| rows.checked_div(head_dim));
        let kv_heads = kv_heads.or(size(&["num_key_value_heads"])).unwrap_or(heads);
        if head_dim == 0 || !heads.is_multiple_of(kv_heads) {
            return Err(wrong("has heads that do not fit its shapes".into()));
        }
        let model_type = config["model_type"].as_str().unwrap_or_default().into();
        Ok(Self { model_type, heads, kv_heads, head_dim, config })
    }
}

/// In the order of the model's parameters.
pub(super) fn recipes(source: &Source<'_>, model: &ImportModel, notes: &mut Vec<String>) -> Result<Vec<Recipe>> {
    let architecture = Architecture::of(model)?;
    if source.layout == Layout::Megatron {
        megatron_args::check(&source.args, &architecture)?;
    }
    let mut problems = Problems::default();
    let mut recipes = Vec::new();
    for (name, shape) in &model.parameters {
        let recipe = match source.layout {
            Layout::Transformers => Some(transformers::recipe(source, name, shape)),
            Layout::Torchtitan => torchtitan::recipe(source, &architecture, name, shape),
            Layout::Megatron => megatron::recipe(source, &architecture, name, shape),
        };
        match recipe.filter(|recipe| recipe.elements() == shape.iter().product::<usize>()) {
            Some(recipe) => recipes.push(recipe),
            None => problems.missing.push(name.clone()),
        }
    }
    let tied_head = tied_head(source, &mut recipes)?;

    let mut used = BTreeSet::from_iter(tied_head.into_iter().flatten());
    for recipe in &recipes {
        for input in &recipe.inputs {
            if used.insert(&input.name) || tied_head.is_some_and(|names| names.contains(&&*input.name)) {
                problems.check_input(source, input, recipe.may_be_padded, notes);
            }
        }
    }
    problems.left_over = left_over(source, &used);
    problems.into_result(source, model)?;
    Ok(recipes)
}

/// The names of the embedding and of the source's head, if the model has no head and the source's is the same tensor.
fn tied_head(source: &Source<'_>, recipes: &mut [Recipe]) -> Result<Option<[&'static str; 2]>> {
    let Some(head) = HEADS.into_iter().find(|head| source.has(head)) else { return Ok(None) };
    let mut inputs = Vec::from_iter(recipes.iter_mut().flat_map(|recipe| &mut recipe.inputs));
    if inputs.iter().any(|input| input.name == head) {
        return Ok(None);
    }
    let Some(embedding) = inputs.iter_mut().find(|input| input.name == source.embedding) else { return Ok(None) };
    if !are_equal(source, embedding, head)? {
        return Err(failure(format_args!(
            "the model ties its head to its embedding, and the source's {head} differs from its {}; set \
             tie_word_embeddings to false in the model's config",
            source.embedding
        )));
    }
    // The optimizer may know the shared weight by either name.
    if source.states.contains_key(head) && !source.states.contains_key(source.embedding) {
        embedding.name = head.to_owned();
    }
    Ok(Some([source.embedding, head]))
}

/// Compares what the model takes of the two. A shape that does not fit the model is reported later.
fn are_equal(source: &Source<'_>, embedding: &Input, head: &str) -> Result<bool> {
    let keys = [&*embedding.name, head].map(|name| source.key(name, Kind::Weight).unwrap_or_default());
    let shapes = keys.map(|key| source.dcp.shape(key).unwrap_or(&[0]));
    if shapes[0] != shapes[1] {
        return Ok(false);
    }
    let elements = shapes[0].iter().product::<u64>().min(embedding.shape.iter().product::<usize>() as u64);
    for start in (0..elements).step_by(COMPARED_ELEMENTS as usize) {
        let mut blocks = keys.map(|_| vec![0.0f32; (elements - start).min(COMPARED_ELEMENTS) as usize]);
        for (key, block) in keys.iter().zip(&mut blocks) {
            source.dcp.read_f32(key, start, block)?;
        }
        if blocks[0].iter().zip(&blocks[1]).any(|(a, b)| a.to_bits() != b.to_bits()) {
            return Ok(false);
        }
    }
    Ok(true)
}

/// The weights that no recipe takes. Other tensors, such as a random generator's state, may lie beside the model's.
fn left_over(source: &Source<'_>, used: &BTreeSet<&str>) -> Vec<String> {
    fn first_part(name: &str) -> &str {
        name.split_once('.').map_or(name, |(first, _)| first)
    }
    let modules: BTreeSet<&str> = used.iter().map(|name| first_part(name)).collect();
    let is_weight = |name: &str| {
        let is_in_model = modules.contains(first_part(name)) && !is_buffer(name);
        let is_own_head = name.matches('.').count() == 1 && (name.ends_with(".weight") || name.ends_with(".bias"));
        is_in_model || is_own_head || source.states.contains_key(name)
    };
    source.weights.keys().filter(|name| !used.contains(name.as_str()) && is_weight(name)).cloned().collect()
}

#[derive(Default)]
struct Problems {
    missing: Vec<String>,
    missing_moments: Vec<String>,
    misshapen: Vec<String>,
    left_over: Vec<String>,
}

impl Problems {
    fn check_input(&mut self, source: &Source<'_>, input: &Input, may_be_padded: bool, notes: &mut Vec<String>) {
        let name = &input.name;
        let wanted: Vec<u64> = input.shape.iter().map(|&side| side as u64).collect();
        let shape_of = |kind| source.dcp.shape(source.key(name, kind)?);
        let Some(shape) = shape_of(Kind::Weight) else { return self.missing.push(name.clone()) };
        match (shape, &wanted[..]) {
            _ if shape == wanted => {}
            ([rows, width], [kept, wanted_width]) if may_be_padded && rows > kept && width == wanted_width => {
                notes.push(format!("{name} was cut from {rows} rows to the model's vocabulary of {kept}"));
            }
            _ => self.misshapen.push(format!("{name} is {shape:?} and should be {wanted:?}")),
        }
        for moment in MOMENTS.into_iter().filter(|_| source.has_optimizer()) {
            match shape_of(Kind::Moment(moment)) {
                None => self.missing_moments.push(format!("{moment} of {name}")),
                Some(own) if own != shape => self.misshapen.push(format!("{moment} of {name} is {own:?}")),
                Some(_) => {}
            }
        }
    }

    fn into_result(self, source: &Source<'_>, model: &ImportModel) -> Result<()> {
        let lists = [
            ("not in the source", self.missing),
            ("not in the model", self.left_over),
            ("of another shape", self.misshapen),
            ("not in the optimizer's state", self.missing_moments),
        ];
        let lines = lists.iter().filter(|(_, names)| !names.is_empty());
        let lines: String = lines.map(|(what, names)| format!("\n  {what}: {}", some_of(names))).collect();
        if lines.is_empty() {
            return Ok(());
        }
        Err(failure(format_args!(
            "{}, which has the names of {}, does not fit {}:{lines}\nGive --model the model that it was trained as. A \
             source with frozen weights can be imported if it is saved without its optimizer",
            source.dcp.folder().display(),
            source.layout.name(),
            model.name
        )))
    }
}
