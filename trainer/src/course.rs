//! The course of a run: everything that decides the next step, apart from the engine's state.

use flatshard_kernels::{Result, ensure};

use crate::data::Dataset;
use crate::settings::OptimizerKind;
use crate::{Job, Schedule};

/// A rank holds its tokens of a few steps in the host's memory.
const MAX_STEP_TOKENS: usize = 1 << 27;

/// How far a run has come. With the engine's state and the same [`Course`], this is all that a resume needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Position {
    /// The steps that are done.
    pub step: u64,
    /// The samples that they took.
    pub samples: u64,
}

/// What a run will do.
#[derive(Clone, Debug, PartialEq)]
pub struct Course {
    /// Its last step.
    pub train_iters: u64,
    /// The learning rate of each step.
    pub schedule: Schedule,
    /// Every setting that changes what is learned, by its flag. The number of ranks and the strategy are not among them.
    pub settings: Vec<(String, String)>,
}

impl Course {
    /// The course of `job` on `data`. A model with weights of its own gets a lower learning rate by default.
    pub fn new(job: &Job, data: &Dataset, fine_tunes: bool) -> Result<Self> {
        let (run, optimizer, engine) = (&job.settings.run, &job.settings.optimizer, &job.settings.engine);
        let tokens = job.global_batch_size().div_ceil(job.ranks).saturating_mul(job.seq_length());
        ensure!(
            tokens <= MAX_STEP_TOKENS,
            "a step has {tokens} tokens for each rank, and the most is {MAX_STEP_TOKENS}; lower --global-batch-size"
        );
        let steps_for = |samples: f64| (samples / job.global_batch_size() as f64).ceil() as u64;
        let train_iters = match (run.train_iters, run.train_samples, run.epochs) {
            (Some(steps), ..) => steps as u64,
            (_, Some(samples), _) => steps_for(samples as f64),
            (.., Some(epochs)) => steps_for(epochs * data.samples() as f64),
            _ if job.settings.data.mock_data => 100,
            _ if job.settings.data.data_path.is_empty() => 200,
            _ => steps_for(data.samples() as f64),
        };
        let default_lr = match fine_tunes {
            _ if job.is_builtin() => 4e-3,
            true => 2e-5,
            false => 3e-4,
        };
        let decay_iters = optimizer.lr_decay_iters.map_or(train_iters, |steps| steps as u64);
        let warmup_share = optimizer.lr_warmup_fraction.unwrap_or(if job.is_builtin() { 0.1 } else { 0.0 });
        let schedule = Schedule {
            lr: optimizer.lr.unwrap_or(default_lr),
            min_lr: optimizer.min_lr,
            warmup_iters: optimizer.lr_warmup_iters.unwrap_or((warmup_share * decay_iters as f64) as u64),
            decay_iters,
            style: optimizer.lr_decay_style,
        };
        ensure!(schedule.min_lr <= schedule.lr, "--min-lr {} is above --lr {}", schedule.min_lr, schedule.lr);

        let mut settings = vec![
            ("--data-path", data.fingerprint()),
            ("--seq-length", job.seq_length().to_string()),
            ("--global-batch-size", job.global_batch_size().to_string()),
            ("--no-shuffle", job.settings.data.no_shuffle.to_string()),
            ("--seed", run.seed.to_string()),
            ("--freeze", run.freeze.join(" ")),
            ("--train-iters", train_iters.to_string()),
            ("--lr", schedule.lr.to_string()),
            ("--min-lr", schedule.min_lr.to_string()),
            ("--lr-warmup-iters", schedule.warmup_iters.to_string()),
            ("--lr-decay-iters", decay_iters.to_string()),
            ("--lr-decay-style", format!("{:?}", schedule.style).to_lowercase()),
            ("--optimizer", format!("{:?}", optimizer.optimizer).to_lowercase()),
            ("--weight-decay", optimizer.weight_decay.to_string()),
            ("--clip-grad", optimizer.clip_grad.to_string()),
            ("--precision", engine.precision(job.on_gpu).to_string()),
        ];
        match optimizer.optimizer {
            OptimizerKind::Adam => settings.extend([
                ("--adam-beta1", optimizer.adam_beta1.to_string()),
                ("--adam-beta2", optimizer.adam_beta2.to_string()),
                ("--adam-eps", optimizer.adam_eps.to_string()),
            ]),
            OptimizerKind::Sgd => settings.push(("--sgd-momentum", optimizer.sgd_momentum.to_string())),
        }
        let settings = settings.into_iter().map(|(flag, value)| (flag.to_owned(), value)).collect();
        Ok(Self { train_iters, schedule, settings })
    }
}
