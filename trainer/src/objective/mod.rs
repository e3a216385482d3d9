//! What a run learns from. An objective owns its loss, its metrics and any further engine, and the loop knows only that.

mod answer;
mod completions;
mod cross_entropy;
mod dpo;
mod grpo;
mod reference;
mod reward_command;
mod sizes;

use flatshard_collectives::World;
use flatshard_data::StepData;
use flatshard_data::model::ModelFiles;
use flatshard_fsdp::{Fsdp, Report};
use flatshard_kernels::{Error, Result};
use flatshard_models::LanguageModel;

pub(crate) use self::grpo::check_answers;
use self::reference::ReferenceModel;
pub(crate) use self::reference::ReferenceWeights;
pub(crate) use self::sizes::{FEWEST_AT_ONCE, MOST_AT_ONCE};
use crate::Job;
use crate::settings::ObjectiveKind;

/// The model that trains.
pub(crate) struct Policy<'a> {
    pub fsdp: &'a mut Fsdp,
    pub model: &'a LanguageModel,
    pub job: &'a Job,
}

/// What a step did, on all ranks together.
#[derive(Clone, Debug)]
pub(crate) struct StepOutcome {
    pub report: Report,
    /// Without padding.
    pub tokens: u64,
    /// Those that count in the loss.
    pub counted_tokens: u64,
    pub flops_per_token: f64,
    pub metrics: Vec<Metric>,
}

/// One of an objective's own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Metric {
    pub key: &'static str,
    pub value: f64,
    /// Whether a step's line has it too.
    pub is_shown: bool,
}

/// Over some of an evaluation's samples.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sums {
    pub loss: f64,
    /// DPO's pairs that are ranked rightly, or GRPO's rewards.
    pub score: f64,
    /// What those two are divided by: tokens, pairs or samples.
    pub count: u64,
}

/// An end that all ranks come to alike, before any update and with their engines whole. So the run can still save.
pub(crate) struct Halt(pub Error);

/// Its methods are collective.
pub(crate) trait Objective: Send {
    /// Takes step `number`.
    fn step(&mut self, policy: Policy, data: &StepData, number: u64) -> Result<Result<StepOutcome, Halt>>;

    fn evaluate(&mut self, policy: Policy, data: &StepData) -> Result<Result<Sums, Halt>>;

    /// Loads any frozen model of its own.
    fn load_reference(&mut self, _: &ReferenceWeights) -> Result<()> {
        Ok(())
    }
}

/// That of `job`, whose model is on `fsdp`. `world` has the ranks that really run. Collective.
pub(crate) fn new(
    job: &Job,
    files: &ModelFiles,
    fsdp: &Fsdp,
    world: &World,
    reference_seed: u64,
) -> Result<Box<dyn Objective>> {
    let reference = ReferenceModel::new(job, fsdp, reference_seed)?;
    Ok(match job.objective() {
        ObjectiveKind::Sft => Box::new(cross_entropy::CrossEntropy),
        ObjectiveKind::Dpo => Box::new(dpo::Preferences { reference }),
        ObjectiveKind::Grpo => Box::new(grpo::Rewards::new(job, files, world, reference)?),
    })
}
