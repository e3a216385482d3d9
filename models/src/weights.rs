//! Loading a Hugging Face folder into the engine.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use flatshard_checkpoints::GrownMatrix;
use flatshard_checkpoints::hf::{StoredPart, Weights, lora};
use flatshard_collectives::internal::WorldAgreement;
use flatshard_fsdp::{Fsdp, ParamSpec};
use flatshard_kernels::{Error, Result, ensure};

use crate::backbone::Backbone;
use crate::families::expert_names_of;
use crate::model::hash_of;

/// Tensors that old files hold and that are no parameters.
const BUFFERS: [&str; 3] = [".attn.bias", ".attn.masked_bias", ".rotary_emb.inv_freq"];

const HEAD: &str = "lm_head.weight";

pub(crate) fn load(backbone: &Backbone, fsdp: &mut Fsdp, folder: &Path, skipped_heads: &[&str]) -> Result<()> {
    let weights = Weights::open(folder).map_err(Error::invalid)?;
    let hidden_size = backbone.config.hidden_size();
    let embedding = format!("{}.weight", backbone.config.decoder().embedding.name);
    let may_grow = |name: &str| backbone.allows_new_tokens && (name == embedding || name == HEAD);

    let is_skipped =
        |name: &str| skipped_heads.iter().any(|head| name.strip_prefix(head).is_some_and(|rest| rest.starts_with('.')));
    let stored: BTreeSet<&str> =
        weights.tensors().iter().map(|tensor| tensor.name.as_str()).filter(|name| !is_skipped(name)).collect();
    let mut parameters: BTreeMap<&str, &ParamSpec> = backbone.parameters.iter().map(|own| (own.name(), own)).collect();
    parameters.retain(|name, _| lora::module_of(name).is_none());
    for other in fsdp.spec().params().filter(|other| stored.contains(other.name())) {
        parameters.entry(other.name()).or_insert(other);
    }
    check_has_base_weights(fsdp, &weights, &parameters, may_grow).map_err(|error| error.context(folder.display()))?;
    let expert_names = expert_names_of(backbone.config.model_type());
    let parts_of = |(name, parameter): (&str, &ParamSpec)| {
        (name.to_owned(), weights.parts_of(expert_names, name, parameter.shape()))
    };
    let parts: BTreeMap<_, _> = parameters.into_iter().map(parts_of).collect();
    let is_tied = backbone.lm_head.is_some() && backbone.config.decoder().head.tied_to.is_some();
    check(&weights, stored, parts.values().flatten(), is_tied.then_some(&embedding), may_grow)
        .map_err(|error| error.context(folder.display()))?;
    fsdp.world().agree("the weights that they load", &first_values(&weights)?)?;

    let mut grown = BTreeMap::new();
    let mut read_part = |name: &str, start: usize, out: &mut [f32]| {
        let stored = weights.stored_name(name);
        let read = |start, out: &mut [f32]| weights.read_f32(stored, start, out).map_err(Error::invalid);
        match weights.tensor(stored).filter(|_| may_grow(name)) {
            Some(found) => {
                let matrix =
                    grown.entry(name.to_owned()).or_insert_with(|| GrownMatrix::new(found.shape[0], hidden_size));
                matrix.read(start, out, read)?;
            }
            None => read(start, out)?,
        }
        let Some(at) = out.iter().position(|value| !value.is_finite()) else { return Ok(()) };
        Err(Error::invalid(format_args!(
            "{}: {stored} is {} at element {}, and weights must be finite; download or export the model again",
            folder.display(),
            out[at],
            start + at
        )))
    };
    fsdp.load_weights(|name, range, out| {
        StoredPart::read(parts.get(name).map_or(&[], Vec::as_slice), range.start, out, &mut read_part)
    })?;
    fsdp.set_base_model(folder);
    Ok(())
}

/// Checkpoints and exports of adapters leave base weights out, so all of those must be in the folder.
fn check_has_base_weights(
    fsdp: &Fsdp,
    weights: &Weights,
    loaded: &BTreeMap<&str, &ParamSpec>,
    may_grow: impl Fn(&str) -> bool,
) -> Result<()> {
    let remedy = "name its module in `Lora::modules_to_save`";
    for param in fsdp.spec().params().filter(|param| param.is_base()) {
        let name = param.name();
        ensure!(loaded.contains_key(name), "it has no {name}, which LoRA would leave random and not save; {remedy}");
        let stored = weights.tensor(weights.stored_name(name));
        let has_grown = may_grow(name) && stored.is_some_and(|stored| stored.shape[..] < *param.shape());
        ensure!(!has_grown, "its {name} lacks the new tokens, which adapters cannot learn; {remedy}");
    }
    Ok(())
}

/// Each rank reads other elements, so folders that differ would be mixed. Training moves nearly all weights, and a few
/// of each tensor show that without reading the files twice.
fn first_values(weights: &Weights) -> Result<Vec<(String, String)>> {
    let read = |name: &str, elements: usize| {
        let mut values = vec![0.0; elements.min(16)];
        weights.read_f32(name, 0, &mut values).map_err(Error::invalid)?;
        let bits: Vec<u32> = values.into_iter().map(f32::to_bits).collect();
        Ok((format!("the hash of {name}"), format!("{:x}", hash_of(&bits))))
    };
    let parameters = weights.tensors().iter().filter(|tensor| !is_buffer(&tensor.name));
    let hashes: BTreeSet<_> = parameters.map(|tensor| read(&tensor.name, tensor.elements())).collect::<Result<_>>()?;
    Ok(hashes.into_iter().collect())
}

fn is_buffer(name: &str) -> bool {
    BUFFERS.iter().any(|ending| name.ends_with(ending))
}

/// `left` are the tensors that must find a place. `tied_to` is the embedding's name, if the model has a head that uses it.
fn check<'p>(
    weights: &Weights,
    mut left: BTreeSet<&str>,
    parts: impl Iterator<Item = &'p StoredPart>,
    tied_to: Option<&String>,
    may_grow: impl Fn(&str) -> bool,
) -> Result<()> {
    let mut differences = Vec::new();
    for StoredPart { name, shape, .. } in parts {
        let has_grown =
            |found: &[usize]| may_grow(name) && found.len() == 2 && found[0] < shape[0] && found[1] == shape[1];
        let name = weights.stored_name(name);
        left.remove(name);
        match weights.tensor(name) {
            None => differences.push(format!("{name} is missing")),
            Some(found) if found.shape != *shape && !has_grown(&found.shape) => {
                differences.push(format!("{name} is {:?}, not {shape:?}", found.shape))
            }
            Some(_) => {}
        }
    }
    // A tied model's file may repeat the embedding as its head.
    if left.remove(HEAD) && tied_to.is_some_and(|name| !are_equal(weights, HEAD, weights.stored_name(name))) {
        differences
            .push(format!("{HEAD} differs from the embedding, but tie_word_embeddings is true (set it to false)"));
    }
    left.retain(|name| !is_buffer(name));
    differences.extend(left.iter().map(|name| format!("{name} has no place in the model")));
    let count = differences.len();
    let shown = count.min(4);
    if count == 0 {
        return Ok(());
    }
    let more = if count > shown { format!("; and {} more", count - shown) } else { String::new() };
    let differences = differences[..shown].join("; ");
    let has_classifier = weights.tensor("score.weight").is_some();
    let remedy =
        if has_classifier { "; `Backbone::load_weights_except` leaves a head such as `score` out" } else { "" };
    Err(Error::invalid(format_args!("the weights do not fit config.json: {differences}{more}{remedy}")))
}

fn are_equal(weights: &Weights, a: &str, b: &str) -> bool {
    const CHUNK: usize = 1 << 20;
    let Some((first, second)) = weights.tensor(a).zip(weights.tensor(b)) else { return false };
    let chunk = |name, start: usize| {
        let mut values = vec![0.0; CHUNK.min(first.elements() - start)];
        weights.read_f32(name, start, &mut values).ok().map(|()| values)
    };
    first.shape == second.shape && (0..first.elements()).step_by(CHUNK).all(|start| chunk(a, start) == chunk(b, start))
}
