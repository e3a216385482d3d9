//! Flags about what a run learns from.

use std::path::PathBuf;

use flatshard_data::RecordKind;
use flatshard_kernels::{Result, ensure};

use super::Settings;
use super::values::{count, not_negative, positive};

/// A run's loss.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum ObjectiveKind {
    /// Cross-entropy on text, chats or completions
    #[default]
    Sft,
    /// Direct preference optimisation, on records with prompt, chosen and rejected
    Dpo,
    /// Group relative policy optimisation, on records with a prompt
    Grpo,
}

impl ObjectiveKind {
    /// As the flag spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sft => "sft",
            Self::Dpo => "dpo",
            Self::Grpo => "grpo",
        }
    }

    /// What its batch sizes count.
    pub fn unit(self) -> &'static str {
        match self {
            Self::Sft => "sample",
            Self::Dpo => "pair",
            Self::Grpo => "prompt",
        }
    }

    pub(crate) fn records(self) -> RecordKind {
        match self {
            Self::Sft => RecordKind::Text,
            Self::Dpo => RecordKind::Pairs,
            Self::Grpo => RecordKind::Prompts,
        }
    }
}

/// The objective, and the settings of each.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "DPO and GRPO")]
pub struct ObjectiveSettings {
    /// The loss; batch sizes count pairs under dpo, and prompts under grpo
    #[arg(long, default_value = "sft")]
    pub objective: ObjectiveKind,

    /// How closely DPO holds the model to its reference
    #[arg(long, value_name = "BETA", default_value_t = 0.1, value_parser = positive)]
    pub dpo_beta: f64,

    /// Started once through `sh -c`; it reads a line of JSON for each sample, and answers each with a number on a line
    #[arg(long, value_name = "CMD")]
    pub reward_command: Option<String>,

    /// Reward 1 if a sample's final answer equals this field of its record, and else 0
    #[arg(long, value_name = "FIELD", conflicts_with = "reward_command")]
    pub reward_field: Option<String>,

    /// How long the reward command may take for one answer
    #[arg(long, value_name = "SECONDS", default_value_t = 300.0, value_parser = positive)]
    pub reward_timeout: f64,

    /// Samples for each prompt
    #[arg(long, alias = "num-generations", value_name = "SAMPLES", default_value_t = 8, value_parser = clap::value_parser!(u16).range(1..))]
    pub grpo_group_size: u16,

    /// The weight of the KL term, which holds the model to its reference
    #[arg(long, value_name = "BETA", default_value_t = 0.0, value_parser = not_negative)]
    pub grpo_kl_beta: f64,

    /// Updates that a step makes on its samples
    #[arg(long, alias = "num-iterations", value_name = "UPDATES", default_value_t = 1, value_parser = count)]
    pub grpo_iterations: usize,

    /// Later updates of a step clip a token's ratio of probabilities to 1 plus or minus this
    #[arg(long, value_name = "EPSILON", default_value_t = 0.2, value_parser = not_negative)]
    pub grpo_epsilon: f64,

    /// The most tokens of a completion
    #[arg(long, alias = "max-completion-length", value_name = "TOKENS", default_value_t = 256, value_parser = count)]
    pub max_new_tokens: usize,

    /// GRPO samples and trains at this temperature; in `eval`, 0 takes the likeliest tokens
    #[arg(long, default_value_t = 1.0, value_parser = not_negative)]
    pub temperature: f64,

    /// Samples that a rank generates at once [default: its share of a step, up to 256 and as far as memory goes]
    #[arg(long, value_name = "SAMPLES", value_parser = count)]
    pub samples_at_once: Option<usize>,

    /// Append a line of JSON for each sample, with its prompt, completion and reward
    #[arg(long, value_name = "FILE")]
    pub completions: Option<PathBuf>,
}

const GRPO_FLAGS: [&str; 11] = [
    "--reward-command",
    "--reward-field",
    "--reward-timeout",
    "--grpo-group-size",
    "--grpo-kl-beta",
    "--grpo-iterations",
    "--grpo-epsilon",
    "--max-new-tokens",
    "--temperature",
    "--samples-at-once",
    "--completions",
];

impl Settings {
    /// Refuses the flags of one objective under another, where they would do nothing.
    pub(crate) fn check_objective_flags(&self) -> Result<()> {
        for (owner, flags) in [(ObjectiveKind::Dpo, &["--dpo-beta"][..]), (ObjectiveKind::Grpo, &GRPO_FLAGS)] {
            let given = self.given.among(flags);
            ensure!(
                given.is_empty() || self.objective.objective == owner,
                "{} would do nothing without --objective {}",
                given.join(" and "),
                owner.name()
            );
        }
        Ok(())
    }
}
