//! PEFT's folders: `adapter_config.json`, and the adapters' weights.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use flatshard_base::ensure;
use serde_json::{Map, Value, json};

use super::lora::{self, Lora};
use super::names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, PEFT_PREFIX};
use super::weights::Weights;
use crate::error::{Error, IoContext, Result};
use crate::folder::is_run_folder;
use crate::json;
use crate::read::Checkpoint;

/// Settings that are read, or that change nothing in adapters which are there already.
const KNOWN: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "loftq_config",
    "lora_alpha",
    "lora_dropout",
    "megatron_config",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "r",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_rslora",
];

/// What `adapter_config.json` says.
#[derive(Clone, Debug, PartialEq)]
pub struct AdapterConfig {
    /// The adapters.
    pub lora: Lora,
    /// The model that they belong on: a name on the hub, or a path.
    pub base_model: Option<String>,
    /// Of one on the hub.
    pub revision: Option<String>,
    /// On the adapters' inputs, in training.
    pub dropout: f64,
}

impl AdapterConfig {
    /// Of adapters that name no model.
    pub fn new(lora: Lora) -> Self {
        Self { lora, base_model: None, revision: None, dropout: 0.0 }
    }

    /// Refuses by name each setting that would change the math.
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let config: Map<String, Value> = serde_json::from_str(&json::text(bytes)).map_err(Error::invalid)?;
        let refused = config.iter().filter(|(key, value)| !is_plain_lora(key, value));
        let refused = Vec::from_iter(refused.map(|(key, value)| format!("{key} is {value}")));
        ensure!(
            refused.is_empty(),
            "{}, and flatshard has only LoRA and rsLoRA on linear layers; merge this adapter into its model with PEFT",
            refused.join(", ")
        );
        let get = |key: &str| config.get(key).filter(|value| !value.is_null());
        // The defaults are PEFT's.
        let number = |key: &str, default: f64| {
            let wrong = || Error::invalid(format_args!("{key} is no number; correct it"));
            get(key).map_or(Ok(default), |value| value.as_f64().filter(|number| *number >= 0.0).ok_or_else(wrong))
        };
        let text = |key: &str| get(key).and_then(Value::as_str).filter(|text| !text.is_empty()).map(str::to_owned);
        let names = |key: &str| {
            Vec::from_iter(get(key).and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str))
        };
        let lora = Lora::new(number("r", 8.0)? as usize)
            .alpha(number("lora_alpha", 8.0)?)
            .use_rslora(get("use_rslora").is_some_and(is_set))
            .targets(names("target_modules"))
            .modules_to_save(names("modules_to_save"));
        lora::check(&lora)?;
        Ok(Self {
            lora,
            base_model: text("base_model_name_or_path"),
            revision: text("revision"),
            dropout: number("lora_dropout", 0.0)?,
        })
    }

    /// Refuses to export into the base model's folder, since the adapters would be of no use without that.
    pub fn check_keeps_base(&self, out: &Path) -> Result<()> {
        let base = self.base_model.as_ref().and_then(|base| fs::canonicalize(base).ok());
        ensure!(
            base.is_none() || base != fs::canonicalize(out).ok(),
            "{} is the base model, which the adapters' checkpoints need as it is; export to another folder",
            out.display()
        );
        Ok(())
    }

    /// The file's text, but for what only an export knows.
    pub fn to_json(&self) -> Value {
        let Lora { rank, alpha, use_rslora, targets, modules_to_save } = &self.lora;
        json!({
            "peft_type": "LORA",
            "base_model_name_or_path": self.base_model,
            "revision": self.revision,
            "r": rank,
            "lora_alpha": if alpha.fract() == 0.0 && *alpha < 1e15 { json!(*alpha as u64) } else { json!(alpha) },
            "lora_dropout": self.dropout,
            "use_rslora": use_rslora,
            "target_modules": if targets.is_empty() { json!("all-linear") } else { json!(targets) },
            "modules_to_save": (!modules_to_save.is_empty()).then_some(modules_to_save),
            "bias": "none",
            "inference_mode": true,
        })
    }
}

fn is_plain_lora(key: &str, value: &Value) -> bool {
    match key {
        "peft_type" => value == "LORA",
        "bias" => value == "none",
        // The other ways also change the model's own weights.
        "init_lora_weights" => value.is_boolean() || ["gaussian", "eva", "orthogonal"].iter().any(|way| value == way),
        _ => KNOWN.contains(&key) || !is_set(value),
    }
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(is_on) => *is_on,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        Value::Number(_) | Value::String(_) => true,
    }
}

/// A PEFT folder of LoRA adapters. Opening it reads only the config and the tensors' names.
#[derive(Debug)]
pub struct Adapter {
    folder: PathBuf,
    config: AdapterConfig,
    weights: Weights,
}

impl Adapter {
    /// Refuses by name each of PEFT's settings that would change the math, such as `use_dora`.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let path = folder.join(ADAPTER_CONFIG);
        fs::read_dir(folder).to("open", folder)?;
        ensure!(
            folder.join(ADAPTER_WEIGHTS).is_file() || !is_run_folder(folder),
            "{} belongs to a run; give it to --load, or make a PEFT folder of it with `flatshard checkpoint export`",
            folder.display()
        );
        ensure!(path.is_file(), "{} has no {ADAPTER_CONFIG}; name the folder that PEFT saved", folder.display());
        let mut config =
            AdapterConfig::parse(&fs::read(&path).to("read", &path)?).map_err(|error| error.context(path.display()))?;
        ensure!(
            folder.join(ADAPTER_WEIGHTS).is_file(),
            "{} has no {ADAPTER_WEIGHTS}; load it in PEFT, and call save_pretrained",
            folder.display()
        );
        let weights = Weights::of_file(folder, ADAPTER_WEIGHTS)?;

        // The tensors say which modules have an adapter, whatever patterns and layers the config chose them by.
        let modules = BTreeSet::from_iter(
            weights.tensors().iter().filter_map(|tensor| lora::module_of(tensor.name.strip_prefix(PEFT_PREFIX)?)),
        );
        ensure!(!modules.is_empty(), "{} holds no adapter of a linear layer", folder.display());
        config.lora = config.lora.targets(modules);
        // PEFT lists the heads that any model might have.
        let is_there = |module: &String| weights.tensors().iter().any(|tensor| lora::is_part_of(&tensor.name, module));
        config.lora.modules_to_save.retain(is_there);
        Ok(Self { folder: folder.to_owned(), config, weights })
    }

    /// The settings with which to declare a model for it.
    pub fn lora(&self) -> &Lora {
        &self.config.lora
    }

    /// The name or the path of the model that it says it belongs on.
    pub fn base_model(&self) -> Option<&str> {
        self.config.base_model.as_deref()
    }

    /// Its `lora_dropout`, which only training would apply, and flatshard does not.
    pub fn dropout(&self) -> f64 {
        self.config.dropout
    }

    /// The names that its tensors have in a model.
    pub fn params(&self) -> impl Iterator<Item = &str> {
        let names = self.weights.tensors().iter().map(|tensor| tensor.name.as_str());
        names.filter(|name| !self.is_spare_copy(name)).map(|name| name.strip_prefix(PEFT_PREFIX).unwrap_or(name))
    }

    /// Once the vocabulary has grown, PEFT saves a trained embedding a second time, and also its untrained original.
    fn is_spare_copy(&self, name: &str) -> bool {
        let is_copy = |infix: &&str| name.contains(infix) && self.weights.tensor(&name.replace(infix, ".")).is_some();
        [".modules_to_save.", ".original_module."].iter().any(is_copy)
    }

    /// All values of one of those, which must have this shape.
    pub fn read(&self, param: &str, shape: &[usize]) -> Result<Vec<f32>> {
        let folder = self.folder.display();
        let name = format!("{PEFT_PREFIX}{param}");
        let remedy = "give it the model that it was trained on";
        let tensor = self
            .weights
            .tensor(&name)
            .ok_or_else(|| Error::invalid(format_args!("{folder} has no {param}; {remedy}")))?;
        let has_new_tokens = lora::module_of(param).is_none() && tensor.shape[..] > *shape;
        let remedy = match has_new_tokens {
            true => {
                "give the model the tokenizer that it was trained with, or if it has more rows than that, merge it with PEFT"
            }
            false => remedy,
        };
        ensure!(
            tensor.shape == shape,
            "{param} is {:?} in {folder}, and {shape:?} in the model; {remedy}",
            tensor.shape
        );
        let mut values = vec![0.0; tensor.elements()];
        self.weights.read_f32(&name, 0, &mut values)?;
        ensure!(values.iter().all(|value| value.is_finite()), "{param} in {folder} is not finite; export it again");
        Ok(values)
    }
}

impl Checkpoint {
    /// The settings of its adapters, if they are attached.
    pub fn adapter_config(&self) -> Result<Option<AdapterConfig>> {
        let parsed = self.file(ADAPTER_CONFIG)?.map(|bytes| AdapterConfig::parse(&bytes)).transpose();
        parsed.map_err(|error| error.context(self.path().join(ADAPTER_CONFIG).display()))
    }
}
