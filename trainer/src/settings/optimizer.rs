//! Flags about the optimizer and its learning rate.

use super::heading;
use super::values::{count, fraction, not_negative, positive};

/// Which optimizer runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum OptimizerKind {
    /// AdamW
    #[value(alias = "adamw")]
    Adam,
    /// Stochastic gradient descent with momentum
    Sgd,
    /// Muon on the blocks' matrices, and AdamW on the rest, at the same rate
    Muon,
}

/// The type of an optimizer's moments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum StateType {
    /// 4 bytes each
    Fp32,
    /// 2 bytes each, rounded stochastically
    Bf16,
}

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum DecayStyle {
    /// Not at all
    Constant,
    /// In a straight line
    Linear,
    /// Along half a cosine
    Cosine,
    /// Not until the last --lr-wsd-decay-iters steps of the decay
    #[value(name = "WSD", alias = "wsd")]
    Wsd,
}

/// How it then falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
#[allow(missing_docs)]
pub enum WsdDecayStyle {
    Exponential,
    Linear,
    Cosine,
    #[value(name = "minus_sqrt")]
    MinusSqrt,
}

/// How weights change.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Learning rate")]
pub struct OptimizerSettings {
    /// The highest learning rate [default: 2e-5 to fine-tune, 2e-4 with LoRA, 3e-4 from scratch; a twentieth of the first two under DPO and GRPO]
    #[arg(long, value_parser = not_negative)]
    pub lr: Option<f64>,

    /// The learning rate at the end of the decay
    #[arg(long, value_name = "LR", default_value_t = 0.0, value_parser = not_negative)]
    pub min_lr: f64,

    /// Steps in which the rate rises linearly [default: 0]
    #[arg(long, value_name = "STEPS")]
    pub lr_warmup_iters: Option<u64>,

    /// The warm-up in samples
    #[arg(long, value_name = "SAMPLES", conflicts_with_all = ["lr_warmup_iters", "lr_warmup_fraction"])]
    pub lr_warmup_samples: Option<u64>,

    /// The warm-up as a share of the decay's steps
    #[arg(long, value_name = "SHARE", value_parser = fraction, conflicts_with = "lr_warmup_iters")]
    pub lr_warmup_fraction: Option<f64>,

    /// How the rate falls after the warm-up
    #[arg(long, value_name = "STYLE", default_value = "linear")]
    pub lr_decay_style: DecayStyle,

    /// The step at which the decay ends [default: the last one]
    #[arg(long, value_name = "STEP", value_parser = count)]
    pub lr_decay_iters: Option<usize>,

    /// The same in samples
    #[arg(long, value_name = "SAMPLES", conflicts_with = "lr_decay_iters")]
    pub lr_decay_samples: Option<u64>,

    /// Under WSD, the steps before that in which the rate falls
    #[arg(long, value_name = "STEPS", value_parser = count)]
    pub lr_wsd_decay_iters: Option<usize>,

    /// The same in samples
    #[arg(long, value_name = "SAMPLES", conflicts_with = "lr_wsd_decay_iters")]
    pub lr_wsd_decay_samples: Option<u64>,

    /// How it falls in them
    #[arg(long, value_name = "STYLE", default_value = "exponential")]
    pub lr_wsd_decay_style: WsdDecayStyle,

    /// The highest learning rate of the embedding and the head [default: --lr]
    #[arg(long, value_name = "LR", value_parser = not_negative)]
    pub decoupled_lr: Option<f64>,

    /// Their rate at the end of the decay [default: --min-lr]
    #[arg(long, value_name = "LR", value_parser = not_negative)]
    pub decoupled_min_lr: Option<f64>,

    /// Which optimizer runs
    #[arg(long, help_heading = heading::OPTIMIZER, default_value = "adam")]
    pub optimizer: OptimizerKind,

    /// The type of its moments
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "TYPE", default_value = "fp32")]
    pub optimizer_state_dtype: StateType,

    /// Weight decay, on tensors of two or more dimensions
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "DECAY", default_value_t = 0.1, default_value_if("defaults_of", "megatron", "0.01"), value_parser = not_negative)]
    pub weight_decay: f64,

    /// The largest gradient norm; 0 turns clipping off
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "NORM", default_value_t = 1.0, value_parser = not_negative)]
    pub clip_grad: f64,

    /// How slowly Adam's mean of gradients moves
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "BETA", default_value_t = 0.9, value_parser = fraction)]
    pub adam_beta1: f64,

    /// How slowly Adam's mean of squared gradients moves
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "BETA", default_value_t = 0.95, default_value_if("defaults_of", "megatron", "0.999"), value_parser = fraction)]
    pub adam_beta2: f64,

    /// What Adam adds to its denominator
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "EPS", default_value = "1e-8", value_parser = positive)]
    pub adam_eps: f64,

    /// The momentum of SGD
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "MOMENTUM", default_value_t = 0.9, value_parser = fraction)]
    pub sgd_momentum: f64,

    /// The momentum of Muon
    #[arg(long, help_heading = heading::OPTIMIZER, value_name = "MOMENTUM", default_value_t = 0.95, value_parser = fraction)]
    pub muon_momentum: f64,
}
