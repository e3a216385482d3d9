//! Optimizers, which see one shard of one parameter at a time, and whole matrices or sums if they ask.

mod adamw;
mod ema;
mod matrices;
mod muon;
mod needs;
mod sgd;
mod shard;

use std::collections::BTreeMap;
use std::fmt;

pub use adamw::AdamW;
pub use ema::Ema;
use flatshard_kernels::{DType, Result, ensure};
pub use matrices::Matrices;
pub use muon::Muon;
pub use needs::Needs;
pub(crate) use needs::OptimizerNeeds;
pub use sgd::Sgd;
pub use shard::Shard;
pub(crate) use shard::Sums;

use crate::ParamSpec;

/// The first values of one of an optimizer's [optional states](Optimizer::optional_states).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StateInit {
    /// As any other state.
    Zeros,
    /// A copy of the main weights. It follows weights that are loaded or written before its first update.
    Weights,
}

/// An update rule whose state the engine allocates, shards and saves.
///
/// ```
/// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
/// /// Moves each weight against the sign of its gradient.
/// #[derive(Debug)]
/// struct SignSgd;
///
/// impl Optimizer for SignSgd {
///     fn state_names(&self) -> Vec<String> {
///         Vec::new()
///     }
///
///     fn learning_rate(&self) -> f64 {
///         0.25
///     }
///
///     fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
///         let stream = shard.stream();
///         let rate = shard.learning_rate() as f32;
///         let mut weights = stream.read::<f32>(shard.weights())?;
///         let grads = stream.read::<f32>(shard.grad())?;
///         weights.iter_mut().zip(grads).for_each(|(weight, grad)| *weight -= rate * grad.signum());
///         stream.write(shard.weights(), &weights)
///     }
/// }
///
/// # let mut spec = ModelSpec::new();
/// # let device = Device::cpu();
/// # let layer = spec.unit("layer");
/// # let weight = spec.param(layer, "weight", [1, 2], Init::constant(1.0));
/// let mut fsdp = Fsdp::builder(spec).optimizer(SignSgd).build(&World::alone(), &device)?;
/// # let gradient = device.tensor(&[3.0f32, -7.0], 1, 2)?;
/// # let mut step = fsdp.step(1)?;
/// # step.micro_batch()?.backward(layer, |unit| unit.main_grad(weight)?.accumulate(gradient.view()))?;
/// # step.finish(1)?;
/// # assert_eq!(fsdp.read_param(weight)?, [0.75, 1.25]);
/// # Ok::<(), Error>(())
/// ```
pub trait Optimizer: fmt::Debug + Send {
    /// The names of its values per element, which start as zeros. They must differ, and hold no `/`.
    fn state_names(&self) -> Vec<String>;

    /// The type of one of those states: fp32 or bf16. A checkpoint of either loads as the other.
    fn state_dtype(&self, _name: &str) -> DType {
        DType::F32
    }

    /// Whether a parameter has one of those states. Only then is there memory for it.
    fn has_state(&self, _name: &str, _param: &ParamSpec) -> bool {
        true
    }

    /// What it needs to see of a parameter beyond a rank's own shard.
    fn needs(&self, _param: &ParamSpec) -> Needs {
        Needs::new()
    }

    /// Those of its states that a checkpoint may lack, so that a run under way can gain them, and how each starts, there
    /// and in a new run.
    fn optional_states(&self) -> Vec<(String, StateInit)> {
        Vec::new()
    }

    /// The rate until [`Fsdp::set_learning_rate`](crate::Fsdp::set_learning_rate) sets another.
    fn learning_rate(&self) -> f64;

    /// Its other settings, as names and values. Ranks compare them at start, along with the rate and the states' names.
    fn settings(&self) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// Refuses settings that cannot work, before anything is allocated.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// For a parameter with [`needs`](Self::needs), this comes first: it writes [`Shard::direction`], and adds to the
    /// [sums](Shard::add_to_sum). It may change the states, and not the weights.
    fn prepare(&mut self, _shard: &Shard<'_>) -> Result<()> {
        Ok(())
    }

    /// Changes whole matrices of that direction in place, on the one rank that the engine has given them to.
    fn transform(&mut self, _matrices: &Matrices<'_>) -> Result<()> {
        Ok(())
    }

    /// Queues the update of [`Shard::weights`] on [`Shard::stream`].
    ///
    /// Only the ranks that keep a part of the parameter are called for it, so a collective in here is an error. A part
    /// that is [offloaded](crate::Offload) comes in several shards. What it keeps in `self` is not saved.
    fn update(&mut self, shard: &Shard<'_>) -> Result<()>;

    /// Takes the place of [`update`](Self::update) for a trained parameter that got no gradient on any rank, for state
    /// that moves on with every step. The shard's weights are read-only. A skipped step calls neither.
    fn update_without_grad(&mut self, _shard: &Shard<'_>) -> Result<()> {
        Ok(())
    }

    /// Whether `update` is sure to leave the final weights in [`Shard::take_compute_weights`] if it takes them, which
    /// spares the engine a pass. An optimizer that edits the weights after another has run must not say so.
    fn writes_compute_weights(&self) -> bool {
        false
    }
}

/// For an optimizer that is chosen at run time.
impl<T: Optimizer + ?Sized> Optimizer for Box<T> {
    fn state_names(&self) -> Vec<String> {
        (**self).state_names()
    }

    fn state_dtype(&self, name: &str) -> DType {
        (**self).state_dtype(name)
    }

    fn has_state(&self, name: &str, param: &ParamSpec) -> bool {
        (**self).has_state(name, param)
    }

    fn needs(&self, param: &ParamSpec) -> Needs {
        (**self).needs(param)
    }

    fn prepare(&mut self, shard: &Shard<'_>) -> Result<()> {
        (**self).prepare(shard)
    }

    fn transform(&mut self, matrices: &Matrices<'_>) -> Result<()> {
        (**self).transform(matrices)
    }

    fn optional_states(&self) -> Vec<(String, StateInit)> {
        (**self).optional_states()
    }

    fn learning_rate(&self) -> f64 {
        (**self).learning_rate()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        (**self).settings()
    }

    fn validate(&self) -> Result<()> {
        (**self).validate()
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        (**self).update(shard)
    }

    fn update_without_grad(&mut self, shard: &Shard<'_>) -> Result<()> {
        (**self).update_without_grad(shard)
    }

    fn writes_compute_weights(&self) -> bool {
        (**self).writes_compute_weights()
    }
}

/// What all ranks must agree on.
pub(crate) fn optimizer_settings(optimizer: &dyn Optimizer) -> Vec<(String, String)> {
    let mut settings = optimizer.settings();
    settings.push(("learning_rate", optimizer.learning_rate().to_string()));
    settings.push(("state_names", format!("[{}]", optimizer.state_names().join(", "))));
    let dtypes = optimizer.state_names().into_iter().map(|name| optimizer.state_dtype(&name).to_string());
    settings.push(("state_dtype", format!("[{}]", dtypes.collect::<Vec<_>>().join(", "))));
    let optional = optimizer.optional_states().into_iter().map(|(name, init)| match init {
        StateInit::Zeros => format!("{name} from zeros"),
        StateInit::Weights => format!("{name} from the weights"),
    });
    settings.push(("optional_states", format!("[{}]", optional.collect::<Vec<_>>().join(", "))));
    settings.into_iter().map(|(name, value)| (format!("the optimizer's {name}"), value)).collect()
}

pub(crate) fn check_non_negative(name: &str, value: f64) -> Result<()> {
    ensure!(value >= 0.0 && value.is_finite(), "the {name} is {value}: give a finite one of at least 0");
    Ok(())
}

/// A checkpoint's tensors are named `optimizer/STATE/PARAMETER`, and no two may get one name.
pub(crate) fn check_state_names(names: &[String], optional: &BTreeMap<String, StateInit>) -> Result<()> {
    for (index, name) in names.iter().enumerate() {
        ensure!(!name.contains('/'), "the optimizer's state {name:?} has a slash in its name: rename it");
        ensure!(!names[..index].contains(name), "the optimizer has two states named {name:?}: rename one");
    }
    for name in optional.keys() {
        ensure!(names.contains(name), "the optimizer's optional state {name:?} is not in its `state_names`: add it");
    }
    Ok(())
}
