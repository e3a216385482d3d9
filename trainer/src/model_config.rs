//! A model's files, read as the stock models understand them.

use std::collections::BTreeSet;

use flatshard_base::{Error, Result};
use flatshard_data::DataOptions;
use flatshard_data::model::{CONFIG, ModelFiles};
use flatshard_models::Config;
use serde_json::{Map, Value};

use crate::settings::Settings;
use crate::signals;

/// The config among `files`.
pub(crate) fn read(files: &ModelFiles) -> Result<Config> {
    let text = files.text(CONFIG).ok_or_else(|| Error::invalid(format_args!("{} has no {CONFIG}", files.origin)))?;
    Config::from_json(text).map_err(|error| error.context(files.place(CONFIG)))
}

/// The same with any balance loss on, since random routers soon leave most experts unused without it.
pub(crate) fn read_for_new_weights(files: &ModelFiles) -> Result<Config> {
    let config = read(files)?;
    if config.experts().is_none() {
        return Ok(config);
    }
    let mut files = files.clone();
    files.edit(CONFIG, |config| drop(config.insert("output_router_logits".into(), true.into())))?;
    read(&files)
}

/// What decides the samples of a run with these settings and this model.
pub fn data_options<'a>(settings: &'a Settings, model: &'a ModelFiles) -> Result<DataOptions<'a>> {
    let config = read(model)?;
    Ok(DataOptions {
        settings: &settings.data,
        kind: settings.objective.objective.records(),
        model,
        vocab_size: config.vocab_size(),
        max_positions: config.max_positions(),
        seed: settings.run.seed,
        planned_samples: settings.planned_samples(),
        check: signals::check,
    })
}

/// `None` if a run of `model` can have saved the config of `saved`, and else the keys that make it another model.
pub(crate) fn conflicting_keys(
    model: &ModelFiles,
    saved: &ModelFiles,
    has_other_tokenizer: bool,
) -> Result<Option<Vec<String>>> {
    let mut model = model.clone();
    model.grow_vocabulary()?;
    let vocab_size = read(&model)?.vocab_size().max(read(saved)?.vocab_size());
    // Training may raise the vocabulary and the context, and another tokenizer brings its own padding token.
    let comparable = |files: &ModelFiles, may_grow: bool| {
        let mut files = files.clone();
        files.pin_rope_scaling()?;
        files.edit(CONFIG, |config| {
            config.shift_remove("max_position_embeddings");
            if may_grow {
                config.insert("vocab_size".into(), vocab_size.into());
            }
            if has_other_tokenizer {
                config.shift_remove("pad_token_id");
            }
        })?;
        Result::Ok(files)
    };
    let saved = comparable(saved, model.grown_from.is_some())?;
    let model = comparable(&model, has_other_tokenizer)?;
    let saved_config = read(&saved)?;
    if read(&model)? == saved_config {
        return Ok(None);
    }

    let now = model.json(CONFIG)?;
    let was = saved.json(CONFIG)?;
    let matters = |key: &&String| {
        let mut changed = was.as_object().cloned().unwrap_or_default();
        match now.get(*key) {
            Some(value) => changed.insert((*key).clone(), value.clone()),
            None => changed.shift_remove(*key),
        };
        !Config::from_json(&Value::Object(changed).to_string()).is_ok_and(|config| config == saved_config)
    };
    Ok(Some(differing_keys(&now, &was).filter(matters).cloned().collect()))
}

fn differing_keys<'a>(a: &'a Value, b: &'a Value) -> impl Iterator<Item = &'a String> {
    let keys: BTreeSet<&String> = [a, b].into_iter().filter_map(Value::as_object).flat_map(Map::keys).collect();
    keys.into_iter().filter(|key| a[*key] != b[*key])
}

/// Of a model that flags describe, whose config the user has never seen.
pub(crate) fn describe_differences(model: &ModelFiles, saved: &ModelFiles) -> Result<String> {
    let now = model.json(CONFIG)?;
    let was = saved.json(CONFIG)?;
    let describe = |key: &String| {
        let remedy =
            if key == "vocab_size" { format!(" (--padded-vocab-size {} keeps it)", was[key]) } else { String::new() };
        format!("its {key} is {}, and the flags give {}{remedy}", was[key], now[key])
    };
    Ok(Vec::from_iter(differing_keys(&now, &was).map(describe)).join("; "))
}
