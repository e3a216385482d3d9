//! One rank's engine and model, and the passes over them: a step, an evaluation, and a check of the weights.

use std::borrow::Cow;

use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldAgreement, WorldInternals};
use flatshard_data::{MicroBatchData, Share};
use flatshard_fsdp::{Fsdp, Precision, Report};
use flatshard_kernels::Result;
use flatshard_loading::model_batch;
use flatshard_models::{Batch, LanguageModel, RoutingReport};

use crate::rank_device::RankDevice;
use crate::rehearsal::Rehearsal;
use crate::run::Setup;
use crate::settings::Settings;
use crate::weights::WeightSources;
use crate::{Job, Position};

/// Enough tokens to show whether weights still work, and few enough to cost a save little.
const PROBE_TOKENS: usize = 256;

/// One rank's part of a run.
pub struct Trainer {
    /// The weights and the optimizer's state.
    pub fsdp: Fsdp,
    /// How far the run has come.
    pub position: Position,
    /// The ranks that really run.
    pub(crate) world: World,
    pub(crate) setup: Setup,
    model: LanguageModel,
    /// On the first data-parallel rank, tokens of the last step that gave finite numbers.
    probe: Vec<u32>,
    /// Whether a step was taken since the weights were last seen to work.
    needs_probe: bool,
    _rehearsal: Option<Rehearsal>,
}

impl Trainer {
    /// Opens the model and the data of a new run, and builds the engine, with random weights.
    pub fn new(settings: &Settings, world: &World) -> Result<Self> {
        let setup = Setup::without_checkpoints(settings, world, settings.engine.device.gpus()? > 0)?;
        let rank_device = RankDevice::open(&setup.job, world)?;
        Self::build(setup, rank_device, world)
    }

    pub(crate) fn build(mut setup: Setup, rank_device: RankDevice, world: &World) -> Result<Self> {
        let asked = setup.job.clone();
        setup.job = rank_device.choose(&asked)?;
        let job = &setup.job;
        let (spec, blueprint) = job.declare()?;
        setup.check_evaluation()?;
        world.agree("the settings of the run", &setup.shared())?;
        crate::metrics::announce(&setup, &blueprint, &rank_device.device);
        rank_device.announce_choice(&asked, job)?;

        let mut fsdp = job.engine(spec).build(&job.settings.engine.world(world)?, &rank_device.device)?;
        if world.size() > 1 {
            fsdp.time_visits();
        }
        let model = LanguageModel::new(blueprint, &fsdp)?;
        let position = setup.position;
        Ok(Self {
            fsdp,
            position,
            world: world.clone(),
            setup,
            model,
            probe: Vec::new(),
            needs_probe: false,
            _rehearsal: rank_device.rehearsal,
        })
    }

    pub(crate) fn load_weights(&mut self, sources: &WeightSources) -> Result<()> {
        sources.load(&self.model, &mut self.fsdp)
    }

    /// Takes the next step on this rank's micro-batches. The position moves on even if too many steps were skipped.
    pub(crate) fn step(&mut self, batches: &[MicroBatchData]) -> Result<Report> {
        let schedule = &self.setup.schedule;
        let number = self.position.step + 1;
        self.fsdp.set_learning_rate(schedule.rate(number));
        let mut step = self.fsdp.step(batches.len())?;
        for batch in batches {
            let batch = &*as_simulated(&self.setup.job, batch);
            self.model.train(&mut step.micro_batch()?, model_batch(batch, self.setup.job.room().1))?;
        }
        let report = step.finish(batches.iter().map(MicroBatchData::counted).sum());
        self.position = Position { step: number, samples: schedule.samples(number).end };

        self.needs_probe |= !schedule.skips(number);
        let is_sound = report.as_ref().is_ok_and(|report| self.is_sound(report));
        if let Some(batch) = batches.first()
            && self.share().rank == 0
            && (is_sound || self.probe.is_empty())
        {
            self.probe = batch.tokens.iter().copied().take(self.setup.job.seq_length().min(PROBE_TOKENS)).collect();
        }
        report
    }

    /// That of the steps since the last call. Collective.
    pub(crate) fn take_routing(&self) -> Result<Option<RoutingReport>> {
        self.model.take_routing(&self.world)
    }

    pub(crate) fn evaluate(&mut self, batches: &[MicroBatchData]) -> Result<(f64, u64)> {
        evaluate(&mut self.fsdp, &self.model, &self.setup.job, batches)
    }

    /// Why the weights no longer work, if they do not. Collective.
    ///
    /// An update can ruin them and leave them finite, which only the next step would show. So they are tried on tokens
    /// that they handled before, in a step that leaves no trace.
    pub(crate) fn find_divergence(&mut self) -> Result<Option<String>> {
        if !self.needs_probe || self.fsdp.world().is_pretended() {
            return Ok(None);
        }
        let tokens = &self.probe;
        let targets: Vec<u32> = tokens.iter().cycle().skip(1).take(tokens.len()).copied().collect();
        let mut step = self.fsdp.step(usize::from(!tokens.is_empty()))?;
        if !tokens.is_empty() {
            self.model.train(&mut step.micro_batch()?, Batch::new(tokens.len(), tokens, &targets))?;
        }
        let report = step.discard(tokens.len() as u64)?;
        self.take_routing()?;
        // Messages must not name the probe as a step of the run.
        self.world.set_step(self.position.step);
        self.needs_probe = !self.is_sound(&report);
        self.needs_probe.then(|| self.fsdp.diagnose(&report)).transpose()
    }

    /// In fp16, a gradient overflows whenever the loss scale is too high.
    fn is_sound(&self, report: &Report) -> bool {
        let job = &self.setup.job;
        let scales_loss = job.settings.engine.precision(job.on_gpu) == Precision::Fp16;
        report.loss().is_finite() && (report.grad_norm().is_finite() || scales_loss)
    }

    pub(crate) fn share(&self) -> Share {
        self.setup.job.share(self.world.rank())
    }
}

/// Pretended tensor ranks seem to have this one's words. Any other would get an embedding of zeros, which multiply
/// faster, and an infinite loss.
fn as_simulated<'a>(job: &Job, batch: &'a MicroBatchData) -> Cow<'a, MicroBatchData> {
    let engine = &job.settings.engine;
    let mut batch = Cow::Borrowed(batch);
    if engine.pretend_world.is_some() && engine.tensor_model_parallel_size > 1 {
        let words = job.config.vocab_size().div_ceil(engine.tensor_model_parallel_size) as u32;
        let MicroBatchData { tokens, targets, .. } = batch.to_mut();
        for token in tokens.iter_mut().chain(targets).filter(|token| **token != Batch::IGNORED) {
            *token %= words;
        }
    }
    batch
}

/// The summed loss and the counted tokens of all ranks' micro-batches. Collective.
pub(crate) fn evaluate(
    fsdp: &mut Fsdp,
    model: &LanguageModel,
    job: &Job,
    batches: &[MicroBatchData],
) -> Result<(f64, u64)> {
    let mut evaluation = fsdp.evaluate(batches.len())?;
    for batch in batches {
        let batch = &*as_simulated(job, batch);
        model.evaluate(&mut evaluation.micro_batch()?, model_batch(batch, job.room().1))?;
    }
    let report = evaluation.finish(batches.iter().map(MicroBatchData::counted).sum())?;
    Ok((report.loss() * report.tokens() as f64, report.tokens()))
}
