//! A checkpoint's weights as a Hugging Face folder.

use std::collections::BTreeMap;
use std::path::Path;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde_json::json;

use super::config::{self, Config};
use super::destination::Destination;
use super::names::{CONFIG, FILES, GENERATION_CONFIG, INDEX, SINGLE};
use crate::disk::Disk;
use crate::dtype::DType;
use crate::error::{Result, damaged, failure};
use crate::header::Header;
use crate::read::{Checkpoint, Tensor};
use crate::{WEIGHTS, json};

const BLOCK_ELEMENTS: u64 = 4 << 20;

/// How to export.
#[derive(Clone, Debug)]
pub struct Export {
    /// F32, BF16 or F16.
    pub dtype: DType,
    /// The weights are split into files of at most this size; a larger tensor gets a file of its own.
    pub max_file_bytes: u64,
    /// Whether a model that is in the folder already may be replaced.
    pub overwrite: bool,
    /// Transformers' class for a `model_type`, for a config that names none.
    pub architecture_of: fn(&str) -> Option<&'static str>,
}

impl Default for Export {
    fn default() -> Self {
        Self { dtype: DType::F32, max_file_bytes: 5_000_000_000, overwrite: false, architecture_of: |_| None }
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

fn weights(checkpoint: &Checkpoint) -> impl Iterator<Item = (&str, Tensor<'_>)> {
    checkpoint.tensors().filter_map(|tensor| Some((tensor.name.strip_prefix(WEIGHTS)?, tensor)))
}

fn pretty(value: &impl serde::Serialize) -> Result<Vec<u8>> {
    Ok((serde_json::to_string_pretty(value).map_err(failure)? + "\n").into_bytes())
}

impl Export {
    /// The bytes of weights that [`run`](Self::run) will write.
    pub fn bytes(&self, checkpoint: &Checkpoint) -> u64 {
        weights(checkpoint).fold(0, |sum, (_, tensor)| sum.saturating_add(self.tensor_bytes(&tensor)))
    }

    fn tensor_bytes(&self, tensor: &Tensor<'_>) -> u64 {
        tensor.elements().saturating_mul(self.dtype.size() as u64)
    }

    /// Writes the folder `out`, a few megabytes at a time. `progress` is told each number of bytes done. The files
    /// get their names only when all are complete, so a failure leaves no model that looks whole.
    pub fn run(&self, checkpoint: &Checkpoint, out: &Path, progress: &mut dyn FnMut(u64)) -> Result<Exported> {
        self.check(checkpoint)?;
        checkpoint.open_shards()?;
        let small_files = self.small_files(checkpoint)?;
        let mut files: Vec<String> = small_files.keys().map(|&name| name.to_owned()).collect();

        let destination = Destination::open(out, &files, self.overwrite)?;
        files.extend(self.write_weights(checkpoint, destination.disk(), destination.staging(), progress)?);
        for (name, bytes) in &small_files {
            destination.disk().write_file(&destination.staging().join(name), bytes)?;
        }
        destination.publish(&files)?;
        Ok(Exported { files, parameters: weights(checkpoint).map(|(_, tensor)| tensor.elements()).sum() })
    }

    fn check(&self, checkpoint: &Checkpoint) -> Result<()> {
        if !self.dtype.is_float() {
            return Err(failure(format_args!("weights cannot be exported as {}; use F32, BF16 or F16", self.dtype)));
        }
        if weights(checkpoint).next().is_none() {
            return Err(failure(format_args!("{} holds no weights", checkpoint.path().display())));
        }
        Ok(())
    }

    fn small_files(&self, checkpoint: &Checkpoint) -> Result<BTreeMap<&'static str, Vec<u8>>> {
        let mut files = BTreeMap::new();
        for &name in FILES {
            files.extend(checkpoint.file(name)?.map(|bytes| (name, bytes)));
        }
        if let Some(text) = files.get(CONFIG) {
            let mut config: Config = serde_json::from_str(&json::text(text))
                .map_err(|cause| damaged(&checkpoint.path().join(CONFIG), cause))?;
            config::set_dtype(&mut config, self.dtype);
            config::set_architecture(&mut config, self.architecture_of);
            // It names Python files of the source's folder, which an export does not hold.
            config.remove("auto_map");
            config::spell_rope_for_transformers_4(&mut config);
            files.insert(CONFIG, pretty(&config)?);
            let generation = match files.get(GENERATION_CONFIG) {
                Some(text) => json::text(text).into_owned().into_bytes(),
                None => pretty(&config::generation_config(&config))?,
            };
            files.insert(GENERATION_CONFIG, generation);
        }
        Ok(files)
    }

    fn write_weights(
        &self,
        checkpoint: &Checkpoint,
        disk: &Disk,
        folder: &Path,
        progress: &mut dyn FnMut(u64),
    ) -> Result<Vec<String>> {
        let mut parts: Vec<(Header, u64, Vec<Tensor<'_>>)> = Vec::new();
        for (name, tensor) in weights(checkpoint) {
            let bytes = self.tensor_bytes(&tensor);
            if parts.last().is_none_or(|(_, filled, _)| filled + bytes > self.max_file_bytes) {
                // Transformers 4 refuses a file whose metadata names no framework.
                let metadata = BTreeMap::from([("format".into(), "pt".into())]);
                parts.push((Header { metadata, ..Header::default() }, 0, Vec::new()));
            }
            let last = parts.len() - 1;
            let (header, filled, tensors) = &mut parts[last];
            header.push(name.into(), self.dtype, tensor.shape.to_vec(), bytes, filled);
            tensors.push(tensor);
        }

        let mut files = Vec::new();
        let mut weight_map = BTreeMap::new();
        let mut wide = Vec::new();
        let mut narrow = Vec::new();
        for (index, (header, _, tensors)) in parts.iter().enumerate() {
            let file = match parts.len() {
                1 => SINGLE.into(),
                count => format!("model-{:05}-of-{count:05}.safetensors", index + 1),
            };
            disk.write_stream(&folder.join(&file), |append| {
                append(&header.encode()?)?;
                for tensor in tensors {
                    for start in (0..tensor.elements()).step_by(BLOCK_ELEMENTS as usize) {
                        wide.resize((tensor.elements() - start).min(BLOCK_ELEMENTS) as usize, 0.0);
                        checkpoint.read_f32(tensor.name, start, &mut wide)?;
                        let bytes = self.convert(tensor.name, &wide, &mut narrow)?;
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
            let index = json!({ "metadata": { "total_size": self.bytes(checkpoint) }, "weight_map": weight_map });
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
