//! The engine: it allocates the plan, and runs schedules on a device.

mod actions;
mod base_weights;
mod builder;
mod cursor;
mod diagnosis;
mod executor;
mod fit;
mod fp8;
mod gathered;
mod grad_tracker;
mod grouped_grad;
mod host_loss;
mod idle;
mod inputs;
mod learning_rates;
mod load;
mod loss_scale;
mod main_grad;
mod memory;
mod micro_batch;
mod owners;
mod peer;
mod perturbation;
mod process_group;
mod reading;
mod report;
mod save;
mod saved_state;
mod source;
mod states;
mod step;
mod streaming;
mod totals;
mod transfer;
mod unit;
mod unrounded;
mod update;
mod visit_timer;
mod weights;
mod whole_tensors;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use base_weights::adapter_config;
pub use builder::Builder;
pub(crate) use executor::Executor;
use flatshard_checkpoints::Fingerprint;
use flatshard_collectives::World;
use flatshard_kernels::internal::ViewInternals;
use flatshard_kernels::{Device, Error, Result, Tensor, ensure, panic_message};
pub use gathered::{FsdpGeneration, Gathered, PlanGeneration, SpecGeneration};
pub use idle::IdleVisits;
pub(crate) use loss_scale::LossScale;
pub use main_grad::MainGrad;
pub use micro_batch::MicroBatch;
pub use perturbation::Perturbation;
pub use process_group::{Pending, ProcessGroup};
pub use report::Report;
pub use save::lineage;
pub use step::Step;
pub use streaming::StreamedWeight;
pub use unit::{BackwardUnit, Unit};

use self::learning_rates::LearningRates;
use self::visit_timer::VisitTimer;
use self::whole_tensors::MatrixRoutes;
use crate::checkpoint::{Saver, Unrounded};
use crate::optimizer::check_non_negative;
use crate::plan::PassKind;
use crate::{ActivationId, DeviceMesh, ModelSpec, Optimizer, ParamId, Plan, StateInit};

/// One rank's share of a model, and the means to train it.
///
/// Methods that say so are collective: every rank must call them, in one order. An error or panic in a step ends the
/// work of every rank with that cause, and this engine returns it from then on.
///
/// It can move to another thread, but not be shared between threads.
pub struct Fsdp {
    /// First, so that a save under way ends before the memory that it copies from is freed.
    pub(crate) saver: Saver,
    pub(crate) executor: Executor,
    optimizer: Option<Box<dyn Optimizer>>,
    /// For each wave of its update.
    routes: Vec<MatrixRoutes>,
    /// This rank's term of each base weight's, by the parameter's index.
    fingerprints: BTreeMap<usize, Fingerprint>,
    /// Whether those are no longer of their first, random values.
    base_is_loaded: bool,
    /// The absolute path that they were loaded from.
    base_model: Option<String>,
    state_names: Vec<String>,
    optional_states: BTreeMap<String, StateInit>,
    /// Those that a load passes over.
    ignored_states: BTreeSet<String>,
    /// Those that no step or caller has written since they were started.
    new_states: BTreeSet<String>,
    learning_rates: LearningRates,
    pub(crate) loss_scale: LossScale,
    /// How many updates each parameter has had.
    pub(crate) updates: Vec<u64>,
    pub(crate) steps: u64,
    unrounded: Unrounded,
}

impl Fsdp {
    /// Starts to make an engine for a model.
    pub fn builder(spec: ModelSpec) -> Builder {
        Builder::new(spec)
    }

    /// Starts a training step in which this rank runs up to this many micro-batches, which may be none. Collective.
    pub fn step(&mut self, micro_batches: usize) -> Result<Step<'_>> {
        let remedy = "give the builder one, or call `evaluate`";
        ensure!(self.optimizer.is_some(), "an engine without an optimizer cannot train: {remedy}");
        Step::start(self, PassKind::Training, micro_batches)
    }

    /// Starts a pass with only the forward visits, which changes nothing. Collective.
    pub fn evaluate(&mut self, micro_batches: usize) -> Result<Step<'_>> {
        Step::start(self, PassKind::Evaluation, micro_batches)
    }

    /// Sets the rate for the following steps. The next one fails unless every rank has the same, finite and at least 0.
    pub fn set_learning_rate(&mut self, learning_rate: f64) {
        self.learning_rates.default = learning_rate;
    }

    /// Gives one parameter a rate in place of that, for the following steps, which fail unless every rank has the same. No
    /// checkpoint holds it, so set it before each step, as a schedule does.
    pub fn set_learning_rate_of(&mut self, param: ParamId, learning_rate: f64) -> Result<()> {
        check_non_negative("learning rate", learning_rate)?;
        for index in self.spec().members(param)?.to_vec() {
            self.learning_rates.overrides.insert(index, learning_rate);
        }
        Ok(())
    }

    /// The current rate.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rates.default
    }

    /// How many training steps have finished, skipped ones included.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    /// A buffer that the model declared. It may outlive the engine, and then keeps only the activations allocated.
    pub fn activation(&self, id: ActivationId) -> Result<Tensor> {
        let spec = self.spec().activation_spec(id)?;
        let view = self.executor.activation(self.plan().activations.regions[id.0])?.reshape(spec.rows, spec.cols)?;
        // SAFETY: the engine touches an activation only between the visits that use it, and only the compute stream accepts this one.
        Ok(unsafe { view.to_tensor() })
    }

    /// Waits for all queued work, the last step's update included. Only timing needs it.
    pub fn synchronize(&self) -> Result<()> {
        self.executor.synchronize()
    }

    /// Times the visits of all later passes, for [`visit_seconds`](Self::visit_seconds).
    pub fn time_visits(&mut self) {
        self.executor.visit_timer.get_or_insert_default();
    }

    /// How long this rank's device worked inside the last pass's visits, or its first 4,096. Waits for weights and
    /// gradients do not count, so the rank with the most holds the others up. It is 0 without [`time_visits`](Self::time_visits).
    pub fn visit_seconds(&self) -> Result<f64> {
        self.executor.visit_timer.as_ref().map_or(Ok(0.0), VisitTimer::seconds)
    }

    /// The model.
    pub fn spec(&self) -> &ModelSpec {
        &self.plan().spec
    }

    /// What this rank has allocated.
    pub fn plan(&self) -> &Plan {
        &self.executor.plan
    }

    /// The device.
    pub fn device(&self) -> &Device {
        &self.executor.device
    }

    /// The ranks.
    pub fn world(&self) -> &World {
        &self.executor.world
    }

    /// This rank's place among them.
    pub fn mesh(&self) -> DeviceMesh {
        DeviceMesh(self.plan().mesh)
    }

    /// The ranks, for exchanges that must not meet those of another engine.
    pub(crate) fn own_world(&self) -> &World {
        &self.executor.own_world
    }

    /// Runs work that other ranks wait for, so that its failure reaches them.
    pub(crate) fn guarded<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.executor.check()?;
        let outcome = catch_unwind(AssertUnwindSafe(|| work(self))).unwrap_or_else(|panic| {
            // Some weights may be new and others old, so a caller who catches the panic must not go on.
            self.executor.abort(Error::caller(format_args!("panicked: {}", panic_message(&*panic))));
            resume_unwind(panic)
        });
        outcome.map_err(|error| self.executor.abort(error))
    }
}

impl fmt::Debug for Fsdp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Fsdp");
        fields.field("device", self.device()).field("steps", &self.steps).finish_non_exhaustive()
    }
}
