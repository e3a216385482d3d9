//! The start of an engine: the ranks agree on its settings, and each allocates its share.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldAgreement, WorldExchange, WorldInternals};
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, Error, Result, cuda};

use super::learning_rates::LearningRates;
use super::whole_tensors::MatrixRoutes;
use super::{Executor, Fsdp, LossScale, Perturbation};
use crate::checkpoint::{Saver, Unrounded};
use crate::optimizer::{OptimizerNeeds, check_non_negative, check_state_names, optimizer_settings};
use crate::plan::exchange_bytes;
use crate::{ModelSpec, Optimizer, Options, Plan};

/// Makes an [`Fsdp`].
#[derive(Debug)]
#[must_use]
pub struct Builder {
    spec: ModelSpec,
    options: Options,
    optimizer: Option<Box<dyn Optimizer>>,
    ignored_states: BTreeSet<String>,
    perturbation: Perturbation,
}

impl Builder {
    pub(super) fn new(spec: ModelSpec) -> Self {
        Self {
            spec,
            options: Options::new(),
            optimizer: None,
            ignored_states: BTreeSet::new(),
            perturbation: Perturbation::default(),
        }
    }

    /// Replaces the default options.
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Sets the optimizer. Without one, every parameter is frozen, and the engine can only evaluate.
    pub fn optimizer(self, optimizer: impl Optimizer + 'static) -> Self {
        Self { optimizer: Some(Box::new(optimizer)), ..self }
    }

    /// Has [`Fsdp::load`] pass over a checkpoint's optimizer state of this name, which drops it from the run. If the
    /// optimizer has it among its [optional states](Optimizer::optional_states), it starts anew.
    pub fn ignore_saved_state(mut self, name: impl Into<String>) -> Self {
        self.ignored_states.insert(name.into());
        self
    }

    /// Disturbs the engine in ways that must not change any result, to test a model or a machine.
    pub fn perturb(self, perturbation: Perturbation) -> Self {
        Self { perturbation, ..self }
    }

    /// Checks that all ranks agree, allocates this rank's share and gives it its first values. Every rank must call it.
    pub fn build(mut self, world: &World, device: &Device) -> Result<Fsdp> {
        let needs = match &self.optimizer {
            Some(optimizer) => OptimizerNeeds::of(optimizer.as_ref(), &self.spec),
            None => {
                for param in &mut self.spec.params {
                    param.frozen = true;
                }
                OptimizerNeeds::from(0)
            }
        };
        // First, so that a mistake in the settings is the same error on every rank.
        world.agree("the model and options", &self.settings(&needs, device))?;
        let Self { spec, options, optimizer, ignored_states, perturbation } = self;
        check_device_is_own(world, device)?;
        if device.is_cuda() && options.overlap && world.rank() == 0 && cuda::has_one_work_queue() {
            tracing::warn!("{}=1 keeps collectives from overlapping compute: unset it", cuda::WORK_QUEUES);
        }

        if let Some(optimizer) = &optimizer {
            optimizer.validate()?;
        }
        let state_names = optimizer.as_ref().map_or_else(Vec::new, |optimizer| optimizer.state_names());
        let learning_rate = optimizer.as_ref().map_or(0.0, |optimizer| optimizer.learning_rate());
        check_non_negative("learning rate", learning_rate)?;
        let optional_states = optimizer.iter().flat_map(|optimizer| optimizer.optional_states()).collect();
        check_state_names(&state_names, &optional_states)?;
        let plan = Plan::for_rank(spec, options, world.size(), world.rank(), needs)?;
        let routes = MatrixRoutes::all(&plan)?;
        let loss_scale = LossScale::new(&plan.options);
        let updates = vec![0; plan.spec.params.len()];
        let executor = Executor::new(plan, world, device, perturbation).inspect_err(|error| world.abort(error))?;
        let saver = Saver::new(world)?;
        let mut fsdp = Fsdp {
            saver,
            executor,
            optimizer,
            routes,
            fingerprints: BTreeMap::new(),
            base_is_loaded: false,
            base_model: None,
            new_states: state_names.iter().cloned().collect(),
            state_names,
            optional_states,
            ignored_states,
            learning_rates: LearningRates { default: learning_rate, overrides: BTreeMap::new() },
            loss_scale,
            updates,
            steps: 0,
            unrounded: Unrounded::new(),
        };
        fsdp.guarded(Fsdp::initialise)?;
        Ok(fsdp)
    }

    /// What all ranks must agree on.
    fn settings(&self, needs: &OptimizerNeeds, device: &Device) -> Vec<(String, String)> {
        let mut settings = self.options.settings();
        if let Some(optimizer) = &self.optimizer {
            settings.extend(optimizer_settings(optimizer.as_ref()));
        }
        settings.extend(needs.settings(&self.spec));
        let ignored = Vec::from_iter(self.ignored_states.iter().cloned()).join(", ");
        settings.push(("ignore_saved_state".into(), format!("[{ignored}]")));
        settings.push(("device".into(), if device.is_cuda() { "cuda" } else { "cpu" }.into()));
        settings.extend(self.spec.settings());
        let exchange_bytes = exchange_bytes(&self.spec, &self.options);
        settings.push(("buffers for peers' activations".into(), exchange_bytes.to_string()));
        settings
    }
}

/// Thread ranks on one device would queue their work behind each other's waits, and hang.
fn check_device_is_own(world: &World, device: &Device) -> Result<()> {
    let shared = world.reduce("the choice of devices", &device.id(), |ids| {
        let mut holders = HashMap::new();
        ids.iter().enumerate().find_map(|(rank, id)| Some((holders.insert(id, rank)?, rank)))
    })?;
    if world.is_pretended() {
        return Ok(());
    }
    let Some((first, second)) = shared else { return Ok(()) };
    Err(Error::invalid(format_args!("ranks {first} and {second} share one `Device`: make one inside each rank")))
}
