//! What a run's settings amount to before any data is read or memory taken.

use flatshard_checkpoints::hf::{Lora, lora};
use flatshard_data::{Data, GPU_TILE_ROWS, MicroBatchData, Share, room};
use flatshard_fsdp::{AdamW, Builder, Fsdp, ModelSpec, Muon, Optimizer, Options, ParamSpec, Plan, Precision, Sgd};
use flatshard_kernels::{DType, Result, ensure};
use flatshard_models::{Blueprint, Config, ModelOptions};

use crate::settings::{ObjectiveKind, OptimizerKind, Settings, StateType};

/// The tokens of a micro-batch with which FP8 is at full speed.
const FP8_TOKENS: usize = 8192;
/// The most tokens × hidden size × layers in one by default, whose activations take about 7 GiB.
const FP8_HIDDEN_STATES: usize = 1 << 28;

/// The settings with their defaults filled in, for one model, kind of device and number of ranks.
#[derive(Clone, Debug)]
pub struct Job {
    /// What the user said.
    pub settings: Settings,
    /// The model's shape.
    pub config: Config,
    /// Its adapters, if those are all that trains.
    pub lora: Option<Lora>,
    /// How many ranks share the work.
    pub ranks: usize,
    /// Whether they are GPUs.
    pub on_gpu: bool,
    /// Whether the run began with trained weights.
    pub fine_tunes: bool,
    /// Whether it makes no update, and so needs no gradients and no optimizer.
    pub only_evaluates: bool,
    /// The tokens of the longest chat that is kept whole; 0 until the data is read.
    pub longest_sample: usize,
    /// The same of the longest prompt, if it generates.
    pub longest_prompt: usize,
    /// The vocabulary of its initial weights, if the tokenizer has added to that.
    pub grown_from: Option<usize>,
}

/// What a run's end is counted in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Length {
    Steps(u64),
    Samples(u64),
    Epochs(f64),
}

impl Job {
    /// Whether this is the built-in model, whose defaults make a short demonstration.
    pub(crate) fn is_builtin(&self) -> bool {
        self.settings.model.model.is_none()
    }

    pub(crate) fn with_lengths_of(&self, data: &Data) -> Self {
        Self { longest_sample: data.longest, longest_prompt: data.longest_prompt, ..self.clone() }
    }

    /// Tokens in a full sample.
    pub fn seq_length(&self) -> usize {
        let of_data = self.settings.data.seq_length(self.config.max_positions());
        // No sample outgrows its prompt and its new tokens, so more room would stay empty.
        if self.objective() == ObjectiveKind::Grpo { of_data.min(self.longest_sequence()) } else { of_data }
    }

    /// The rows and the length that the model has room for: a micro-batch of full samples, and the longest chat.
    pub fn room(&self) -> (usize, usize) {
        let (rows, length) = room(self.micro_batch_sequences(), self.seq_length(), self.longest_sequence());
        // Both sides of the longest pair lie in one micro-batch.
        (if self.objective() == ObjectiveKind::Dpo { rows.max(2) } else { rows }, length)
    }

    /// The full sequences that a micro-batch has room for.
    pub(crate) fn micro_batch_sequences(&self) -> usize {
        self.micro_batch_size().saturating_mul(self.room_per_sample())
    }

    /// How the ranks share a step, as `rank` sees it.
    pub(crate) fn share(&self, rank: usize) -> Share {
        let (rows, length) = self.room();
        Share {
            seq_length: self.seq_length(),
            micro_batch_size: self.micro_batch_size(),
            capacity: rows * length,
            alignment: if self.on_gpu { GPU_TILE_ROWS } else { 1 },
            deterministic: self.settings.engine.deterministic_mode || self.balance_loss() > 0.0,
            rank: rank / self.settings.engine.model_parallel_size(),
            ranks: self.data_parallel_size(),
        }
    }

    /// Into how many parts a step's samples are cut.
    pub fn data_parallel_size(&self) -> usize {
        self.ranks.div_ceil(self.settings.engine.model_parallel_size())
    }

    /// Full samples that a rank computes at once.
    pub fn micro_batch_size(&self) -> usize {
        let engine = &self.settings.engine;
        let is_free = self.settings.run.micro_batch_size.is_none() && !engine.deterministic_mode;
        if is_free && self.on_gpu && self.depends_on_micro_batch_size() {
            return self.fixed_micro_batch_size();
        }
        self.plain_micro_batch_size()
    }

    /// As given, or the default from which that of the global batch follows.
    pub(crate) fn plain_micro_batch_size(&self) -> usize {
        let run = &self.settings.run;
        let size = run.micro_batch_size.unwrap_or(if self.is_builtin() { 4 } else { 1 });
        size.min(run.global_batch_size.unwrap_or(size))
    }

    /// FP8's scales and a balance loss depend on it, so it follows from the model and the length and not from the memory. It
    /// is smaller only where ranks would else be idle.
    fn fixed_micro_batch_size(&self) -> usize {
        let per_token = self.config.hidden_size().saturating_mul(self.config.layers()).max(1);
        let tokens = (FP8_HIDDEN_STATES / per_token).min(FP8_TOKENS);
        let samples = self.global_batch_size().div_ceil(self.data_parallel_size());
        samples.div_ceil(samples.div_ceil((tokens / self.seq_length() / self.room_per_sample()).max(1)))
    }

    /// Whether the micro-batch size decides more than roundings, so that neither the hardware nor a resume may move it.
    pub(crate) fn depends_on_micro_batch_size(&self) -> bool {
        self.depends_on_mesh() || self.balance_loss() > 0.0
    }

    /// The same for the tensor-parallel and context-parallel sizes.
    pub fn depends_on_mesh(&self) -> bool {
        self.settings.engine.deterministic_mode || self.has_fp8()
    }

    /// Its coefficient in training, or 0.
    pub(crate) fn balance_loss(&self) -> f64 {
        let experts = self.config.experts().filter(|_| !self.only_evaluates);
        experts.map_or(0.0, |experts| self.settings.run.moe_aux_loss_coeff.unwrap_or(experts.balance_loss.into()))
    }

    fn has_fp8(&self) -> bool {
        self.precision() == Precision::Fp8
    }

    /// What the blocks multiply in. Only trained weights are in FP8.
    pub(crate) fn precision(&self) -> Precision {
        match self.settings.engine.precision(self.on_gpu) {
            Precision::Fp8 if self.only_evaluates => Precision::Bf16,
            precision => precision,
        }
    }

    /// Samples in a step. Its default does not depend on the mesh.
    pub fn global_batch_size(&self) -> usize {
        let micro = self.plain_micro_batch_size();
        self.settings.given_batch_size().unwrap_or(micro * self.ranks.max(8_usize.div_ceil(micro)))
    }

    /// The most micro-batches that a rank has in a step of full samples.
    pub fn rounds(&self) -> usize {
        let sequences = self.global_batch_size() * self.sequences_per_sample();
        sequences.div_ceil(self.micro_batch_sequences() * self.data_parallel_size())
    }

    /// The mean work of training on a token of these micro-batches, in which attention ends with each document.
    pub(crate) fn flops_per_token(&self, batches: &[MicroBatchData]) -> f64 {
        let spans = || batches.iter().flat_map(MicroBatchData::attention_spans);
        let flops: f64 = spans().map(|span| span as f64 * self.training_flops_per_token(span)).sum();
        flops / spans().sum::<usize>().max(1) as f64
    }

    /// In a document of this length. Frozen weights need no gradient, which is a third of their work.
    pub(crate) fn training_flops_per_token(&self, length: usize) -> f64 {
        let spared = if self.lora.is_some() { self.config.training_flops_per_token(1) / 3.0 } else { 0.0 };
        self.config.training_flops_per_token(length) - spared
    }

    pub(crate) fn forward_flops_per_token(&self, length: usize) -> f64 {
        self.config.training_flops_per_token(length) / 3.0
    }

    /// The highest learning rate. A model that is trained already gets a lower one by default.
    pub(crate) fn lr(&self) -> f64 {
        let is_dpo_or_grpo = self.fine_tunes && self.objective() != ObjectiveKind::Sft;
        let default = match self.lora {
            // TRL's, and what it advises for adapters.
            None if is_dpo_or_grpo => 1e-6,
            Some(_) if is_dpo_or_grpo => 1e-5,
            _ if self.is_builtin() => 4e-3,
            Some(_) => 2e-4,
            None if self.fine_tunes => 2e-5,
            None => 3e-4,
        };
        self.settings.optimizer.lr.unwrap_or(default)
    }

    /// How long the run is.
    pub(crate) fn length(&self) -> Length {
        let Settings { run, data, .. } = &self.settings;
        match (run.train_iters, run.train_samples, run.epochs) {
            (Some(steps), ..) => Length::Steps(steps as u64),
            (_, Some(samples), _) => Length::Samples(samples),
            (.., Some(epochs)) => Length::Epochs(epochs),
            _ if data.mock_data => Length::Steps(100),
            _ if data.data_path.is_empty() => Length::Steps(200),
            _ => Length::Epochs(1.0),
        }
    }

    /// The warm-up as a share of the decay, where no number of steps is given.
    pub(crate) fn warmup_fraction(&self) -> f64 {
        self.settings.optimizer.lr_warmup_fraction.unwrap_or(if self.is_builtin() { 0.1 } else { 0.0 })
    }

    /// The engine's options.
    pub fn options(&self) -> Options {
        let Settings { engine, optimizer, run, .. } = &self.settings;
        engine.options(self.on_gpu).clip_grad(optimizer.clip_grad).seed(run.seed)
    }

    /// The engine for a `spec` from [`Self::declare`], with the job's options and optimizer.
    pub(crate) fn engine(&self, spec: ModelSpec) -> Builder {
        let builder = Fsdp::builder(spec).options(self.options());
        if self.only_evaluates { builder } else { builder.optimizer(self.optimizer()) }
    }

    fn optimizer(&self) -> Box<dyn Optimizer> {
        let flags = &self.settings.optimizer;
        let moments = match flags.optimizer_state_dtype {
            StateType::Fp32 => DType::F32,
            StateType::Bf16 => DType::BF16,
        };
        let adam = AdamW::new(self.lr()).betas(flags.adam_beta1, flags.adam_beta2).eps(flags.adam_eps);
        let adam = adam.weight_decay(flags.weight_decay).moments(moments);
        match flags.optimizer {
            OptimizerKind::Adam => Box::new(adam),
            OptimizerKind::Muon => Box::new(Muon::new(adam).momentum(flags.muon_momentum)),
            OptimizerKind::Sgd => Box::new(
                Sgd::new(self.lr()).momentum(flags.sgd_momentum).weight_decay(flags.weight_decay).moments(moments),
            ),
        }
    }

    /// Declares the model.
    pub fn declare(&self) -> Result<(ModelSpec, Blueprint)> {
        let Settings { engine, run, .. } = &self.settings;
        let uses_experts = engine.expert_model_parallel_size > 1
            || [run.moe_aux_loss_coeff, run.moe_z_loss_coeff].iter().flatten().any(|&value| value > 0.0);
        ensure!(
            !uses_experts || self.config.experts().is_some(),
            "this {} model has no experts; leave out --expert-model-parallel-size and the --moe flags",
            self.config.model_type()
        );
        let mut options = self
            .with_objective(self.model_shape())
            .allow_new_tokens(self.grown_from.is_some() || self.lora.as_ref().is_some_and(may_have_new_tokens))
            .forward_only(self.only_evaluates)
            .recompute(engine.recompute())
            .fp8_head(engine.fp8_head)
            .fp8(engine.precision(self.on_gpu) == Precision::Fp8);
        // Its bits may not depend on whether the GPU is small enough to need recomputation.
        if engine.deterministic_mode {
            options = options.mlp_tokens_at_once(usize::MAX);
        }
        let options = self.lora.iter().cloned().fold(options, ModelOptions::lora);
        let options = run.freeze.iter().fold(options, ModelOptions::freeze);
        let mut spec = ModelSpec::new();
        let blueprint = Blueprint::new(&mut spec, &self.config_with_flags(), &options)?;
        self.check_new_tokens_train(&spec)?;
        Ok((spec, blueprint))
    }

    /// What all of its models have alike.
    pub(crate) fn model_shape(&self) -> ModelOptions {
        let engine = &self.settings.engine;
        let (rows, length) = self.room();
        ModelOptions::new(rows, length)
            .tensor_parallel(engine.tensor_model_parallel_size)
            .context_parallel(engine.context_parallel_size)
            .expert_groups(engine.expert_model_parallel_size)
            .pad_widths(self.on_gpu)
    }

    /// The embedding and the head, but no table of positions.
    pub(crate) fn token_tables<'a>(&self, spec: &'a ModelSpec) -> impl Iterator<Item = &'a ParamSpec> + use<'a> {
        let vocab_size = self.config.vocab_size();
        let is_table = move |param: &&ParamSpec| param.is_embedding_or_output() && param.shape()[0] == vocab_size;
        spec.params().filter(is_table).filter(|param| !param.name().ends_with("wpe.weight"))
    }

    fn check_new_tokens_train(&self, spec: &ModelSpec) -> Result<()> {
        let vocab_size = self.config.vocab_size();
        let Some(adapters) = self.lora.as_ref().filter(|_| self.grown_from.is_some_and(|old| old < vocab_size)) else {
            return Ok(());
        };
        let frozen = self.token_tables(spec).filter(|param| lora::is_base(adapters, param.name()));
        let modules = Vec::from_iter(frozen.filter_map(|param| param.name().rsplit('.').nth(1)));
        let remedy = match self.settings.lora.adapter {
            Some(_) => "merge --adapter with PEFT".to_owned(),
            None => format!("add --lora-modules-to-save {}", modules.join(" ")),
        };
        ensure!(modules.is_empty(), "the tokenizer adds tokens, whose embeddings adapters cannot learn; {remedy}");
        Ok(())
    }

    pub(crate) fn config_with_flags(&self) -> Config {
        let mut config = self.config.clone();
        if let Some(probability) = self.settings.run.hidden_dropout {
            config = config.hidden_dropout(probability);
        }
        if let Some(probability) = self.settings.run.attention_dropout {
            config = config.attention_dropout(probability);
        }
        if let Some(coefficient) = self.settings.run.moe_aux_loss_coeff {
            config = config.balance_loss(coefficient as f32);
        }
        if let Some(coefficient) = self.settings.run.moe_z_loss_coeff {
            config = config.router_z_loss(coefficient as f32);
        }
        // A model is compared with itself there, which dropout would blur.
        if self.objective() != ObjectiveKind::Sft {
            config = config.hidden_dropout(0.0).attention_dropout(0.0);
        }
        config
    }

    /// Every buffer that a rank will allocate.
    pub fn plan(&self) -> Result<Plan> {
        self.settings.engine.check_ranks(self.ranks)?;
        Plan::for_optimizer(&self.declare()?.0, &self.options(), self.ranks, &self.optimizer())
    }
}

/// Whether the vocabulary of a model with these adapters can be larger than its base model's.
pub(crate) fn may_have_new_tokens(lora: &Lora) -> bool {
    !lora.modules_to_save.is_empty()
}
