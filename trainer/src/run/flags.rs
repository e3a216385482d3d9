//! The settings that a run saves, as the flags that would give them. They are the defaults of a resume.
//!
//! How the run is spread over the hardware is not among them, and nor is any path to write to or command to run: a
//! checkpoint may come from anyone.

use std::path::{Path, PathBuf};

use clap::ValueEnum;
use flatshard_checkpoints::hf::Lora;
use flatshard_data::settings::SampleOrder;
use flatshard_data::{blend_weights, files};

use crate::Job;
use crate::job::Length;
use crate::meshes::parallel_sizes;
use crate::settings::{DecayStyle, Flags, ObjectiveKind, ObjectiveSettings, OptimizerKind, Settings, StateType};

/// Their defaults depend on the ranks or the device, which a rerun may change.
pub(super) const HARDWARE_DEFAULTS: [&str; 3] = ["--global-batch-size", "--micro-batch-size", "--precision"];

/// Their defaults come from the checkpoint that a run takes its weights from.
pub(super) const LORA: [&str; 5] =
    ["--lora-rank", "--lora-alpha", "--lora-targets", "--lora-modules-to-save", "--lora-use-rslora"];

/// Data is compared by its content, wherever it lies.
const DATA_PATHS: [&str; 2] = ["--data-path", "--valid-data-path"];

/// They change nothing that is learned, so a command with other values is still the same run.
const PREFERENCES: [&str; 8] = [
    "--eval-interval",
    "--eval-iters",
    "--keep-best",
    "--keep-last",
    "--max-skipped-steps",
    "--save-interval",
    "--save-interval-in-mins",
    "--save-retain-interval",
];

/// With defaults filled in, so that neither other hardware nor a later release moves them.
pub(super) fn of(job: &Job) -> Flags {
    let Settings { data, run, optimizer, engine, checkpoint, logging, .. } = &job.settings;
    let mut flags = Builder(job.lora.as_ref().map(of_lora).unwrap_or_default());
    flags.list("--data-path", data.data_path.iter().map(|path| path.display()));
    flags.list("--valid-data-path", data.valid_data_path.iter().map(|path| path.display()));
    flags.switch("--mock-data", data.mock_data);
    flags.list("--json-key", &data.json_key);
    flags.list("--data-columns", data.data_columns.iter().map(|(name, field)| format!("{name}={field}")));
    if let Some(token_type) = data.token_dtype {
        flags.choice("--token-dtype", token_type);
    }
    flags.list("--data-encoding", data.data_encoding.map(|encoding| encoding.name()));
    flags.list("--chat-template-kwargs", data.chat_template_kwargs.clone().map(serde_json::Value::Object));
    flags.switch("--last-turn-only", data.last_turn_only);
    flags.switch("--allow-dropped-text", data.allow_dropped_text);
    // One that is given cuts chats, so the default is not filled in.
    flags.list("--seq-length", data.seq_length);
    flags.list("--reset-attention-mask", data.reset_attention_mask);
    flags.list("--reset-position-ids", data.reset_position_ids);
    flags.switch("--eod-mask-loss", data.eod_mask_loss);
    flags.switch("--pack", data.pack);
    flags.switch("--no-shuffle", data.no_shuffle);
    if data.sample_order != SampleOrder::default() {
        flags.choice("--sample-order", data.sample_order);
    }
    let shares = |[train, validation, unused]: [f64; 3]| match unused > 0.0 {
        true => format!("{train},{validation},{unused}"),
        false => format!("{train},{validation}"),
    };
    flags.list("--split", data.split.map(shares));

    flags.add_objective(&job.settings.objective);

    flags.one("--global-batch-size", job.global_batch_size());
    flags.list("--rampup-batch-size", &run.rampup_batch_size);
    let entry = |(tokens, size): &(u64, usize)| format!("{tokens}:{size}");
    flags.list("--step-batch-size-schedule", run.step_batch_size_schedule.iter().map(entry));
    if job.depends_on_micro_batch_size() {
        flags.one("--micro-batch-size", job.micro_batch_size());
    }
    match job.length() {
        Length::Steps(steps) => flags.one("--train-iters", steps),
        Length::Samples(samples) => flags.one("--train-samples", samples),
        Length::Epochs(epochs) => flags.one("--epochs", epochs),
    }
    flags.list("--freeze", &run.freeze);
    let steps = |steps: &std::ops::RangeInclusive<u64>| match steps.start() == steps.end() {
        true => steps.start().to_string(),
        false => format!("{}-{}", steps.start(), steps.end()),
    };
    flags.list("--iterations-to-skip", run.iterations_to_skip.iter().map(steps));
    flags.list("--hidden-dropout", run.hidden_dropout);
    flags.list("--attention-dropout", run.attention_dropout);
    flags.list("--moe-aux-loss-coeff", run.moe_aux_loss_coeff);
    flags.list("--moe-z-loss-coeff", run.moe_z_loss_coeff);
    flags.one("--seed", run.seed);

    flags.one("--lr", job.lr());
    flags.one("--min-lr", optimizer.min_lr);
    match optimizer.lr_warmup_iters {
        None if optimizer.lr_warmup_samples.is_some() => flags.list("--lr-warmup-samples", optimizer.lr_warmup_samples),
        None if job.warmup_fraction() > 0.0 => flags.one("--lr-warmup-fraction", job.warmup_fraction()),
        steps => flags.one("--lr-warmup-iters", steps.unwrap_or(0)),
    }
    flags.list("--lr-decay-iters", optimizer.lr_decay_iters);
    flags.list("--lr-decay-samples", optimizer.lr_decay_samples);
    flags.choice("--lr-decay-style", optimizer.lr_decay_style);
    if optimizer.lr_decay_style == DecayStyle::Wsd {
        flags.list("--lr-wsd-decay-iters", optimizer.lr_wsd_decay_iters);
        flags.list("--lr-wsd-decay-samples", optimizer.lr_wsd_decay_samples);
        flags.choice("--lr-wsd-decay-style", optimizer.lr_wsd_decay_style);
    }
    flags.list("--decoupled-lr", optimizer.decoupled_lr);
    flags.list("--decoupled-min-lr", optimizer.decoupled_min_lr);
    flags.choice("--optimizer", optimizer.optimizer);
    flags.one("--weight-decay", optimizer.weight_decay);
    flags.one("--adam-beta1", optimizer.adam_beta1);
    flags.one("--adam-beta2", optimizer.adam_beta2);
    flags.one("--adam-eps", optimizer.adam_eps);
    flags.one("--sgd-momentum", optimizer.sgd_momentum);
    flags.list("--muon-momentum", (optimizer.optimizer == OptimizerKind::Muon).then_some(optimizer.muon_momentum));
    if optimizer.optimizer_state_dtype != StateType::Fp32 {
        flags.choice("--optimizer-state-dtype", optimizer.optimizer_state_dtype);
    }
    flags.one("--clip-grad", optimizer.clip_grad);

    flags.one("--precision", engine.precision(job.on_gpu));
    flags.switch("--fp8-head", engine.fp8_head);
    flags.one("--gradient-wire", engine.wire());
    flags.switch("--deterministic-mode", engine.deterministic_mode);
    if engine.deterministic_mode {
        // They decide the order of its sums.
        for (flag, size) in parallel_sizes(job) {
            flags.one(flag, size);
        }
    }
    flags.list("--initial-loss-scale", engine.initial_loss_scale);
    flags.list("--loss-scale-window", engine.loss_scale_window);
    flags.list("--max-skipped-steps", engine.max_skipped_steps);

    flags.list("--eval-interval", logging.eval_interval);
    flags.one("--eval-iters", logging.eval_iters);
    flags.list("--save-interval", checkpoint.save_interval);
    flags.list("--save-interval-in-mins", checkpoint.save_interval_in_mins);
    flags.list("--save-retain-interval", checkpoint.save_retain_interval);
    flags.list("--keep-last", checkpoint.keep_last);
    flags.list("--keep-best", checkpoint.keep_best);
    flags.0
}

pub(super) fn of_lora(lora: &Lora) -> Flags {
    let mut flags = Builder::default();
    flags.one("--lora-rank", lora.rank);
    flags.one("--lora-alpha", lora.alpha);
    flags.list("--lora-targets", &lora.targets);
    flags.list("--lora-modules-to-save", &lora.modules_to_save);
    flags.switch("--lora-use-rslora", lora.use_rslora);
    flags.0
}

#[derive(Default)]
struct Builder(Flags);

impl Builder {
    fn add_objective(&mut self, settings: &ObjectiveSettings) {
        match settings.objective {
            ObjectiveKind::Sft => return,
            ObjectiveKind::Dpo => self.one("--dpo-beta", settings.dpo_beta),
            ObjectiveKind::Grpo => {
                self.list("--reward-field", &settings.reward_field);
                self.one("--grpo-group-size", settings.grpo_group_size);
                self.one("--grpo-kl-beta", settings.grpo_kl_beta);
                self.one("--grpo-iterations", settings.grpo_iterations);
                self.one("--grpo-epsilon", settings.grpo_epsilon);
                self.one("--max-new-tokens", settings.max_new_tokens);
                self.one("--temperature", settings.temperature);
            }
        }
        self.choice("--objective", settings.objective);
    }

    fn one(&mut self, flag: &str, value: impl ToString) {
        self.list(flag, [value]);
    }

    fn choice(&mut self, flag: &str, value: impl ValueEnum) {
        self.list(flag, value.to_possible_value().map(|value| value.get_name().to_owned()));
    }

    fn list(&mut self, flag: &str, values: impl IntoIterator<Item = impl ToString>) {
        let values: Vec<String> = values.into_iter().map(|value| value.to_string()).collect();
        if !values.is_empty() {
            self.0.insert(flag.to_owned(), values);
        }
    }

    fn switch(&mut self, flag: &str, is_on: bool) {
        if is_on {
            self.0.insert(flag.to_owned(), Vec::new());
        }
    }
}

/// A flag whose value differs between two commands.
pub(super) struct Change {
    pub flag: String,
    /// `None` if it was not given.
    pub was: Option<Vec<String>>,
    pub now: Option<Vec<String>>,
}

impl Change {
    /// Whether it only says where files lie.
    pub fn is_of_paths(&self) -> bool {
        DATA_PATHS.contains(&self.flag.as_str())
    }

    pub fn changes_learning(&self) -> bool {
        !self.is_of_paths() && !PREFERENCES.contains(&self.flag.as_str())
    }
}

impl std::fmt::Display for Change {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let is_switch = [&self.was, &self.now].into_iter().flatten().any(Vec::is_empty);
        let spell = |values: &Option<Vec<String>>| match values.as_deref() {
            None if is_switch => "off".to_owned(),
            None => "not given".to_owned(),
            Some([]) => "on".to_owned(),
            Some(values) if values.len() > 8 => format!("{} and {} more", values[..6].join(" "), values.len() - 6),
            Some(values) => values.join(" "),
        };
        write!(f, "{} was {}, and is now {}", self.flag, spell(&self.was), spell(&self.now))
    }
}

pub(super) fn changes(was: &Flags, now: &Flags) -> Vec<Change> {
    let all = was.keys().chain(now.keys().filter(|flag| !was.contains_key(*flag)));
    let change =
        |flag: &String| Change { flag: flag.clone(), was: was.get(flag).cloned(), now: now.get(flag).cloned() };
    all.map(change).filter(|change| change.was != change.now).collect()
}

/// What the ranks of one job must have alike. Their paths may differ.
pub(super) fn shared(flags: &Flags) -> impl Iterator<Item = (String, String)> {
    let shared = flags.iter().filter(|(flag, _)| !DATA_PATHS.contains(&flag.as_str()));
    shared.map(|(flag, values)| (flag.clone(), if values.is_empty() { "on".to_owned() } else { values.join(" ") }))
}

/// `flags` of a run that was started in `folder`, for a resume in the current folder. A path stays as it is only if its
/// file is no longer there, as after the whole project was moved.
pub(super) fn seen_from_here(flags: &Flags, folder: &str) -> Flags {
    let mut flags = flags.clone();
    if files::absolute(Path::new(".")) == folder {
        return flags;
    }
    for (_, words) in flags.iter_mut().filter(|(flag, _)| DATA_PATHS.contains(&flag.as_str())) {
        let is_blend = blend_weights(&Vec::from_iter(words.iter().map(PathBuf::from))).is_some();
        for word in words.iter_mut().skip(usize::from(is_blend)).step_by(1 + usize::from(is_blend)) {
            let there = Path::new(folder).join(&*word);
            // Megatron's datasets go by what their two files start with.
            if there.exists() || Path::new(&format!("{}.idx", there.display())).exists() {
                *word = there.display().to_string();
            }
        }
    }
    flags
}
