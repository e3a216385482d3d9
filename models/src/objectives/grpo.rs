//! Group relative policy optimisation.

use flatshard_collectives::internal::{WorldAgreement, WorldExchange};
use flatshard_fsdp::generation::FsdpGeneration;
use flatshard_fsdp::{Fsdp, Report};
use flatshard_kernels::{Result, ensure};

use super::rollouts::{Rollouts, cut};
use super::{Reference, Sum, check_has_no_dropout};
use crate::model::hash_of;
use crate::{Completion, LanguageModel, Prompt, Sampling};

/// Added to a group's standard deviation.
const DEVIATION_EPS: f64 = 1e-4;
/// A sample that training finds so many times likelier than generation did is left out.
const MOST_IMPORTANCE: f64 = 3.0;
/// A GPU's matmuls work in whole tiles anyway, and cuBLASLt plans each new shape.
const GPU_TILE_ROWS: usize = 128;

/// TRL's default loss, which it calls `dapo`. It is the mean over all completions' tokens of
/// `-w · min(ρA, clip(ρ)A) + β(eᵈ - d - 1)`.
///
/// | term | is |
/// |---|---|
/// | A | the sample's reward less its group's mean, over the group's standard deviation plus 10⁻⁴ |
/// | ρ | the token's probability, over what it was before the first update on these samples |
/// | w | the sample's probability then, over that in generation; 0 if that passes 3 |
/// | d | the token's log-probability under the reference, less that under the model |
#[derive(Clone, Copy, Debug)]
pub struct Grpo {
    kl_beta: f64,
    epsilon: f64,
    iterations: usize,
}

/// What a step found, on all ranks together.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct GrpoReport {
    /// The engine's, of the step's last update.
    pub report: Report,
    /// The mean reward.
    pub reward: f64,
    /// The largest difference between a token's log-probability in generation and in training, before any update on it.
    pub logprob_gap: f64,
    /// The mean of `eᵈ - d - 1` then, if there is a reference.
    pub kl: Option<f64>,
}

impl Default for Grpo {
    fn default() -> Self {
        Self { kl_beta: 0.0, epsilon: 0.2, iterations: 1 }
    }
}

impl Grpo {
    /// With no KL term, ρ clipped to 0.8 and 1.2, and one update a step.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets β, which then needs a reference.
    #[must_use]
    pub fn kl_beta(self, kl_beta: f64) -> Self {
        Self { kl_beta, ..self }
    }

    /// Clips ρ to 1 plus or minus this.
    #[must_use]
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Makes so many updates on one set of samples. They count as one step.
    #[must_use]
    pub fn iterations(self, iterations: usize) -> Self {
        Self { iterations, ..self }
    }

    /// Samples a group for each prompt, has `reward` judge each sample, and [updates](Self::update) the model. `reward`
    /// gets the index of the prompt, and runs on one rank for each sample. Every rank gives all prompts. Collective.
    pub fn step(
        self,
        fsdp: &mut Fsdp,
        model: &LanguageModel,
        reference: Option<Reference>,
        prompts: &[Prompt],
        sampling: &Sampling,
        mut reward: impl FnMut(usize, &Completion) -> Result<f64>,
    ) -> Result<GrpoReport> {
        ensure!(
            sampling.temperature == 1.0,
            "GRPO must train at the temperature that it samples at; give that to `ModelOptions::temperature`, and leave the sampling's at 1"
        );
        let completions = model.generate(fsdp, prompts, sampling)?;
        let world = fsdp.world();
        let own = completions.iter().enumerate().skip(world.rank()).step_by(world.size());
        let busy = world.busy("computing rewards");
        let own: Result<Vec<f64>> =
            own.map(|(index, one)| reward(index / sampling.num_return_sequences, one)).collect();
        drop(busy);
        let rewards: Vec<f64> = world.reduce("the rewards", &world.all_or_error("computing rewards", own)?, |all| {
            (0..completions.len()).map(|index| all[index % all.len()][index / all.len()]).collect()
        })?;
        self.update(fsdp, model, reference, prompts, &completions, &rewards)
    }

    /// Takes a training step on equally many `completions` for each prompt, in the order of
    /// [`LanguageModel::generate`]. Every rank gives all, and works on its share. Collective.
    pub fn update(
        self,
        fsdp: &mut Fsdp,
        model: &LanguageModel,
        reference: Option<Reference>,
        prompts: &[Prompt],
        completions: &[Completion],
        rewards: &[f64],
    ) -> Result<GrpoReport> {
        let tokens = Vec::from_iter(completions.iter().map(|completion| &completion.tokens));
        let given = hash_of(&(prompts, tokens, Vec::from_iter(rewards.iter().map(|reward| reward.to_bits()))));
        fsdp.world().agree("what GRPO trains on", &[("the samples and rewards".to_owned(), given.to_string())])?;
        self.check(model, reference.is_some())?;
        let group = check_samples(model, prompts, completions, rewards)?;
        let advantages = Vec::from_iter(rewards.chunks(group).flat_map(advantages));
        let rollouts = own_rollouts(fsdp, model, prompts, completions, group);
        let batches = Vec::from_iter(rollouts.iter().map(Rollouts::batch));
        let frozen = reference.map(|reference| reference.log_probabilities(fsdp, model, &batches)).transpose()?;
        let mut samples = Samples { completions, advantages, rollouts, frozen, before_updates: Vec::new() };

        let mut report = self.update_once(fsdp, model, &mut samples)?;
        for _ in 1..self.iterations {
            fsdp.continue_step();
            report = self.update_once(fsdp, model, &mut samples)?;
        }
        let reward = rewards.iter().sum::<f64>() / rewards.len().max(1) as f64;
        samples.report(fsdp, report, reward)
    }

    fn update_once(self, fsdp: &mut Fsdp, model: &LanguageModel, samples: &mut Samples) -> Result<Report> {
        let mut step = fsdp.step(samples.rollouts.len())?;
        for (number, rollouts) in samples.rollouts.iter().enumerate() {
            let batch = rollouts.batch();
            let mut pass = step.micro_batch()?;
            let now = model.log_probabilities(&mut pass, batch)?;
            if samples.before_updates.len() == number {
                samples.before_updates.push(now.clone());
            }
            let old = &samples.before_updates[number];
            let mut losses = vec![0.0; now.len()];
            let mut gradients = vec![0.0; now.len()];
            for (index, rows) in &rollouts.completions {
                let weight = importance(&old[rows.clone()], &samples.completions[*index]);
                let advantage = weight * samples.advantages[*index];
                for row in rows.clone() {
                    let frozen = samples.frozen.as_ref().map(|frozen| frozen[number][row]);
                    (losses[row], gradients[row]) = self.loss_and_gradient(now[row], old[row], frozen, advantage);
                }
            }
            pass.add_host_loss(&losses);
            model.backward_with_balance(&mut pass, batch, &gradients, rollouts.counted())?;
        }
        step.finish(samples.rollouts.iter().map(|rollouts| rollouts.counted() as u64).sum())
    }

    fn check(self, model: &LanguageModel, has_reference: bool) -> Result<()> {
        let Self { kl_beta, epsilon, iterations } = self;
        ensure!(kl_beta.is_finite() && kl_beta >= 0.0, "GRPO's beta must be at least 0, not {kl_beta}");
        ensure!(kl_beta == 0.0 || has_reference, "GRPO's KL term needs a reference");
        ensure!(epsilon >= 0.0 && iterations > 0, "GRPO needs an epsilon of at least 0, and at least one iteration");
        check_has_no_dropout(model)
    }

    /// Of one token, by its log-probability `now`.
    fn loss_and_gradient(self, now: f32, old: f32, frozen: Option<f32>, advantage: f64) -> (f64, f32) {
        let ratio = (f64::from(now) - f64::from(old)).exp();
        let clipped = ratio.clamp(1.0 - self.epsilon, 1.0 + self.epsilon);
        let is_clipped = clipped * advantage < ratio * advantage;
        let gain = advantage * if is_clipped { clipped } else { ratio };
        let (kl, kl_gradient) = frozen.map_or((0.0, 0.0), |frozen| kl_and_gradient(now, frozen));
        let gradient = self.kl_beta * kl_gradient - if is_clipped { 0.0 } else { gain };
        (self.kl_beta * kl - gain, gradient as f32)
    }
}

/// What a step's updates train on.
struct Samples<'a> {
    /// Those of all ranks.
    completions: &'a [Completion],
    /// One for each of those.
    advantages: Vec<f64>,
    /// This rank's micro-batches.
    rollouts: Vec<Rollouts>,
    /// By micro-batch and row: the reference's log-probabilities.
    frozen: Option<Vec<Vec<f32>>>,
    /// The same for the model, as the first update found them.
    before_updates: Vec<Vec<f32>>,
}

impl Samples<'_> {
    /// Collective.
    fn report(&self, fsdp: &Fsdp, report: Report, reward: f64) -> Result<GrpoReport> {
        let mut gap = 0.0f64;
        let mut kl_sum = Sum::default();
        for (number, (rollouts, old)) in self.rollouts.iter().zip(&self.before_updates).enumerate() {
            for (index, rows) in &rollouts.completions {
                for (row, &sampled) in rows.clone().zip(&self.completions[*index].log_probabilities) {
                    gap = gap.max((f64::from(old[row]) - f64::from(sampled)).abs());
                    if let Some(frozen) = &self.frozen {
                        kl_sum.add(kl_and_gradient(old[row], frozen[number][row]).0);
                    }
                }
            }
        }
        let largest = |all: Vec<f64>| all.into_iter().fold(0.0, f64::max);
        let logprob_gap = fsdp.world().reduce("the gap in log-probabilities", &gap, largest)?;
        let kl = match self.frozen {
            Some(_) => Some(kl_sum.total(fsdp)? / report.tokens().max(1) as f64),
            None => None,
        };
        Ok(GrpoReport { report, reward, logprob_gap, kl })
    }
}

fn kl_and_gradient(own: f32, frozen: f32) -> (f64, f64) {
    let difference = f64::from(frozen) - f64::from(own);
    (difference.exp_m1() - difference, -difference.exp_m1())
}

/// What corrects for a sampler whose log-probabilities are not quite those of training.
fn importance(trained: &[f32], sampled: &Completion) -> f64 {
    let differences =
        trained.iter().zip(&sampled.log_probabilities).map(|(&own, &other)| f64::from(own) - f64::from(other));
    let ratio = differences.sum::<f64>().exp();
    if ratio > MOST_IMPORTANCE { 0.0 } else { ratio }
}

fn advantages(rewards: &[f64]) -> impl Iterator<Item = f64> {
    let count = rewards.len() as f64;
    // From the first, so that equal rewards give exact zeros.
    let mean = rewards[0] + rewards.iter().map(|reward| reward - rewards[0]).sum::<f64>() / count;
    let variance = rewards.iter().map(|reward| (reward - mean).powi(2)).sum::<f64>() / (count - 1.0);
    rewards.iter().map(move |reward| (reward - mean) / (variance.sqrt() + DEVIATION_EPS))
}

/// Returns the size of a group.
fn check_samples(
    model: &LanguageModel,
    prompts: &[Prompt],
    completions: &[Completion],
    rewards: &[f64],
) -> Result<usize> {
    let count = completions.len();
    let group = count.checked_div(prompts.len()).unwrap_or(2);
    ensure!(
        group >= 2 && count == group * prompts.len() && count == rewards.len(),
        "{} prompts have {count} completions and {} rewards; each needs equally many of both, and at least 2",
        prompts.len(),
        rewards.len()
    );
    let seq_length = model.options.seq_length();
    for (index, (completion, reward)) in completions.iter().zip(rewards).enumerate() {
        let prompt = prompts[index / group].tokens.len();
        let new = completion.tokens.len();
        ensure!((*reward as f32).is_finite(), "the reward of completion {index} is {reward}");
        ensure!(
            prompt > 0 && new > 0 && prompt + new <= seq_length + 1 && new == completion.log_probabilities.len(),
            "completion {index} has {new} tokens after {prompt}; both need one at least, a log-probability for each new \
             one, and room in the model's {seq_length}"
        );
    }
    Ok(group)
}

fn own_rollouts(
    fsdp: &Fsdp,
    model: &LanguageModel,
    prompts: &[Prompt],
    completions: &[Completion],
    group: usize,
) -> Vec<Rollouts> {
    let mesh = fsdp.mesh();
    let ranks = mesh.data_parallel_size();
    let capacity = model.options.tokens();
    let length = |(index, one): (usize, &Completion)| prompts[index / group].tokens.len() + one.tokens.len() - 1;
    let lengths = Vec::from_iter(completions.iter().enumerate().map(length));
    let has_balance_loss = model.config().experts().is_some_and(|experts| experts.balance_loss > 0.0);
    let runs = cut(&lengths, capacity, if fsdp.is_deterministic() || has_balance_loss { 1 } else { ranks });
    let mut own = Vec::new();
    for run in runs.into_iter().skip(mesh.data_parallel_rank()).step_by(ranks) {
        let mut rollouts = Rollouts::default();
        for index in run {
            rollouts.push(index, &prompts[index / group], &completions[index]);
        }
        rollouts.pad(if fsdp.device().is_cuda() { GPU_TILE_ROWS } else { 1 }, capacity);
        own.push(rollouts);
    }
    own
}
