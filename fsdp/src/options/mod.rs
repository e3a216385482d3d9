//! How a model is cut across ranks and trained. Every combination works.

mod choices;

use flatshard_kernels::{Result, ensure};

pub use self::choices::{Keep, Offload, OuterStrategy, Precision, Strategy, Transport, Wire};

/// The engine's settings, which must be the same on all ranks.
///
/// ```
/// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
/// # let mut spec = ModelSpec::new();
/// # let device = Device::cpu();
/// # let layer = spec.unit("layer");
/// # let weight = spec.param(layer, "weight", [1, 2], Init::constant(1.0));
/// let options = Options::new().strategy(Strategy::OptimGrads).precision(Precision::Bf16).clip_grad(0.0);
/// let fsdp = Fsdp::builder(spec).options(options).optimizer(AdamW::new(3e-4)).build(&World::alone(), &device)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Options {
    pub(crate) strategy: Strategy,
    pub(crate) outer_strategy: OuterStrategy,
    pub(crate) replicas: usize,
    pub(crate) context_parallel: usize,
    pub(crate) tensor_parallel: usize,
    pub(crate) expert_groups: usize,
    pub(crate) precision: Precision,
    pub(crate) wire: Wire,
    pub(crate) transport: Transport,
    pub(crate) fusion: bool,
    pub(crate) overlap: bool,
    pub(crate) prefetch: usize,
    pub(crate) keep: Keep,
    /// In the order of [`Offload::ALL`].
    pub(crate) offload: Vec<Offload>,
    pub(crate) deterministic: bool,
    pub(crate) clip_grad: f64,
    pub(crate) seed: u64,
    pub(crate) initial_loss_scale: f64,
    pub(crate) loss_scale_window: u64,
    pub(crate) max_skipped_steps: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            strategy: Strategy::default(),
            outer_strategy: OuterStrategy::default(),
            replicas: 1,
            context_parallel: 1,
            tensor_parallel: 1,
            expert_groups: 1,
            precision: Precision::default(),
            wire: Wire::default(),
            transport: Transport::default(),
            fusion: true,
            overlap: true,
            prefetch: 1,
            keep: Keep::default(),
            offload: Vec::new(),
            deterministic: false,
            clip_grad: 1.0,
            seed: 0,
            initial_loss_scale: 256.0,
            loss_scale_window: 1000,
            max_skipped_steps: 25,
        }
    }
}

impl Options {
    /// Full sharding in fp32, fused and overlapped, with gradients clipped to a norm of 1.
    pub fn new() -> Self {
        Self::default()
    }

    /// What is cut across the ranks of one replica.
    pub fn strategy(self, strategy: Strategy) -> Self {
        Self { strategy, ..self }
    }

    /// Hybrid sharding: splits the ranks into this many runs, each of which holds the whole model.
    pub fn replicas(self, replicas: usize) -> Self {
        Self { replicas, ..self }
    }

    /// What is cut across replicas.
    pub fn outer_strategy(self, outer_strategy: OuterStrategy) -> Self {
        Self { outer_strategy, ..self }
    }

    /// Has so many neighbouring ranks work on each micro-batch together, each with its own part of the
    /// [split](crate::ModelSpec::split) parameters. See [`DeviceMesh`](crate::DeviceMesh).
    pub fn tensor_parallel(self, tensor_parallel: usize) -> Self {
        Self { tensor_parallel, ..self }
    }

    /// Has so many of those groups work on each micro-batch together, each on its own tokens.
    pub fn context_parallel(self, context_parallel: usize) -> Self {
        Self { context_parallel, ..self }
    }

    /// Splits each replica's ranks into this many runs, each with its own share of the
    /// [experts](crate::ModelSpec::experts).
    pub fn expert_groups(self, expert_groups: usize) -> Self {
        Self { expert_groups, ..self }
    }

    /// The type of the compute weights.
    pub fn precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The type in which gradients travel.
    pub fn wire(self, wire: Wire) -> Self {
        Self { wire, ..self }
    }

    /// How weights and gradients travel.
    pub fn transport(self, transport: Transport) -> Self {
        Self { transport, ..self }
    }

    /// Whether the weight-gradient matmul writes `main_grad` itself. If not, it writes a temporary in the compute type,
    /// which is then added.
    pub fn fusion(self, fusion: bool) -> Self {
        Self { fusion, ..self }
    }

    /// Whether collectives and the optimizer run beside the compute stream. If not, they run on it.
    pub fn overlap(self, overlap: bool) -> Self {
        Self { overlap, ..self }
    }

    /// How many visits ahead weights are gathered. The default is 1.
    pub fn prefetch(self, prefetch: usize) -> Self {
        Self { prefetch, ..self }
    }

    /// How long gathered weights stay.
    pub fn keep_gathered(self, keep: Keep) -> Self {
        Self { keep, ..self }
    }

    /// Keeps these in the host's memory, which is pinned for a GPU.
    pub fn offload(self, kinds: &[Offload]) -> Self {
        Self { offload: Offload::ALL.iter().copied().filter(|kind| kinds.contains(kind)).collect(), ..self }
    }

    pub(crate) fn offloads(&self, kind: Offload) -> bool {
        self.offload.contains(&kind)
    }

    /// Gives the same bits on any number of ranks and under any strategy, if micro-batch j of a step runs on
    /// data-parallel rank j mod their number, and the model's own kernels are deterministic. The tensor-parallel and
    /// context-parallel sizes must stay the same.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// The norm to which a larger gradient is scaled down. 0 turns clipping off.
    pub fn clip_grad(self, clip_grad: f64) -> Self {
        Self { clip_grad, ..self }
    }

    /// The seed of the parameters' first values. It keys dropout too.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// fp16's first loss scale. It multiplies a summed loss, not a mean, so the default is only 256.
    pub fn initial_loss_scale(self, initial_loss_scale: f64) -> Self {
        Self { initial_loss_scale, ..self }
    }

    /// After how many steps without an overflow fp16's loss scale doubles. The default is 1,000.
    pub fn loss_scale_window(self, loss_scale_window: u64) -> Self {
        Self { loss_scale_window, ..self }
    }

    /// How many steps in a row may be skipped for a non-finite gradient before the next is an error. The default is 25.
    pub fn max_skipped_steps(self, max_skipped_steps: u64) -> Self {
        Self { max_skipped_steps, ..self }
    }

    pub(crate) fn validate(&self) -> Result<()> {
        ensure!(self.clip_grad >= 0.0, "the clipping norm is {}: give a positive one, or 0 for none", self.clip_grad);
        let scale = self.initial_loss_scale;
        ensure!(scale > 0.0 && (scale as f32).is_normal(), "the loss scale is {scale:?}: give a positive, finite one");
        ensure!(self.loss_scale_window > 0, "the loss scale window is 0: give at least one step");
        Ok(())
    }

    /// Each field's name and value. The pattern lists all, so that a new one cannot be left out of the ranks' comparison.
    pub(crate) fn settings(&self) -> Vec<(String, String)> {
        let Self {
            strategy,
            outer_strategy,
            replicas,
            context_parallel,
            tensor_parallel,
            expert_groups,
            precision,
            wire,
            transport,
            fusion,
            overlap,
            prefetch,
            keep,
            offload,
            deterministic,
            clip_grad,
            seed,
            initial_loss_scale,
            loss_scale_window,
            max_skipped_steps,
        } = self;
        vec![
            ("strategy".into(), strategy.to_string()),
            ("outer_strategy".into(), outer_strategy.to_string()),
            ("replicas".into(), replicas.to_string()),
            ("context_parallel".into(), context_parallel.to_string()),
            ("tensor_parallel".into(), tensor_parallel.to_string()),
            ("expert_groups".into(), expert_groups.to_string()),
            ("precision".into(), precision.to_string()),
            ("wire".into(), wire.to_string()),
            ("transport".into(), transport.to_string()),
            ("fusion".into(), fusion.to_string()),
            ("overlap".into(), overlap.to_string()),
            ("prefetch".into(), prefetch.to_string()),
            ("keep".into(), keep.to_string()),
            ("offload".into(), format!("[{}]", Vec::from_iter(offload.iter().map(|kind| kind.name())).join(", "))),
            ("deterministic".into(), deterministic.to_string()),
            ("clip_grad".into(), clip_grad.to_string()),
            ("seed".into(), seed.to_string()),
            ("initial_loss_scale".into(), initial_loss_scale.to_string()),
            ("loss_scale_window".into(), loss_scale_window.to_string()),
            ("max_skipped_steps".into(), max_skipped_steps.to_string()),
        ]
    }

    /// The [`settings`](Self::settings) that differ from the defaults.
    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn changed_settings(&self) -> Vec<(String, String)> {
        let defaults = Self::new().settings();
        self.settings().into_iter().filter(|setting| !defaults.contains(setting)).collect()
    }
}

/// The precision that `options` name. It is no method, so that `flatshard` does not export it.
pub fn chosen_precision(options: &Options) -> Precision {
    options.precision
}
