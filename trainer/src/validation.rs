//! The loss on validation data, for each source and for their blend.

use std::ops::Range;

use flatshard_data::{Dataset, Loader, Share, StepData};
use flatshard_kernels::Result;
use serde_json::{Value, json};

use crate::Job;
use crate::objective::Sums;
use crate::settings::ObjectiveKind;

/// The samples that an evaluation takes: the same ones each time, and none twice.
#[derive(Clone, Debug, Default)]
pub(crate) struct Validation {
    sources: Vec<ValidationSource>,
    batch_size: u64,
    objective: ObjectiveKind,
}

#[derive(Clone, Debug)]
struct ValidationSource {
    name: String,
    /// Its share of the blend's samples.
    weight: f64,
    data: Dataset,
    samples: u64,
}

/// The outcome of an evaluation.
#[derive(Clone, Debug)]
pub(crate) struct Losses {
    objective: ObjectiveKind,
    /// The mean loss of a token in the blend, as the training loss is. Under GRPO it is the mean reward, negated.
    pub loss: f64,
    /// DPO's accuracy, or that reward.
    pub score: f64,
    /// In the order of the flags.
    pub sources: Vec<SourceLoss>,
}

/// The outcome for one source.
#[derive(Clone, Debug)]
pub(crate) struct SourceLoss {
    /// Its path.
    pub name: String,
    /// The mean over its tokens.
    pub loss: f64,
    /// As for the blend.
    pub score: f64,
    /// How many counted: tokens, or the pairs or samples of another objective.
    pub tokens: u64,
    /// How many samples were evaluated.
    pub samples: u64,
    /// How many there are.
    pub all_samples: u64,
}

impl Validation {
    /// All of `data`, or each source's share of `batches` global batches if that is less.
    pub fn new(data: &Dataset, batches: u64, job: &Job) -> Self {
        let batch_size = job.global_batch_size() as u64;
        let most = batches.saturating_mul(batch_size);
        let sources = if batches > 0 { data.by_source() } else { Vec::new() };
        let total_weight: f64 = sources.iter().map(|&(_, weight, _)| weight as f64).sum();
        let takes_all = data.samples() <= most;
        let source = |(name, weight, data): (String, u64, Dataset)| {
            let weight = weight as f64 / total_weight;
            let share = if takes_all { u64::MAX } else { ((most as f64 * weight).round() as u64).max(1) };
            ValidationSource { name, weight, samples: data.samples().min(share), data }
        };
        Self { sources: sources.into_iter().map(source).collect(), batch_size, objective: job.objective() }
    }

    pub fn samples(&self) -> u64 {
        self.sources.iter().map(|source| source.samples).sum()
    }

    /// Has `pass` sum the loss and the tokens of one global batch at a time, so that it needs no more memory than a step.
    /// `pass` may cut the evaluation short, for a reason of its own.
    pub fn run<Stop>(
        &self,
        share: Share,
        mut pass: impl FnMut(Result<StepData>) -> Result<Result<Sums, Stop>>,
    ) -> Result<Result<Losses, Stop>> {
        let mut sources = Vec::new();
        // What an average sample of the blend has.
        let mut mean_loss = 0.0;
        let mut mean_score = 0.0;
        let mut mean_tokens = 0.0;
        for source in &self.sources {
            let batches = batches(source.samples, self.batch_size);
            let loader = Loader::start(source.data.clone(), share, batches.clone())?;
            let mut loss = 0.0;
            let mut score = 0.0;
            let mut tokens = 0;
            for _ in batches {
                match pass(loader.next())? {
                    Ok(sums) => {
                        loss += sums.loss;
                        score += sums.score;
                        tokens += sums.count;
                    }
                    Err(stop) => return Ok(Err(stop)),
                }
            }
            mean_loss += source.weight * loss / source.samples as f64;
            mean_score += source.weight * score / source.samples as f64;
            mean_tokens += source.weight * tokens as f64 / source.samples as f64;
            sources.push(SourceLoss {
                name: source.name.clone(),
                loss: loss / tokens.max(1) as f64,
                score: score / tokens.max(1) as f64,
                tokens,
                samples: source.samples,
                all_samples: source.data.samples(),
            });
        }
        let [loss, score] =
            [mean_loss, mean_score].map(|mean| if mean_tokens > 0.0 { mean / mean_tokens } else { 0.0 });
        Ok(Ok(Losses { objective: self.objective, loss, score, sources }))
    }
}

fn batches(samples: u64, size: u64) -> impl Iterator<Item = Range<u64>> + Clone {
    (0..samples).step_by(size as usize).map(move |start| start..samples.min(start + size))
}

impl Losses {
    /// Its own loss and score, or those of a source, in words.
    pub fn measures(&self, loss: f64, score: f64) -> Vec<String> {
        match self.objective {
            ObjectiveKind::Sft => vec![format!("loss {loss:.4}"), format!("perplexity {:.2}", loss.exp())],
            ObjectiveKind::Dpo => vec![format!("loss {loss:.4}"), format!("accuracy {score:.3}")],
            ObjectiveKind::Grpo => vec![format!("reward {score:.4}")],
        }
    }

    /// Adds its keys to a line of metrics.
    pub fn add_to(&self, metrics: &mut Value) {
        metrics["valid_loss"] = json!(self.loss);
        match self.objective {
            ObjectiveKind::Sft => metrics["valid_perplexity"] = json!(self.loss.exp()),
            ObjectiveKind::Dpo => metrics["valid_accuracy"] = json!(self.score),
            ObjectiveKind::Grpo => metrics["valid_reward"] = json!(self.score),
        }
        if self.sources.len() > 1 {
            metrics["valid_losses"] =
                self.sources.iter().map(|source| (source.name.clone(), json!(source.loss))).collect();
        }
    }
}
