//! One rank's engine and model, and the passes over them: a step, an evaluation, and a check of the weights.

use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldAgreement, WorldInternals};
use flatshard_data::{Share, StepData};
use flatshard_fsdp::{Fsdp, ParamSpec, Precision, Report};
use flatshard_kernels::Result;
use flatshard_models::{Batch, LanguageModel, RoutingReport};

use crate::objective::{self, Halt, Objective, Policy, ReferenceWeights, StepOutcome, Sums};
use crate::rank_device::RankDevice;
use crate::rehearsal::Rehearsal;
use crate::run::Setup;
use crate::schedule::Position;
use crate::settings::Settings;
use crate::weights::WeightSources;

/// Enough tokens to show whether weights still work, and few enough to cost a save little.
const PROBE_TOKENS: usize = 256;

/// One rank's part of a run.
pub struct Trainer {
    /// The weights and the optimizer's state.
    pub fsdp: Fsdp,
    /// How far the run has come.
    pub(crate) position: Position,
    /// The ranks that really run.
    pub(crate) world: World,
    pub(crate) setup: Setup,
    model: LanguageModel,
    objective: Box<dyn Objective>,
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
        objective::check_answers(job, &setup.data, world)?;
        crate::metrics::announce(&setup, &blueprint, &rank_device.device);
        rank_device.announce_choice(&asked, job)?;

        let mut fsdp = job.engine(spec).build(&job.settings.engine.world(world)?, &rank_device.device)?;
        if world.size() > 1 {
            fsdp.time_visits();
        }
        let model = LanguageModel::new(blueprint, &fsdp)?;
        let objective = objective::new(job, &setup.files, &fsdp, world, setup.reference_seed())?;
        let position = setup.position;
        Ok(Self {
            fsdp,
            position,
            world: world.clone(),
            setup,
            model,
            objective,
            probe: Vec::new(),
            needs_probe: false,
            _rehearsal: rank_device.rehearsal,
        })
    }

    pub(crate) fn load_weights(&mut self, sources: &WeightSources) -> Result<()> {
        sources.load(&self.model, &mut self.fsdp)
    }

    pub(crate) fn load_reference(&mut self, weights: &ReferenceWeights) -> Result<()> {
        self.objective.load_reference(weights)
    }

    /// Takes the next step on this rank's data. The position moves on even if too many steps were skipped.
    pub(crate) fn step(&mut self, data: &StepData) -> Result<Result<StepOutcome, Halt>> {
        let schedule = &self.setup.schedule;
        let number = self.position.step + 1;
        self.fsdp.set_learning_rate(schedule.rate(number));
        if let Some(rate) = schedule.decoupled_rate(number) {
            for table in Vec::from_iter(self.setup.job.token_tables(self.fsdp.spec()).map(ParamSpec::id)) {
                self.fsdp.set_learning_rate_of(table, rate)?;
            }
        }
        let policy = Policy { fsdp: &mut self.fsdp, model: &self.model, job: &self.setup.job };
        let outcome = match self.objective.step(policy, data, number) {
            Ok(Err(halt)) => return Ok(Err(halt)),
            Ok(Ok(outcome)) => Ok(outcome),
            Err(error) => Err(error),
        };
        self.position = Position { step: number, samples: schedule.samples(number).end };

        self.needs_probe |= !schedule.skips(number);
        let is_sound = outcome.as_ref().is_ok_and(|outcome| self.is_sound(&outcome.report));
        let of_prompt = data.prompts.first().map(|prompt| &prompt.tokens);
        if let Some(tokens) = data.micro_batches.first().map(|batch| &batch.tokens).or(of_prompt)
            && self.share().rank == 0
            && (is_sound || self.probe.is_empty())
        {
            self.probe = tokens.iter().copied().take(self.setup.job.seq_length().min(PROBE_TOKENS)).collect();
        }
        outcome.map(Ok)
    }

    /// That of the steps since the last call. Collective.
    pub(crate) fn take_routing(&self) -> Result<Option<RoutingReport>> {
        self.model.take_routing(&self.world)
    }

    pub(crate) fn evaluate(&mut self, data: &StepData) -> Result<Result<Sums, Halt>> {
        self.objective.evaluate(Policy { fsdp: &mut self.fsdp, model: &self.model, job: &self.setup.job }, data)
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
