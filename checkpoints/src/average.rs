//! New checkpoints that hold only weights: the mean of several checkpoints', or those of one.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde_json::{Value, json};

use crate::commit::Saved;
use crate::diff::model_config;
use crate::dtype::DType;
use crate::error::{Error, Result, failure};
use crate::hf::{ADAPTER_CONFIG, FILES};
use crate::read::{Checkpoint, Tensor};
use crate::shard::StreamedTensor;
use crate::{BASE_FILE, STATE_FILE, WEIGHTS, json, new_run};

/// Writes the run's folder `out` with the mean of the sources' weights in fp32, a few megabytes at a time.
///
/// Its step and its model's files are those of the source with the highest step. It has no optimizer state, so no run
/// resumes from it. Adapters must have the same base model and settings, and each of their factors is averaged.
pub fn average(out: &Path, sources: &[impl AsRef<Path>]) -> Result<Saved> {
    new_run::check_unused(out)?;
    let sources = sources.iter().map(|source| open(source.as_ref())).collect::<Result<Vec<_>>>()?;
    let newest = sources.iter().max_by_key(|source| source.step());
    let newest = newest.ok_or_else(|| Error::invalid("name at least one checkpoint to average"))?;
    for source in &sources {
        check_same_weights(newest, source)?;
        check_same_model(newest, source)?;
        check_same_adapters(newest, source)?;
    }
    let mut tensors = Vec::new();
    for Tensor { name, shape, .. } in weights(newest) {
        let sources = &sources;
        let fill = move |start, bytes: &mut [u8]| read_mean(sources, name, start, bytemuck::cast_slice_mut(bytes));
        tensors.push(StreamedTensor {
            name: name.into(),
            dtype: DType::F32,
            shape: shape.into(),
            fill: Box::new(fill),
        });
    }
    let state = json!({"average_of": Vec::from_iter(sources.iter().map(origin))});
    new_run::write(out, newest.step(), &tensors, &model_files(newest, &state)?)
}

/// Writes the run's folder `out` with the source's weights, bit for bit, and its model's files. No run resumes from it.
pub fn weights_only(source: &Path, out: &Path) -> Result<Saved> {
    new_run::check_unused(out)?;
    let source = &open(source)?;
    let mut tensors = Vec::new();
    for Tensor { name, dtype, shape } in weights(source) {
        let fill = move |start, bytes: &mut [u8]| source.read(name, start, bytes);
        tensors.push(StreamedTensor { name: name.into(), dtype, shape: shape.into(), fill: Box::new(fill) });
    }
    let state = json!({"weights_of": origin(source)});
    new_run::write(out, source.step(), &tensors, &model_files(source, &state)?)
}

fn open(path: &Path) -> Result<Checkpoint> {
    let checkpoint = Checkpoint::open(path)?;
    if weights(&checkpoint).next().is_none() {
        return Err(failure(format_args!("{} holds no weights", checkpoint.path().display())));
    }
    checkpoint.check_sizes()?;
    Ok(checkpoint)
}

fn weights(checkpoint: &Checkpoint) -> impl Iterator<Item = Tensor<'_>> {
    checkpoint.tensors().filter(|tensor| tensor.name.starts_with(WEIGHTS))
}

fn origin(source: &Checkpoint) -> Value {
    json!({"run": source.run(), "step": source.step()})
}

/// The files that describe the model, and a state that is no run's record.
fn model_files(source: &Checkpoint, state: &Value) -> Result<BTreeMap<String, Vec<u8>>> {
    let mut files = BTreeMap::from([(STATE_FILE.to_owned(), state.to_string().into_bytes())]);
    for &name in FILES.iter().chain(&[BASE_FILE, ADAPTER_CONFIG]) {
        files.extend(source.file(name)?.map(|bytes| (name.to_owned(), bytes)));
    }
    Ok(files)
}

fn read_mean(sources: &[Checkpoint], name: &str, start: u64, out: &mut [f32]) -> Result<()> {
    let mut sums = vec![0.0; out.len()];
    for source in sources {
        source.read_f32(name, start, out)?;
        for (sum, &value) in sums.iter_mut().zip(&*out) {
            *sum += f64::from(value);
        }
    }
    for (mean, sum) in out.iter_mut().zip(sums) {
        *mean = (sum / sources.len() as f64) as f32;
    }
    Ok(())
}

fn mismatch(a: &Checkpoint, b: &Checkpoint, why: impl std::fmt::Display) -> Error {
    let a = a.path().display();
    let b = b.path().display();
    failure(format_args!("{a} and {b} cannot be averaged: {why}. `flatshard checkpoint diff` lists what differs"))
}

fn check_same_weights(a: &Checkpoint, b: &Checkpoint) -> Result<()> {
    let names: BTreeSet<&str> = weights(a).chain(weights(b)).map(|tensor| tensor.name).collect();
    for name in names {
        match [a, b].map(|side| side.tensor(name).map(|tensor| tensor.shape)) {
            [Some(first), Some(second)] if first == second => {}
            [Some(first), Some(second)] => {
                return Err(mismatch(a, b, format_args!("{name} is {first:?} and {second:?}")));
            }
            _ => return Err(mismatch(a, b, format_args!("only one has {name}"))),
        }
    }
    Ok(())
}

/// Of the settings that give equal shapes another meaning.
fn check_same_model(a: &Checkpoint, b: &Checkpoint) -> Result<()> {
    let configs = [model_config(a)?, model_config(b)?];
    let decides = |key: &&String| {
        ["model_type", "rope", "head", "window", "layer_types", "act", "eps", "per_tok", "topk"]
            .iter()
            .any(|part| key.contains(part))
    };
    // Another version of Transformers may have spelt a setting in another place.
    for key in configs[0].keys().filter(decides).filter(|key| configs[1].contains_key(*key)) {
        let [first, second] = configs.each_ref().map(|config| &config[key]);
        if first != second && first.as_f64().is_none_or(|number| Some(number) != second.as_f64()) {
            return Err(mismatch(a, b, format_args!("their {key} is {first} and {second}")));
        }
    }
    Ok(())
}

fn check_same_adapters(a: &Checkpoint, b: &Checkpoint) -> Result<()> {
    if a.base_weights()? != b.base_weights()? {
        return Err(mismatch(a, b, "they were trained on top of different base models"));
    }
    if adapter_scale(a)? != adapter_scale(b)? {
        return Err(mismatch(a, b, "their adapters are scaled differently"));
    }
    Ok(())
}

/// The settings that decide an adapter's scale, besides its shape.
fn adapter_scale(checkpoint: &Checkpoint) -> Result<(Option<f64>, bool, Value)> {
    let text = checkpoint.file(ADAPTER_CONFIG)?.unwrap_or_default();
    let config: Value = serde_json::from_str(&json::text(&text)).unwrap_or_default();
    Ok((config["lora_alpha"].as_f64(), config["use_rslora"] == true, config["alpha_pattern"].clone()))
}
