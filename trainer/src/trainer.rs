//! One rank's training: setting up, the loop, a step, and an evaluation.

use std::num::NonZero;
use std::time::Instant;

use flatshard_collectives::World;
use flatshard_fsdp::{AdamW, Fsdp, Sgd};
use flatshard_kernels::{Device, Result, ensure};
use flatshard_models::{Batch, LanguageModel};

use crate::checkpoint::{self, Saving};
use crate::data::{Data, Dataset, Loader, MicroBatch, Share};
use crate::settings::{OptimizerKind, Settings};
use crate::source::ModelSource;
use crate::trace::Trace;
use crate::watch::{StepMetrics, Watch};
use crate::{Course, Job, Position, memory};

/// Trains as this rank of `world`, from the first step or a checkpoint, until the last step or a stop.
pub fn train(settings: &Settings, world: &World) -> Result<()> {
    let begun = Instant::now();
    let mut trainer = checkpoint::start(settings, world)?;
    let mut saving = Saving::new(&trainer, settings, begun);
    trainer.run_until(|trainer| saving.after_step(trainer))
}

/// One rank's part of a run.
pub struct Trainer {
    /// The ranks.
    pub world: World,
    /// This rank's device.
    pub device: Device,
    /// The model's config and tokenizer files, and where its weights are.
    pub source: ModelSource,
    /// The sizes and options.
    pub job: Job,
    /// What the run will do.
    pub course: Course,
    /// How far it has come.
    pub position: Position,
    /// The weights and the optimizer's state.
    pub fsdp: Fsdp,
    /// Whether the run began with trained weights.
    pub(crate) fine_tunes: bool,
    model: LanguageModel,
    data: Data,
}

impl Trainer {
    /// Opens the model and the data, and builds the engine, with random weights.
    pub fn new(settings: &Settings, world: &World) -> Result<Self> {
        let source = open_model(settings, world)?;
        let fine_tunes = source.has_weights();
        Self::with_source(settings, world, source, fine_tunes)
    }

    pub(crate) fn with_source(
        settings: &Settings,
        world: &World,
        source: ModelSource,
        fine_tunes: bool,
    ) -> Result<Self> {
        let world = &settings.engine.world(world)?;
        let on_gpu = settings.engine.device.gpus()? > 0;
        let job = Job { settings: settings.clone(), config: source.files.config()?, ranks: world.size(), on_gpu };

        let (device, sharing) = open_device(&job, world)?;
        if let Some(free) = memory::free_bytes(&device)? {
            memory::check(&job, free / sharing)?;
        }
        let (spec, blueprint) = job.declare()?;
        let open_data = || Data::open(&settings.data, &source.files, job.seq_length(), settings.run.seed);
        let data = while_busy(world, "tokenising the data", open_data)?;
        let evaluates = settings.watch.eval_interval.is_some() && settings.watch.eval_iters > 0;
        ensure!(
            !evaluates || data.validation.is_some(),
            "--eval-interval needs data: give --split or --valid-data-path"
        );
        let course = Course::new(&job, &data.train, fine_tunes)?;

        // No rank allocates before this, so each has measured the same free memory.
        let mut shared = course.settings.clone();
        shared.extend([
            ("--model".to_owned(), format!("{:?}", job.config)),
            ("--micro-batch-size".to_owned(), job.micro_batch_size().to_string()),
            ("--eval-interval".to_owned(), format!("{:?}", settings.watch.eval_interval)),
            ("--eval-iters".to_owned(), settings.watch.eval_iters.to_string()),
            ("--valid-data-path".to_owned(), format!("{:?}", data.validation.as_ref().map(Dataset::fingerprint))),
        ]);
        world.agree("the settings of the run", &shared)?;
        crate::watch::announce(&job, &source.files.origin, &blueprint, &data, &course, &device);

        let (builder, optimizer) = (Fsdp::builder(spec).options(job.options()), &settings.optimizer);
        let (lr, decay) = (course.schedule.lr, optimizer.weight_decay);
        let builder = match optimizer.optimizer {
            OptimizerKind::Adam => {
                let adam = AdamW::new(lr).betas(optimizer.adam_beta1, optimizer.adam_beta2).eps(optimizer.adam_eps);
                builder.optimizer(adam.weight_decay(decay))
            }
            OptimizerKind::Sgd => builder.optimizer(Sgd::new(lr).momentum(optimizer.sgd_momentum).weight_decay(decay)),
        };
        let fsdp = builder.build(world, &device)?;
        let model = LanguageModel::new(blueprint, &fsdp)?;
        Ok(Self {
            world: world.clone(),
            device,
            source,
            job,
            course,
            position: Position::default(),
            fsdp,
            fine_tunes,
            model,
            data,
        })
    }

    /// Loads the model's own weights, if it has any.
    pub fn load_pretrained_weights(&mut self) -> Result<()> {
        match while_busy(&self.world, "downloading weights", || self.source.weights_folder())? {
            Some(folder) => self.model.load_weights(&mut self.fsdp, folder),
            None => Ok(()),
        }
    }

    /// Trains from the current position to the last step.
    pub fn run(&mut self) -> Result<()> {
        self.run_until(|_| Ok(false))
    }

    /// Calls `after_step` after each step, and ends early if that returns true.
    fn run_until(&mut self, mut after_step: impl FnMut(&mut Self) -> Result<bool>) -> Result<()> {
        let mut watch = Watch::new(&self.job, &self.course, self.position, &self.device, self.world.rank())?;
        let loader =
            Loader::start(self.data.train.clone(), self.share(), self.position.samples, self.job.global_batch_size())?;
        let mut trace = Trace::new(&self.job.settings.watch, self.course.train_iters, &self.fsdp)?;
        while self.position.step < self.course.train_iters {
            trace.as_mut().map_or(Ok(()), |trace| trace.before_step(&self.fsdp))?;
            let mut metrics = self.step(&loader)?;
            let interval = self.job.settings.watch.eval_interval;
            let is_due = interval.is_some_and(|interval| metrics.step.is_multiple_of(interval as u64));
            if is_due || metrics.step == self.course.train_iters {
                metrics.valid_loss = self.evaluate()?;
            }
            watch.record(&metrics)?;
            trace.as_mut().map_or(Ok(()), |trace| trace.after_step(&self.fsdp))?;
            if after_step(self)? {
                break;
            }
        }
        trace.as_mut().map_or(Ok(()), |trace| trace.finish(&self.fsdp))
    }

    fn step(&mut self, loader: &Loader) -> Result<StepMetrics> {
        let (begun, number) = (Instant::now(), self.position.step + 1);
        let (batches, lr) = (loader.next()?, self.course.schedule.rate(number));
        self.fsdp.set_learning_rate(lr);
        let mut step = self.fsdp.step(batches.len())?;
        for batch in &batches {
            self.model.train(&mut step.micro_batch()?, model_batch(batch))?;
        }
        let report = step.finish(batches.iter().map(MicroBatch::counted).sum())?;

        let samples = self.job.global_batch_size();
        self.position = Position { step: number, samples: self.position.samples + samples as u64 };
        Ok(StepMetrics {
            step: number,
            loss: report.loss(),
            grad_norm: report.grad_norm(),
            lr,
            tokens_per_s: (samples * self.job.seq_length()) as f64 / begun.elapsed().as_secs_f64(),
            peak_memory_bytes: self.device.memory().peak_bytes,
            counted_tokens: report.tokens(),
            samples: self.position.samples,
            loss_scale: report.loss_scale(),
            skipped: report.skipped(),
            valid_loss: None,
        })
    }

    /// The mean loss over the validation samples: the same ones each time.
    fn evaluate(&mut self) -> Result<Option<f64>> {
        let most = u64::from(self.job.settings.watch.eval_iters) * self.job.global_batch_size() as u64;
        let Some(data) = self.data.validation.as_ref().filter(|_| most > 0) else { return Ok(None) };
        let (mine, mut counted) = (self.share().of(0..most.min(data.samples())), 0);
        let mut evaluation = self.fsdp.evaluate(mine.clone().count())?;
        for samples in mine {
            let batch = data.read(samples)?;
            self.model.evaluate(&mut evaluation.micro_batch()?, model_batch(&batch))?;
            counted += batch.counted();
        }
        Ok(Some(evaluation.finish(counted)?.loss()))
    }

    fn share(&self) -> Share {
        Share { micro_batch_size: self.job.micro_batch_size(), rank: self.world.rank(), ranks: self.world.size() }
    }
}

/// The model that `--model` names, or the built-in one.
pub(crate) fn open_model(settings: &Settings, world: &World) -> Result<ModelSource> {
    ensure!(
        settings.data.is_given() || settings.model.model.is_none(),
        "--model needs data: give --data-path, or --mock-data"
    );
    while_busy(world, "fetching the model", || settings.model.open())
}

fn model_batch(batch: &MicroBatch) -> Batch<'_> {
    let plain = Batch::new(batch.seq_length, &batch.tokens, &batch.targets);
    if batch.packed { plain.packed(&batch.positions) } else { plain }
}

/// Runs `work`, for which the other ranks wait however long it takes.
fn while_busy<T>(world: &World, what: &str, work: impl FnOnce() -> T) -> T {
    let _busy = world.busy(what);
    work()
}

/// This rank's device, and how many ranks share its memory.
fn open_device(job: &Job, world: &World) -> Result<(Device, usize)> {
    let neighbours = world.local_size();
    if job.on_gpu {
        // A scheduler that shows each rank only its own GPU looks like ranks that share one, until they compare them.
        let device = world.gpu()?;
        let id = device.context().map(|gpu| gpu.uuid()).transpose()?.unwrap_or_default();
        let sharing = world.exchange("the choice of GPUs", &id)?.iter().filter(|other| other[..] == id).count();
        return Ok((device, if world.is_pretended() { 1 } else { sharing }));
    }
    let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
    let threads = job.settings.engine.threads.map_or(cores / neighbours, usize::from);
    Ok((Device::cpu_with_threads(threads), neighbours))
}
