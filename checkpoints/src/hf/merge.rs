//! A model with adapters on its way to an export: as a PEFT folder, or with the adapters added into its weights.

use std::collections::{BTreeMap, BTreeSet};

use flatshard_base::ensure;
use serde_json::json;

use super::export::ReadTensor;
use super::lora::{self, Lora};
use super::model::{Model, ModelTensor, is_token_table};
use super::names::{ADAPTER_CONFIG, CONFIG, PEFT_PREFIX};
use super::peft::AdapterConfig;
use crate::error::{Result, failure};

const HEAD: &str = "lm_head.weight";

impl Model {
    /// Keeps only what was trained, under PEFT's names, with its config in place of the model's.
    pub fn into_peft(mut self, config: &AdapterConfig) -> Result<Self> {
        let modules = self.adapted_modules()?;
        let mut json = config.to_json();
        let mut tied_head = None;
        if self.tensors.keys().any(|name| name.contains(".experts.")) {
            // PEFT would take a dense layer's `up_proj` for the experts' too.
            json["target_modules"] = json!(modules);
        } else if config.lora.targets.is_empty() {
            json["target_modules"] =
                json!(BTreeSet::from_iter(modules.iter().filter_map(|module| module.rsplit('.').next())));
        }
        json["fan_in_fan_out"] = json!(self.has_transposed_weights(&modules));
        let is_trained = |name: &str| !lora::is_base(&config.lora, name);
        // Such as `score.weight`.
        let has_own_head = self.tensors.keys().any(|name| name.split('.').count() == 2 && name != HEAD);
        // PEFT would leave a tied head with the old table, unless it finds the new one under both names.
        let table = self.tensors.iter().find(|(name, _)| is_trained(name) && is_token_table(name));
        if let Some((_, table)) = table.filter(|_| !has_own_head && !self.tensors.contains_key(HEAD)) {
            let modules = config.lora.modules_to_save.iter().map(String::as_str).chain(HEAD.strip_suffix(".weight"));
            json["modules_to_save"] = json!(BTreeSet::from_iter(modules));
            json["ensure_weight_tying"] = json!(true);
            tied_head = Some((HEAD.to_owned(), table.clone()));
        }
        json["task_type"] = json!((self.files.contains_key(CONFIG) && !has_own_head).then_some("CAUSAL_LM"));

        let trained = self.tensors.into_iter().filter(|(name, _)| is_trained(name)).chain(tied_head);
        self.tensors = trained.map(|(name, tensor)| (format!("{PEFT_PREFIX}{name}"), tensor)).collect();
        self.files.remove(CONFIG);
        self.files.insert(ADAPTER_CONFIG.to_owned(), format!("{json:#}\n").into_bytes());
        Ok(self)
    }

    /// Takes the adapters out, and returns what adds them to their modules' weights as those are read.
    pub fn merge(&mut self, lora: &Lora) -> Result<Merger> {
        let modules = self.adapted_modules()?;
        let prefers_transposed = self.has_transposed_weights(&modules);
        let mut adapters = BTreeMap::new();
        for module in modules {
            let [a, b] = lora::matrices_of(&module).map(|name| self.tensors.remove(&name));
            let weight = self.tensors.get(&format!("{module}.weight"));
            let mismatch = || failure(format_args!("the adapter of {module} does not fit its weight"));
            let ((a, b), weight) = a.zip(b).zip(weight).ok_or_else(mismatch)?;
            let (&[rank, inputs], &[outputs, same_rank]) = (&a.shape[..], &b.shape[..]) else { return Err(mismatch()) };
            let is_transposed = weight.shape == [inputs, outputs] && (prefers_transposed || inputs != outputs);
            if rank != same_rank || rank == 0 || !(is_transposed || weight.shape == [outputs, inputs]) {
                return Err(mismatch());
            }
            adapters.insert(weight.source.clone(), StoredAdapter { a, b, is_transposed });
        }
        self.files.remove(ADAPTER_CONFIG);
        Ok(Merger { scale: lora.scale() as f32, adapters, current: None })
    }

    fn adapted_modules(&self) -> Result<BTreeSet<String>> {
        let modules =
            BTreeSet::from_iter(self.tensors.keys().filter_map(|name| lora::module_of(name)).map(str::to_owned));
        ensure!(!modules.is_empty(), "the model has no adapters; export it as it is");
        Ok(modules)
    }

    /// PEFT's `fan_in_fan_out`. A square weight does not show it.
    fn has_transposed_weights(&self, modules: &BTreeSet<String>) -> bool {
        let shows_it = |module: &String| {
            let [a, _] = lora::matrices_of(module);
            let tensors = self.tensors.get(&a).zip(self.tensors.get(&format!("{module}.weight")));
            tensors.is_some_and(|(a, weight)| a.shape.last() != weight.shape.last())
        };
        modules.iter().any(shows_it) || self.model_type().as_deref() == Some("gpt2")
    }
}

struct StoredAdapter {
    a: ModelTensor,
    b: ModelTensor,
    is_transposed: bool,
}

/// What is added to a weight: `left · right`, as it is stored.
struct Update {
    source: String,
    rank: usize,
    /// `[rows, rank]`
    left: Vec<f32>,
    /// `[rank, columns]`
    right: Vec<f32>,
}

/// See [`Model::merge`]. It holds one adapter at a time.
pub struct Merger {
    scale: f32,
    /// By the source of their weight.
    adapters: BTreeMap<String, StoredAdapter>,
    current: Option<Update>,
}

impl Merger {
    /// As `read` does, with the adapter of that source, if it has one.
    pub fn read(&mut self, read: ReadTensor, source: &str, start: u64, out: &mut [f32]) -> Result<()> {
        let Some(adapter) = self.adapters.get(source) else { return read(source, start, out) };
        let update = match self.current.take().filter(|update| update.source == source) {
            Some(update) => update,
            None => adapter.update(read, source)?,
        };
        read(source, start, out)?;
        let Update { rank, left, right, .. } = self.current.insert(update);
        let cols = right.len() / *rank;
        let mut sums = vec![0.0; cols];
        let mut at = start as usize;
        let mut rest = out;
        while !rest.is_empty() {
            let (values, later) = rest.split_at_mut(rest.len().min(cols - at % cols));
            sums.fill(0.0);
            for (factor, row) in left[at / cols * *rank..].iter().zip(right.chunks(cols)) {
                for (sum, value) in sums.iter_mut().zip(row) {
                    *sum += factor * value;
                }
            }
            for (value, sum) in values.iter_mut().zip(&sums[at % cols..]) {
                *value += self.scale * sum;
            }
            at += values.len();
            rest = later;
        }
        Ok(())
    }
}

impl StoredAdapter {
    fn update(&self, read: ReadTensor, source: &str) -> Result<Update> {
        let mut values = |tensor: &ModelTensor| {
            let mut values = vec![0.0; tensor.elements() as usize];
            read(&tensor.source, 0, &mut values)?;
            let [rows, cols] = [tensor.shape[0] as usize, tensor.shape[1] as usize];
            let transposed = |at: usize| values[at % rows * cols + at / rows];
            Result::Ok(if self.is_transposed { (0..rows * cols).map(transposed).collect() } else { values })
        };
        let a = values(&self.a)?;
        let b = values(&self.b)?;
        let [left, right] = if self.is_transposed { [a, b] } else { [b, a] };
        Ok(Update { source: source.to_owned(), rank: self.a.shape[0] as usize, left, right })
    }
}
