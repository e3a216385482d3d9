//! `--objective grpo`. All ranks sample and train, and the first one judges.

use flatshard_collectives::World;
use flatshard_data::model::ModelFiles;
use flatshard_data::{Data, Dataset, PromptData, StepData, Tokenizer};
use flatshard_kernels::{Error, Result, ensure};
use flatshard_models::{Completion, Grpo, GrpoReport, Prompt, Sampling};
use serde_json::{Value, json};

use super::completions::CompletionsFile;
use super::reward_command::RewardCommand;
use super::{Halt, Metric, Objective, Policy, ReferenceModel, ReferenceWeights, StepOutcome, Sums, answer};
use crate::Job;
use crate::ranks::on_rank_zero;

pub(super) struct Rewards {
    /// The ranks that really run.
    world: World,
    reference: ReferenceModel,
    sampling: Sampling,
    judge: Judge,
    /// The steps so far in which no group had two different rewards, until there was one.
    steps_of_ties: Option<usize>,
}

/// So many of those at the start get a warning.
const TIES_TO_WARN_OF: usize = 5;

/// Completions, and their rewards.
type Judged = (Vec<Completion>, Vec<f64>);

/// What the first rank rewards samples with.
struct Judge {
    tokenizer: Tokenizer,
    command: Option<RewardCommand>,
    field: Option<String>,
    file: Option<CompletionsFile>,
}

impl Rewards {
    pub fn new(job: &Job, files: &ModelFiles, world: &World, reference: ReferenceModel) -> Result<Self> {
        let flags = &job.settings.objective;
        let tokenizer = Tokenizer::new(files).map_err(|error| error.context("rewards are for text"))?;
        let mut sampling = Sampling::new(flags.max_new_tokens);
        sampling.num_return_sequences = job.sequences_per_sample();
        sampling.seed = job.settings.run.seed;
        sampling.stop_tokens = tokenizer.stop_tokens().to_vec();
        // Any other is the model's own.
        sampling.temperature = if job.is_greedy() { 0.0 } else { 1.0 };

        let mut judge = Judge { tokenizer, command: None, field: flags.reward_field.clone(), file: None };
        if world.rank() == 0 {
            judge.file = flags.completions.as_deref().map(CompletionsFile::new).transpose()?;
            let start = |command| RewardCommand::start(command, flags.reward_timeout);
            judge.command = flags.reward_command.as_deref().map(start).transpose()?;
        }
        Ok(Self { world: world.clone(), reference, sampling, judge, steps_of_ties: Some(0) })
    }

    /// `step` is `None` in an evaluation.
    fn sample(&mut self, policy: &mut Policy, data: &StepData, step: Option<u64>) -> Result<Result<Judged, Halt>> {
        let completions = policy.model.generate(policy.fsdp, &prompts_of(data), &self.sampling)?;
        let judge = || Ok(self.judge.rewards(&data.prompts, &completions, step).map_err(|error| error.to_string()));
        Ok(match on_rank_zero(&self.world, "computing rewards", judge)? {
            Ok(rewards) => Ok((completions, rewards)),
            Err(cause) => Err(Halt(Error::invalid(cause))),
        })
    }
}

fn prompts_of(data: &StepData) -> Vec<Prompt<'_>> {
    data.prompts.iter().map(|prompt| Prompt::new(&prompt.tokens, prompt.position)).collect()
}

impl Objective for Rewards {
    fn step(&mut self, mut policy: Policy, data: &StepData, number: u64) -> Result<Result<StepOutcome, Halt>> {
        let (completions, rewards) = match self.sample(&mut policy, data, Some(number))? {
            Ok(judged) => judged,
            Err(halt) => return Ok(Err(halt)),
        };
        let Policy { fsdp, model, job } = policy;
        let flags = &job.settings.objective;
        let grpo =
            Grpo::new().kl_beta(flags.grpo_kl_beta).epsilon(flags.grpo_epsilon).iterations(flags.grpo_iterations);
        let reference = job.has_reference().then(|| self.reference.lend());
        let GrpoReport { report, reward, logprob_gap, kl, .. } =
            grpo.update(fsdp, model, reference, &prompts_of(data), &completions, &rewards)?;

        let mean = |sum: usize| sum as f64 / completions.len().max(1) as f64;
        let new_tokens: usize = completions.iter().map(|completion| completion.tokens.len()).sum();
        let of_prompts: usize = data.prompts.iter().map(|prompt| prompt.tokens.len() - 1).sum();
        let tokens = new_tokens + of_prompts * self.sampling.num_return_sequences;
        let length = (mean(tokens) as usize).max(1);
        let forward_passes = 1.0 + f64::from(job.has_reference());
        let truncated = completions.iter().filter(|completion| !completion.has_stopped).count();
        let are_tied = |group: &[f64]| group.iter().all(|&reward| reward == group[0]);
        let has_only_ties = rewards.chunks(self.sampling.num_return_sequences).all(are_tied);
        self.steps_of_ties = self.steps_of_ties.filter(|_| has_only_ties).map(|steps| steps + 1);
        if self.steps_of_ties == Some(TIES_TO_WARN_OF) && self.world.rank() == 0 {
            tracing::warn!(
                "for {TIES_TO_WARN_OF} steps all samples of each group had one reward, so the rewards taught nothing. \
                 {truncated} of this step's {} were cut short; see them with --completions",
                completions.len()
            );
        }
        let mut metrics = vec![
            Metric { key: "reward", value: reward, is_shown: true },
            Metric { key: "completion_length", value: mean(new_tokens), is_shown: true },
            Metric { key: "truncated_share", value: mean(truncated), is_shown: false },
            Metric { key: "logprob_gap", value: logprob_gap, is_shown: false },
        ];
        metrics.extend(kl.map(|value| Metric { key: "kl", value, is_shown: true }));
        Ok(Ok(StepOutcome {
            report,
            tokens: tokens as u64,
            counted_tokens: new_tokens as u64,
            flops_per_token: flags.grpo_iterations as f64 * job.training_flops_per_token(length)
                + forward_passes * job.forward_flops_per_token(length),
            metrics,
        }))
    }

    fn evaluate(&mut self, mut policy: Policy, data: &StepData) -> Result<Result<Sums, Halt>> {
        Ok(self.sample(&mut policy, data, None)?.map(|(_, rewards)| {
            let score: f64 = rewards.iter().sum();
            Sums { loss: -score, score, count: rewards.len() as u64 }
        }))
    }

    fn load_reference(&mut self, weights: &ReferenceWeights) -> Result<()> {
        self.reference.load(weights)
    }
}

impl Judge {
    fn rewards(&mut self, prompts: &[PromptData], completions: &[Completion], step: Option<u64>) -> Result<Vec<f64>> {
        let prompt_of = |index: usize| &prompts[index * prompts.len() / completions.len()];
        let text_of = |one: &Completion| self.tokenizer.decode(one.without_stop_token());
        let texts = completions.iter().map(text_of).collect::<Result<Vec<_>>>()?;
        let sample = |index: usize| {
            let json = &prompt_of(index).json;
            json!({ "prompt": json["prompt"], "completion": texts[index], "record": json["record"] })
        };
        let samples = 0..completions.len();
        let rewards = match (&mut self.command, &self.field) {
            (Some(command), _) => command
                .rewards(samples.clone().map(|index| sample(index).to_string()).collect(), |index| {
                    place_of(prompt_of(index))
                })?,
            (None, field) => {
                let field = field.as_deref().unwrap_or_default();
                let check = |index: usize| {
                    let prompt = prompt_of(index);
                    let expected = expected(&prompt.json, field).map_err(|error| error.context(place_of(prompt)))?;
                    Ok(f64::from(answer::is_right(&texts[index], &expected)))
                };
                samples.clone().map(check).collect::<Result<_>>()?
            }
        };
        if let Some(file) = &mut self.file {
            file.append(samples.map(|index| {
                let mut line = sample(index);
                line["reward"] = json!(rewards[index]);
                line["step"] = json!(step);
                line["tokens"] = json!(completions[index].tokens);
                line
            }));
        }
        Ok(rewards)
    }
}

fn place_of(prompt: &PromptData) -> String {
    let line = prompt.origin.line.map(|line| format!(", line {line}"));
    format!("{}{}", prompt.origin.file, line.unwrap_or_default())
}

/// Finds a record without an answer before the first step, and not when its turn comes. Collective.
pub(crate) fn check_answers(job: &Job, data: &Data, world: &World) -> Result<()> {
    let Some(field) = &job.settings.objective.reward_field else { return Ok(()) };
    ensure!(!job.settings.data.mock_data, "--mock-data has no answers for --reward-field; give --reward-command");
    let check = |data: &Dataset| data.check_prompts(|prompt| expected(prompt, field).map(drop));
    on_rank_zero(world, "checking the answers", || {
        check(&data.train)?;
        // What --split holds out lies in the same files.
        match &data.validation {
            Some(validation) if job.settings.data.split.is_none() => check(validation),
            _ => Ok(()),
        }
    })
}

/// The answer in the `field` of a prompt's record. A table's header is read in lower case.
fn expected(prompt: &Value, field: &str) -> Result<String> {
    let record = &prompt["record"];
    match record.get(field).or_else(|| record.get(field.to_lowercase())) {
        Some(Value::String(text)) if !text.trim().is_empty() => Ok(text.clone()),
        Some(value @ (Value::Number(_) | Value::Bool(_))) => Ok(value.to_string()),
        Some(other) => Err(Error::invalid(format_args!(
            "the field {field} of --reward-field is {:.40}, and must be a text or a number",
            other.to_string()
        ))),
        None => Err(Error::invalid(format_args!(
            "the record has no field {field} for --reward-field; its fields are {:?}",
            Vec::from_iter(record.as_object().into_iter().flat_map(|fields| fields.keys()).take(12))
        ))),
    }
}
