//! Hugging Face folders, from an engine or a checkpoint.

mod gather;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use flatshard_checkpoints::hf::{self, AdapterConfig, Model, ReadTensor, WithBase, lora};
use flatshard_fsdp::adapter_config;
use flatshard_kernels::ensure;
use serde::Serialize;

use crate::{DType, Error, Fsdp, Result};

/// A parameter's name in the export, or `None` to leave it out.
type NameMap = Arc<dyn Fn(&str) -> Option<String> + Send + Sync>;

/// Writes a folder that Transformers loads, as `flatshard checkpoint export` does. With no config and no files, the
/// folder holds just the safetensors. A failure leaves no model that looks whole.
///
/// ```
/// use flatshard::{DType, Device, Export, Fsdp, Init, ModelSpec, Sgd, World};
///
/// let mut spec = ModelSpec::new();
/// let layer = spec.unit("layer");
/// spec.param(layer, "layer.weight", [2, 2], Init::normal(0.1));
/// let fsdp = Fsdp::builder(spec).optimizer(Sgd::new(1.0)).build(&World::alone(), &Device::cpu())?;
/// # let temporary = tempfile::tempdir().unwrap();
/// # let out = temporary.path();
/// Export::new().dtype(DType::BF16).write(&fsdp, out)?;
/// assert!(out.join("model.safetensors").exists());
/// # Ok::<(), flatshard::Error>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Export {
    options: hf::Export,
    state: Option<String>,
    /// They replace all that a checkpoint has attached, so that no two tokenizers are mixed.
    pretrained_files: Option<BTreeMap<String, Vec<u8>>>,
    files: BTreeMap<String, Vec<u8>>,
    name_maps: Vec<NameMap>,
    merges: bool,
    base_model: Option<String>,
    /// The first setting that was wrong, which the export reports.
    mistake: Option<Error>,
}

impl Export {
    /// Every parameter under its own name, in fp32, in files of up to 5 GB.
    pub fn new() -> Self {
        let options = hf::Export {
            overwrite_option: "true to `Export::overwrite`",
            #[cfg(feature = "models")]
            architecture_of: flatshard_models::architecture_of,
            #[cfg(feature = "models")]
            expert_names_of: flatshard_models::expert_names_of,
            ..hf::Export::default()
        };
        Self {
            options,
            state: None,
            pretrained_files: None,
            files: BTreeMap::new(),
            name_maps: Vec::new(),
            merges: false,
            base_model: None,
            mistake: None,
        }
    }

    /// Takes the config and the tokenizer of this model, and none that a checkpoint has attached.
    #[cfg(feature = "tokenizer")]
    pub fn pretrained(self, pretrained: &crate::pretrained::Pretrained) -> Self {
        let files = pretrained.files().map(|(name, bytes)| (name.to_owned(), bytes.to_vec()));
        Self { pretrained_files: Some(files.collect()), ..self }
    }

    /// Adds a file, such as a `config.json` or a `README.md`, in place of any other of that name.
    pub fn file(mut self, name: impl Into<String>, bytes: impl AsRef<[u8]>) -> Self {
        self.files.insert(name.into(), bytes.as_ref().to_vec());
        self
    }

    /// Sets a key of `config.json`, which is made if there is none. If `architectures` then names a class that writes no
    /// text, the generation config is left out.
    pub fn config(mut self, key: &str, value: impl Serialize) -> Self {
        match serde_json::to_value(value) {
            Ok(value) => self.options.config_changes.push((key.to_owned(), Some(value))),
            Err(cause) => {
                self.mistake.get_or_insert(Error::invalid(format_args!("the config's {key} cannot be JSON: {cause}")));
            }
        }
        self
    }

    /// Removes a key of `config.json`, if it is there.
    pub fn remove_config(mut self, key: &str) -> Self {
        self.options.config_changes.push((key.to_owned(), None));
        self
    }

    /// The type of the weights: F32, BF16 or F16. A value that is too large for it is an error.
    pub fn dtype(mut self, dtype: DType) -> Self {
        self.options.dtype = dtype;
        self
    }

    /// Writes this optimizer state, such as an average of the weights, in their place. Frozen parameters have no state,
    /// and keep their weights.
    pub fn state(self, name: impl Into<String>) -> Self {
        Self { state: Some(name.into()), ..self }
    }

    /// Adds a model's adapters into their layers' weights and writes all of it, in place of a PEFT folder of the
    /// adapters alone. An engine has those weights rounded to its precision, and a checkpoint takes them from its
    /// [base model](Self::base_model). That also gives the config and the tokenizer, if nothing else does.
    pub fn merge(self, merges: bool) -> Self {
        Self { merges, ..self }
    }

    /// The model under the adapters, in place of the folder that it was loaded from: what a PEFT folder names, and to
    /// merge a checkpoint, the folder with its weights.
    pub fn base_model(self, name_or_path: impl Into<String>) -> Self {
        Self { base_model: Some(name_or_path.into()), ..self }
    }

    /// Writes only the parameters whose name passes. Filters and renames apply in the order in which they are given.
    pub fn filter(mut self, keep: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        self.name_maps.push(Arc::new(move |name| keep(name).then(|| name.to_owned())));
        self
    }

    /// Gives each parameter the name that `rename` returns.
    pub fn rename(mut self, rename: impl Fn(&str) -> String + Send + Sync + 'static) -> Self {
        self.name_maps.push(Arc::new(move |name| Some(rename(name))));
        self
    }

    /// Splits the weights into files of at most this many bytes. A larger tensor gets a file of its own.
    pub fn max_shard_size(mut self, bytes: u64) -> Self {
        self.options.max_file_bytes = bytes;
        self
    }

    /// Replaces a model that is in the folder already, with its tokenizer and chat template. Other files stay.
    pub fn overwrite(mut self, overwrite: bool) -> Self {
        self.options.overwrite = overwrite;
        self
    }

    /// Exports an engine's main weights to the folder `out`. Rank 0 writes, with its own settings, and every rank returns
    /// when it is done, with the same result. Each holds one whole parameter at a time in the host's memory. Collective.
    pub fn write(&self, fsdp: &Fsdp, out: impl AsRef<Path>) -> Result<()> {
        gather::to_rank_zero(fsdp, self.state.as_deref(), |mut model, read| {
            if let Some(base) = fsdp.base_model().filter(|_| self.merges) {
                self.inherit_files(&mut model, base)?;
            }
            self.write_model(model, adapter_config(fsdp), read, out.as_ref())
        })
    }

    /// Exports the newest checkpoint in a run's folder, or the one that `checkpoint` names, with the config and tokenizer
    /// that are attached to it. It needs no engine and little memory. Call it on one rank, once the save is committed.
    pub fn write_checkpoint(&self, checkpoint: impl AsRef<Path>, out: impl AsRef<Path>) -> Result<()> {
        let checkpoint = flatshard_checkpoints::Checkpoint::open(checkpoint)?;
        let mut model = Model::of(&checkpoint, self.state.as_deref())?;
        let adapters = checkpoint.adapter_config()?;
        if !self.merges || adapters.is_none() {
            let mut read = |name: &str, start, values: &mut [f32]| checkpoint.read_f32(name, start, values);
            return self.write_model(model, adapters, &mut read, out.as_ref());
        }
        let base = self.base_model.clone().or_else(|| adapters.as_ref()?.base_model.clone());
        let base =
            base.ok_or_else(|| Error::invalid("to merge a checkpoint, give `Export::base_model` that model's folder"))?;
        self.inherit_files(&mut model, &base)?;
        let experts = model.model_type().as_deref().and_then(self.options.expert_names_of);
        let mut both = WithBase::open(&checkpoint, base.as_ref(), experts)?;
        self.write_model(model, adapters, &mut |name, start, values| both.read(name, start, values), out.as_ref())
    }

    /// The files that it was given count before the model's own, and those before the base model's.
    fn inherit_files(&self, model: &mut Model, base: &str) -> Result<()> {
        self.add_files(model);
        model.inherit_files(base.as_ref())
    }

    fn add_files(&self, model: &mut Model) {
        if let Some(files) = &self.pretrained_files {
            model.files.clone_from(files);
        }
        model.files.extend(self.files.clone());
    }

    fn write_model(&self, source: Model, adapters: Option<AdapterConfig>, read: ReadTensor, out: &Path) -> Result<()> {
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        let mut model = self.renamed_with_files(source)?;
        let write = |model: &Model, read: ReadTensor| self.options.write(model, read, out, &mut |_| ()).map(drop);
        if model.tensors.keys().all(|name| lora::module_of(name).is_none()) {
            ensure!(!self.merges, "the export has no adapters to merge; leave out `Export::merge`");
            return write(&model, read);
        }
        let config = adapters
            .ok_or_else(|| Error::invalid("the adapters' settings are unknown; give them to `ModelSpec::lora`"))?;
        // Both the folder that the adapters were trained on and the one that the export names.
        config.check_keeps_base(out)?;
        let config = AdapterConfig { base_model: self.base_model.clone().or(config.base_model), ..config };
        config.check_keeps_base(out)?;
        if !self.merges {
            return write(&model.into_peft(&config)?, read);
        }
        let mut merger = model.merge(&config.lora)?;
        write(&model, &mut |name, start, values| merger.read(read, name, start, values))
    }

    /// The parameters that pass the filters, under their new names, and the files that go with them.
    fn renamed_with_files(&self, source: Model) -> Result<Model> {
        let mut model = Model { files: source.files, ..Model::default() };
        self.add_files(&mut model);
        for (name, tensor) in source.tensors {
            let Some(new_name) = self.name_maps.iter().try_fold(name.clone(), |name, map| map(&name)) else { continue };
            ensure!(new_name != "__metadata__", "safetensors reserves the name {new_name}; `rename` {name}");
            let earlier = model.tensors.insert(new_name.clone(), tensor);
            ensure!(
                earlier.is_none(),
                "`rename` calls both {name} and another parameter {new_name}; give each its own name"
            );
        }
        ensure!(!model.tensors.is_empty(), "the export has no parameter; let `filter` keep at least one");
        Ok(model)
    }
}

impl Default for Export {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Export").field("options", &self.options).field("state", &self.state).finish_non_exhaustive()
    }
}
