//! The flags of `flatshard train`, in the groups that `--help` shows. They carry Megatron's names where it has one.

mod checkpoint;
mod engine;
mod given;
pub mod heading;
mod lora;
mod objective;
mod optimizer;
pub mod size;
mod unused;
pub(crate) mod values;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::sync::LazyLock;

use flatshard_data::model::ModelSource;
pub use flatshard_data::settings::{DataSettings, ModelSettings, TokenizerSettings};
use flatshard_kernels::Result;

pub use self::checkpoint::CheckpointSettings;
pub use self::engine::{DeviceChoice, EngineSettings};
pub(crate) use self::given::Flags;
use self::given::Given;
pub use self::given::excludes;
pub use self::lora::LoraSettings;
pub use self::objective::{ObjectiveKind, ObjectiveSettings};
pub use self::optimizer::{DecayStyle, OptimizerKind, OptimizerSettings, StateType, WsdDecayStyle};
use self::values::{count, positive, probability, steps};

/// Everything that a user can say about a run.
#[derive(Clone, Debug, clap::Args)]
#[command(mut_args(heading::move_validation_data))]
pub struct Settings {
    // First, since each field takes its values away as it is parsed.
    #[command(flatten)]
    given: Given,
    /// The model and its tokenizer.
    #[command(flatten)]
    pub model: ModelSettings,
    /// Adapters on it.
    #[command(flatten)]
    pub lora: LoraSettings,
    /// What to train on.
    #[command(flatten)]
    pub data: DataSettings,
    /// How much to train.
    #[command(flatten)]
    pub run: RunSettings,
    /// How weights change.
    #[command(flatten)]
    pub optimizer: OptimizerSettings,
    /// What it learns from the data.
    #[command(flatten)]
    pub objective: ObjectiveSettings,
    /// Saving, stopping and resuming.
    #[command(flatten)]
    pub checkpoint: CheckpointSettings,
    /// What is reported.
    #[command(flatten)]
    pub logging: LoggingSettings,
    /// Where and how the work is done.
    #[command(flatten)]
    pub engine: EngineSettings,
}

impl Settings {
    /// Whether the run keeps checkpoints. Unasked, only one on the user's own data does.
    pub fn saves(&self) -> bool {
        let is_real_work = !self.data.data_path.is_empty() && self.engine.pretend_world.is_none();
        !self.checkpoint.no_save && (is_real_work || self.checkpoint.asks_to_save())
    }

    /// Finds a new run's model, and reads its small files.
    pub fn open_model(&self) -> Result<ModelSource> {
        ModelSettings { tokenizer: self.tokenizer(), ..self.model.clone() }.open()
    }

    /// What replaces the tokenizer of a new run's model.
    pub(crate) fn tokenizer(&self) -> TokenizerSettings {
        self.model.tokenizer.or_of_adapter(self.lora.adapter.as_deref())
    }

    /// The global batch, unless it is left to the default.
    pub(crate) fn given_batch_size(&self) -> Option<usize> {
        self.run.global_batch_size.or(self.run.step_batch_size_schedule.last().map(|&(_, size)| size))
    }

    /// The samples of the whole run, as Megatron counts them.
    pub(crate) fn planned_samples(&self) -> Option<u64> {
        let in_steps =
            self.run.train_iters.zip(self.given_batch_size()).map(|(steps, size)| steps as u64 * size as u64);
        self.run.train_samples.or(in_steps)
    }

    /// Whether the user gave the flag of this long name, or one that excludes it.
    pub(crate) fn is_given(&self, flag: &str) -> bool {
        // The planner asks thousands of times.
        static COMMAND: LazyLock<clap::Command> = LazyLock::new(given::command::<Settings>);
        self.given.overrides(&COMMAND, flag)
    }

    /// The command line with only the flags of these ids.
    pub(crate) fn only(&self, ids: &[&str]) -> flatshard_kernels::Result<Self> {
        self.given.only(ids).parse_over(&Flags::new())
    }

    /// The same command line, with `saved` in place of the defaults.
    pub(crate) fn with_defaults(&self, saved: &Flags) -> flatshard_kernels::Result<Self> {
        Ok(Self { given: self.given.clone(), ..self.given.parse_over(saved)? })
    }
}

/// How much to train.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Batch size and length of the run")]
pub struct RunSettings {
    /// Full samples that a rank computes at once, or as many shorter ones as fit their room [default: 1, or 4 for the built-in model; on GPUs, the fastest]
    #[arg(long, value_name = "SAMPLES", value_parser = count)]
    pub micro_batch_size: Option<usize>,

    /// Samples in a step, on all ranks together; need not divide evenly [default: 8, or one micro-batch a rank if more]
    #[arg(long, value_name = "SAMPLES", value_parser = count)]
    pub global_batch_size: Option<usize>,

    /// START INCREMENT SAMPLES: begin with steps of START samples, and grow to the global batch within SAMPLES
    #[arg(long, num_args = 1..=3, value_name = "N", value_parser = clap::value_parser!(u64).range(1..=1 << 53), conflicts_with = "step_batch_size_schedule")]
    pub rampup_batch_size: Vec<u64>,

    /// The samples in a step from so many tokens on, such as "0:16 2.4B:320"; the last is the global batch
    #[arg(long, value_name = "TOKENS:SAMPLES", num_args = 1.., value_delimiter = ' ', value_parser = values::batch_from)]
    pub step_batch_size_schedule: Vec<(u64, usize)>,

    /// Steps of the whole run [default: one epoch]
    #[arg(long, value_name = "STEPS", value_parser = count)]
    pub train_iters: Option<usize>,

    /// Passes over the data, which may be a fraction, instead of --train-iters
    #[arg(long, value_parser = positive, conflicts_with_all = ["train_iters", "mock_data"])]
    pub epochs: Option<f64>,

    /// Samples of the whole run, instead of --train-iters
    #[arg(long, value_name = "SAMPLES", value_parser = clap::value_parser!(u64).range(1..=1 << 53), conflicts_with_all = ["train_iters", "epochs"])]
    pub train_samples: Option<u64>,

    /// Pass over these steps' samples, and learn nothing from them, such as 57 or 57-60
    #[arg(long, value_name = "STEP", num_args = 0.., value_delimiter = ',', value_parser = steps)]
    pub iterations_to_skip: Vec<RangeInclusive<u64>>,

    /// Leave the parameters that match unchanged, such as 'embed_tokens', 'layers.0' or '*norm'
    #[arg(long, help_heading = heading::REGULARISATION, value_name = "PATTERN", num_args = 0..)]
    pub freeze: Vec<String>,

    /// Dropout on the embeddings and on each sublayer's output [default: the model's config]
    #[arg(long, help_heading = heading::REGULARISATION, value_name = "PROBABILITY", default_value_if("defaults_of", "megatron", "0.1"), value_parser = probability)]
    pub hidden_dropout: Option<f32>,

    /// Dropout on attention's probabilities [default: the model's config]
    #[arg(long, help_heading = heading::REGULARISATION, value_name = "PROBABILITY", default_value_if("defaults_of", "megatron", "0.1"), value_parser = probability)]
    pub attention_dropout: Option<f32>,

    /// The coefficient of a mixture's balance loss, which is Transformers' [default: the config's router_aux_loss_coef; to fine-tune, only if it has output_router_logits]
    #[arg(long, help_heading = heading::REGULARISATION, alias = "router-aux-loss-coef", value_name = "COEFFICIENT", value_parser = values::not_negative)]
    pub moe_aux_loss_coeff: Option<f64>,

    /// The coefficient of each router's z-loss, the mean square of its logits' logsumexp [default: 0]
    #[arg(long, help_heading = heading::REGULARISATION, value_name = "COEFFICIENT", value_parser = values::not_negative)]
    pub moe_z_loss_coeff: Option<f64>,

    /// Decides the initial weights, the order of the data and what dropout drops
    #[arg(long, help_heading = heading::REGULARISATION, default_value_t = 1234)]
    pub seed: u64,

    /// Megatron's model flags bring its defaults, which a resume's saved values replace like any others.
    #[arg(long, hide = true, value_parser = ["megatron"])]
    defaults_of: Option<String>,
}

/// What is reported.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Watching a run")]
pub struct LoggingSettings {
    /// Print a line every so many steps [default: 1, or 10 under the progress bar of a terminal]
    #[arg(long, value_name = "STEPS", value_parser = count)]
    pub log_interval: Option<usize>,

    /// Write one line of JSON for each step
    #[arg(long, value_name = "FILE")]
    pub metrics: Option<PathBuf>,

    /// Write the same metrics as TensorBoard events
    #[arg(long, value_name = "DIR")]
    pub tensorboard_dir: Option<PathBuf>,

    /// Write a timeline of every rank's streams for ui.perfetto.dev, and print where a step's time goes
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,

    /// How many steps the timeline holds; the first two are left out if there are enough others
    #[arg(long, value_name = "STEPS", default_value_t = 3, value_parser = count, requires = "trace")]
    pub trace_steps: usize,

    /// One device's peak TFLOP/s, for MFU [default: known for NVIDIA's data-centre GPUs]
    #[arg(long, value_name = "TFLOPS", value_parser = positive)]
    pub peak_tflops: Option<f64>,

    /// Evaluate every so many steps, besides after the last one; needs --split or --valid-data-path
    #[arg(long, help_heading = heading::VALIDATION, value_name = "STEPS", value_parser = count)]
    pub eval_interval: Option<usize>,

    /// The most global batches of validation data in one evaluation; 0 turns evaluation off
    #[arg(long, help_heading = heading::VALIDATION, value_name = "BATCHES", default_value_t = 100)]
    pub eval_iters: u32,
}
