//! From a model's parameters and their grouping into units to an engine.

use std::collections::HashMap;
use std::fmt;

use candle_core::DType;
use candle_nn::VarBuilder;
use flatshard_collectives::World;
use flatshard_fsdp::{DeviceMesh, Fsdp, Init, ModelSpec, Optimizer, Options, ParamId, Precision, UnitId, Visit};
use flatshard_kernels::{Error, Result, ensure};

use super::memory::{self, DevicePair};
use super::model::{Model, Unit};
use super::param::Param;
use super::registry::{Registry, Request};
use super::sharded::Sharded;

type Setting = Box<dyn Fn(&mut ModelSpec, ParamId)>;
/// For each parameter, the first unit that chose it.
type Owners = Vec<Option<UnitId>>;
type AddOptimizer = Box<dyn FnOnce(flatshard_fsdp::Builder) -> flatshard_fsdp::Builder>;

/// Makes a [`Sharded`].
///
/// Its methods choose parameters by prefix. `"layers.1"` chooses `layers.1.mlp.weight` but not `layers.10.mlp.weight`,
/// a whole name chooses that parameter, and `""` chooses all. A prefix that chooses nothing is an error.
#[must_use]
pub struct Builder {
    options: Options,
    dtype: DType,
    device: candle_core::Device,
    registry: Registry,
    visits: Vec<(String, Vec<String>)>,
    settings: Vec<(String, Setting)>,
    may_be_unused: Vec<String>,
    add_optimizer: AddOptimizer,
}

impl Sharded {
    /// Starts to shard a model on this rank's device: the CPU, or with the feature `candle-cuda` a CUDA GPU.
    pub fn builder(options: Options, device: &candle_core::Device) -> Result<Builder> {
        Builder::new(options, device)
    }
}

impl Builder {
    fn new(options: Options, device: &candle_core::Device) -> Result<Self> {
        memory::check_device(device)?;
        let dtype = match flatshard_fsdp::chosen_precision(&options) {
            Precision::Fp32 => DType::F32,
            Precision::Bf16 => DType::BF16,
            Precision::Fp16 => DType::F16,
            other => return Err(Error::invalid(format_args!("candle cannot train in {other}: use bf16"))),
        };
        Ok(Self {
            options,
            dtype,
            device: device.clone(),
            registry: Registry::default(),
            visits: Vec::new(),
            settings: Vec::new(),
            may_be_unused: Vec::new(),
            add_optimizer: Box::new(|engine| engine),
        })
    }

    /// Where the model gets its parameters, in the type of the options' precision. Those that it asks for in `F32`
    /// stay in fp32 at every precision.
    ///
    /// They have values only inside [`MicroBatch::forward`](super::MicroBatch::forward). A constructor may clone,
    /// transpose, reshape or narrow them, but not compute with them. Their initial values follow candle's hints, and
    /// depend only on the options' seed and their names.
    pub fn var_builder(&self) -> VarBuilder<'static> {
        VarBuilder::from_backend(Box::new(self.registry.clone()), self.dtype, self.device.clone())
    }

    /// Adds the next unit in the order of the forward pass, with the parameters that its code uses.
    ///
    /// A parameter belongs to the first unit that chooses it. A later unit that chooses it too, as a tied head does,
    /// gathers that whole first unit beside its own. To run a unit twice in a pass, add it twice under one name.
    pub fn unit(mut self, name: impl Into<String>, prefixes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.visits.push((name.into(), prefixes.into_iter().map(Into::into).collect()));
        self
    }

    /// Applies one of [`ModelSpec`]'s settings to each chosen parameter: [`freeze`](ModelSpec::freeze),
    /// [`weight_decay`](ModelSpec::weight_decay) or [`learning_rate_factor`](ModelSpec::learning_rate_factor).
    pub fn configure(mut self, prefix: impl Into<String>, setting: impl Fn(&mut ModelSpec, ParamId) + 'static) -> Self {
        self.settings.push((prefix.into(), Box::new(setting)));
        self
    }

    /// Lets these parameters go through a step without a gradient, as an expert that got no token does. For any other,
    /// [`Step::finish`](super::Step::finish) returns an error.
    pub fn allow_unused(mut self, prefix: impl Into<String>) -> Self {
        self.may_be_unused.push(prefix.into());
        self
    }

    /// Sets the optimizer. Without one, the model can only be evaluated.
    pub fn optimizer(self, optimizer: impl Optimizer + 'static) -> Self {
        Self { add_optimizer: Box::new(|engine| engine.optimizer(optimizer)), ..self }
    }

    /// Allocates this rank's share and initialises it. Every rank must call it, after making the model.
    pub fn build(self, world: &World) -> Result<Sharded> {
        // The mistake may be this rank's alone, and the others would wait for it.
        self.assemble(world).inspect_err(|error| world.abort(error))
    }

    fn assemble(self, world: &World) -> Result<Sharded> {
        // The engine would count the gradient of one rank in each group, and lose the data of the others.
        ensure!(
            DeviceMesh::new(&self.options, world)?.model_parallel_size() == 1,
            "a candle model has no tensor or context parallelism: leave `Options::tensor_parallel` and \
             `Options::context_parallel` at 1"
        );
        let requests = self.registry.close();
        ensure!(!requests.is_empty(), "the model has no parameters: make it from `var_builder` before `build`");
        let mut spec = ModelSpec::new();
        let (units, owners) = self.declare_units(&mut spec, &requests)?;
        let mut params = Vec::new();
        for (request, owner) in requests.iter().zip(owners) {
            params.push(self.declare_param(&mut spec, request, owner)?);
        }
        for (prefix, setting) in &self.settings {
            for index in choose(&requests, prefix)? {
                setting(&mut spec, params[index].id);
            }
        }
        for prefix in &self.may_be_unused {
            for index in choose(&requests, prefix)? {
                params[index].may_be_unused = true;
            }
        }

        let devices = DevicePair::new(&self.device, world)?;
        let mut engine =
            (self.add_optimizer)(Fsdp::builder(spec).options(self.options)).build(world, devices.device())?;
        for (request, param) in requests.iter().zip(&params).filter(|(request, _)| request.init.native().is_none()) {
            let values = request.init.shape_values(engine.read_param(param.id)?).map_err(Error::caller)?;
            engine.write_param(param.id, &values)?;
        }
        for (param, spec) in params.iter_mut().zip(engine.spec().params()) {
            param.trained = !spec.is_frozen();
        }
        let by_tensor = params.iter().enumerate().map(|(index, param)| (param.tensor.id(), index)).collect();
        Ok(Sharded { engine, model: Model { world: world.clone(), devices, params, by_tensor, units } })
    }

    /// The units by name, and the one that owns each parameter.
    fn declare_units(&self, spec: &mut ModelSpec, requests: &[Request]) -> Result<(HashMap<String, Unit>, Owners)> {
        let mut units = HashMap::new();
        let mut owners = vec![None; requests.len()];
        let mut order = Vec::new();
        for (name, prefixes) in &self.visits {
            let unit = units.entry(name.clone()).or_insert_with(|| Unit { id: spec.unit(name), params: Vec::new() });
            order.push(unit.id);
            for prefix in prefixes {
                unit.params.extend(choose(requests, prefix)?);
            }
            unit.params.sort_unstable();
            unit.params.dedup();
            let mut others: Vec<_> = unit.params.iter().map(|&index| *owners[index].get_or_insert(unit.id)).collect();
            others.sort_unstable();
            others.dedup();
            for other in others {
                if other != unit.id {
                    spec.opens(unit.id, other);
                }
            }
        }
        let backward = order.iter().rev().copied().map(Visit::Backward);
        spec.route(order.iter().copied().map(Visit::Forward).chain(backward));
        Ok((units, owners))
    }

    fn declare_param(&self, spec: &mut ModelSpec, request: &Request, owner: Option<UnitId>) -> Result<Param> {
        let Request { name, tensor, init } = request;
        let unit = owner.ok_or_else(|| Error::invalid(format_args!("{name} is in no unit: give `unit` its prefix")))?;
        let id = spec.param(unit, name, tensor.dims(), init.native().unwrap_or(Init::normal(1.0)));
        if tensor.dtype() != self.dtype {
            let asked = tensor.dtype();
            let dtype = self.dtype;
            ensure!(asked == DType::F32, "{name} is {asked:?}, and the precision is {dtype:?}: make them agree");
            spec.keep_f32(id);
        }
        ensure!(tensor.device().same_device(&self.device), "{name} is on another device than the builder's");
        Ok(Param { name: name.clone(), tensor: tensor.clone(), id, trained: true, may_be_unused: false })
    }
}

fn choose(requests: &[Request], prefix: &str) -> Result<Vec<usize>> {
    let path = prefix.trim_end_matches('.');
    let below = |name: &str| name.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'));
    let chosen: Vec<_> = (0..requests.len()).filter(|&index| path.is_empty() || below(&requests[index].name)).collect();
    ensure!(!chosen.is_empty(), "no parameter has the prefix {prefix:?}: their names are like {}", requests[0].name);
    Ok(chosen)
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("options", &self.options).field("units", &self.visits).finish_non_exhaustive()
    }
}
