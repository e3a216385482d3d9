//! Writes a model as a Hugging Face folder.

use std::collections::BTreeMap;
use std::path::Path;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde_json::{Value, json};

use super::config;
use super::destination::Destination;
use super::experts::{ExpertNames, StoredPart};
use super::model::Model;
use super::names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, GENERATION_CONFIG, INDEX, SINGLE};
use crate::disk::Disk;
use crate::dtype::DType;
use crate::error::{Error, Result, failure};
use crate::folder::has_shards;
use crate::header::Header;
use crate::json;
use crate::manifest::check_file_name;
use crate::read::Checkpoint;

const BLOCK_ELEMENTS: usize = 4 << 20;

/// Fills the slice with the elements of a [source](super::ModelTensor::source) from the given one on. Tensors are asked for
/// one after the other, each from its start to its end.
pub type ReadTensor<'a> = &'a mut dyn FnMut(&str, u64, &mut [f32]) -> Result<()>;

/// How to export.
#[derive(Clone, Debug)]
pub struct Export {
    /// F32, BF16 or F16.
    pub dtype: DType,
    /// The weights are split into files of at most this size; a larger tensor gets a file of its own.
    pub max_file_bytes: u64,
    /// Whether a model that is in the folder already may be replaced.
    pub overwrite: bool,
    /// What the user knows that option as.
    pub overwrite_option: &'static str,
    /// Transformers' class for a `model_type`, for a config that names none.
    pub architecture_of: fn(&str) -> Option<&'static str>,
    /// How the files of a `model_type` name its experts, if it has any.
    pub expert_names_of: fn(&str) -> Option<ExpertNames>,
    /// Keys of the config to set, or with `None` to remove, in this order.
    pub config_changes: Vec<(String, Option<Value>)>,
}

impl Default for Export {
    fn default() -> Self {
        Self {
            dtype: DType::F32,
            max_file_bytes: 5_000_000_000,
            overwrite: false,
            overwrite_option: "--overwrite",
            architecture_of: |_| None,
            expert_names_of: |_| None,
            config_changes: Vec::new(),
        }
    }
}

/// A finished export.
#[derive(Clone, Debug)]
pub struct Exported {
    /// The names of the files that were written.
    pub files: Vec<String>,
    /// The elements of all weights together.
    pub parameters: u64,
}

/// One safetensors file of an export.
struct WeightsFile<'m> {
    header: Header,
    /// Of its tensors.
    bytes: u64,
    /// In the file's order, each after its source.
    tensors: Vec<(&'m str, StoredPart)>,
}

fn pretty(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value).map_err(failure)? + "\n").into_bytes())
}

impl Export {
    /// The bytes of weights that [`write`](Self::write) will write.
    pub fn bytes(&self, model: &Model) -> u64 {
        model.parameters().saturating_mul(self.dtype.size() as u64)
    }

    /// Writes a checkpoint's weights and files as they are.
    pub fn run(&self, checkpoint: &Checkpoint, out: &Path, progress: &mut dyn FnMut(u64)) -> Result<Exported> {
        let model = Model::of(checkpoint, None)?;
        self.write(&model, &mut |name, start, values| checkpoint.read_f32(name, start, values), out, progress)
    }

    /// Writes the folder `out`, a few megabytes at a time. `progress` is told each number of bytes done. The files
    /// get their names only when all are complete, so a failure leaves no model that looks whole.
    pub fn write(
        &self,
        model: &Model,
        read: ReadTensor,
        out: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Exported> {
        self.check(model)?;
        let small_files = self.small_files(model)?;
        let mut files: Vec<String> = small_files.keys().cloned().collect();

        // Transformers would load the adapter on top of the model.
        let (other_file, other_kind) =
            if model.is_peft() { (CONFIG, "a model") } else { (ADAPTER_CONFIG, "an adapter") };
        if out.join(other_file).exists() && !has_shards(out)? {
            return Err(failure(format_args!("{} holds {other_kind}; export to another folder", out.display())));
        }
        let destination = Destination::open(out, &files, self.overwrite, self.overwrite_option)?;
        files.extend(self.write_weights(model, read, destination.disk(), destination.staging(), progress)?);
        for (name, bytes) in &small_files {
            destination.disk().write_file(&destination.staging().join(name), bytes)?;
        }
        destination.publish(&files)?;
        Ok(Exported { files, parameters: model.parameters() })
    }

    fn check(&self, model: &Model) -> Result<()> {
        if !self.dtype.is_float() {
            return Err(failure(format_args!("weights cannot be exported as {}; use F32, BF16 or F16", self.dtype)));
        }
        for name in model.files.keys() {
            check_file_name(name)?;
            if name == INDEX || (name.starts_with("model") && name.ends_with(".safetensors")) {
                return Err(Error::invalid(format_args!("the name {name} is taken by the weights; use another")));
            }
        }
        Ok(())
    }

    fn small_files(&self, model: &Model) -> Result<BTreeMap<String, Vec<u8>>> {
        let mut files = model.files.clone();
        let source = model.config().map_err(|cause| Error::invalid(cause).context(CONFIG))?;
        let has_source = source.is_some();
        if model.is_peft() || (!has_source && self.config_changes.is_empty()) {
            return Ok(files);
        }
        let mut config = source.unwrap_or_default();
        config::set_dtype(&mut config, self.dtype);
        config::set_architecture(&mut config, self.architecture_of);
        // It names Python files of the source's folder, which an export does not hold.
        config.remove("auto_map");
        let could_generate = config::may_generate(&config);
        for (key, value) in &self.config_changes {
            match value {
                Some(value) => config.insert(key.clone(), value.clone()),
                None => config.remove(key),
            };
        }
        super::heads::check(model, &mut config)?;
        config::spell_rope_for_transformers_4(&mut config);
        if self.expert_names(&config).is_some() {
            config::spell_experts_for_transformers_4(&mut config);
        }
        files.insert(CONFIG.to_owned(), pretty(&config)?);

        let generation = match files.remove(GENERATION_CONFIG) {
            _ if could_generate && !config::may_generate(&config) => None,
            Some(text) => Some(json::text(&text).into_owned().into_bytes()),
            None if has_source => Some(pretty(&config::generation_config(&config))?),
            None => None,
        };
        files.extend(generation.map(|bytes| (GENERATION_CONFIG.to_owned(), bytes)));
        Ok(files)
    }

    fn expert_names(&self, config: &config::Config) -> Option<ExpertNames> {
        config.get("model_type").and_then(Value::as_str).and_then(self.expert_names_of)
    }

    /// The tensors of the files, each with its source.
    fn stored_tensors<'m>(&self, model: &'m Model) -> impl Iterator<Item = (&'m str, StoredPart)> {
        let config = model.config().ok().flatten().unwrap_or_default();
        let names = self.expert_names(&config);
        model.tensors.iter().flat_map(move |(name, tensor)| {
            let shape = Vec::from_iter(tensor.shape.iter().map(|&side| side as usize));
            StoredPart::all_of(names, name, &shape).into_iter().map(|part| (tensor.source.as_str(), part))
        })
    }

    /// PEFT reads one file only.
    fn split_into_files<'m>(&self, model: &'m Model) -> Vec<WeightsFile<'m>> {
        let max_bytes = if model.is_peft() { u64::MAX } else { self.max_file_bytes };
        let mut files: Vec<WeightsFile> = Vec::new();
        for (source, tensor) in self.stored_tensors(model) {
            let bytes = (tensor.elements() as u64).saturating_mul(self.dtype.size() as u64);
            if files.last().is_none_or(|file| file.bytes + bytes > max_bytes) {
                // Transformers 4 refuses a file whose metadata names no framework.
                let metadata = BTreeMap::from([("format".into(), "pt".into())]);
                files.push(WeightsFile {
                    header: Header { metadata, ..Header::default() },
                    bytes: 0,
                    tensors: Vec::new(),
                });
            }
            let last = files.len() - 1;
            let file = &mut files[last];
            let shape = tensor.shape.iter().map(|&side| side as u64).collect();
            file.header.push(tensor.name.clone(), self.dtype, shape, bytes, &mut file.bytes);
            file.tensors.push((source, tensor));
        }
        files
    }

    fn write_weights(
        &self,
        model: &Model,
        read: ReadTensor,
        disk: &Disk,
        folder: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Vec<String>> {
        let parts = self.split_into_files(model);
        let mut files = Vec::new();
        let mut weight_map = BTreeMap::new();
        let mut wide = Vec::new();
        let mut narrow = Vec::new();
        for (index, WeightsFile { header, tensors, .. }) in parts.iter().enumerate() {
            let file = match parts.len() {
                1 if model.is_peft() => ADAPTER_WEIGHTS.into(),
                1 => SINGLE.into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            disk.write_stream(&folder.join(&file), |append| {
                append(&header.encode()?)?;
                for (source, tensor) in tensors {
                    for start in (0..tensor.elements()).step_by(BLOCK_ELEMENTS) {
                        wide.resize((tensor.elements() - start).min(BLOCK_ELEMENTS), 0.0);
                        read(source, (tensor.start + start) as u64, &mut wide)?;
                        let bytes = self.convert(source, &wide, &mut narrow)?;
                        append(bytes)?;
                        progress(bytes.len() as u64);
                    }
                }
                Ok(())
            })?;
            weight_map.extend(header.entries.keys().map(|name| (name, file.clone())));
            files.push(file);
        }
        if parts.len() > 1 {
            let index = json!({ "metadata": { "total_size": self.bytes(model) }, "weight_map": weight_map });
            disk.write_file(&folder.join(INDEX), &pretty(&index)?)?;
            files.push(INDEX.into());
        }
        Ok(files)
    }

    /// Rounds to the nearest value of the export's type, ties to even.
    fn convert<'a>(&self, name: &str, wide: &'a [f32], narrow: &'a mut Vec<u16>) -> Result<&'a [u8]> {
        if self.dtype == DType::F32 {
            return Ok(bytemuck::cast_slice(wide));
        }
        narrow.resize(wide.len(), 0);
        let infinity = if self.dtype == DType::F16 {
            bytemuck::cast_slice_mut::<u16, f16>(narrow).convert_from_f32_slice(wide);
            f16::INFINITY.to_bits()
        } else {
            bytemuck::cast_slice_mut::<u16, bf16>(narrow).convert_from_f32_slice(wide);
            bf16::INFINITY.to_bits()
        };
        match wide.iter().zip(narrow.iter()).find(|&(wide, narrow)| narrow & 0x7FFF == infinity && wide.is_finite()) {
            Some((value, _)) => Err(failure(format_args!(
                "{name} holds {value}, which is too large for {}; export in a wider type",
                self.dtype
            ))),
            None => Ok(bytemuck::cast_slice(narrow)),
        }
    }
}
