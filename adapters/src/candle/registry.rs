//! The parameters that a model asks its `VarBuilder` for, and their initialisation.

use std::collections::HashMap;
use std::f64::consts::FRAC_1_SQRT_2;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Shape, Tensor, bail};
use candle_nn::Init;
use candle_nn::init::NormalOrUniform;
use candle_nn::var_builder::SimpleBackend;
use parking_lot::Mutex;

use super::memory;

/// A parameter as the model asked for it.
pub(super) struct Request {
    pub(super) name: String,
    /// The variable that the model holds. It has values only during a visit.
    pub(super) tensor: Tensor,
    pub(super) init: Initializer,
}

#[derive(Default)]
struct Requests {
    list: Vec<Request>,
    by_name: HashMap<String, usize>,
    closed: bool,
}

/// A `VarBuilder` backend that hands out variables without values, and notes them.
#[derive(Clone, Default)]
pub(super) struct Registry(Arc<Mutex<Requests>>);

impl Registry {
    /// All requests, in their order. Later ones are refused.
    pub(super) fn close(&self) -> Vec<Request> {
        std::mem::replace(&mut *self.0.lock(), Requests { closed: true, ..Requests::default() }).list
    }
}

impl SimpleBackend for Registry {
    fn get(&self, shape: Shape, name: &str, hint: Init, dtype: DType, device: &Device) -> Result<Tensor> {
        let requests = &mut *self.0.lock();
        if requests.closed {
            bail!("{name} comes too late to be sharded: make the whole model before `build`")
        }
        if let Some(&index) = requests.by_name.get(name) {
            let first = &requests.list[index].tensor;
            if (first.shape(), first.dtype()) != (&shape, dtype) {
                bail!(
                    "{name} is {:?} {:?}, and is asked for again as {dtype:?} {shape:?}",
                    first.dtype(),
                    first.shape()
                )
            }
            return Ok(first.clone());
        }
        let init = Initializer::new(hint, &shape);
        let tensor = memory::vacant_variable(shape, dtype, device)?;
        requests.by_name.insert(name.to_owned(), requests.list.len());
        requests.list.push(Request { name: name.to_owned(), tensor: tensor.clone(), init });
        Ok(tensor)
    }

    fn get_unchecked(&self, name: &str, _: DType, _: &Device) -> Result<Tensor> {
        bail!("{name} needs a shape to be sharded: use `get` instead of `get_unchecked`")
    }

    fn contains_tensor(&self, name: &str) -> bool {
        self.0.lock().by_name.contains_key(name)
    }
}

/// The distribution of a parameter's initial values.
#[derive(Clone, Copy)]
pub(super) enum Initializer {
    Constant(f64),
    Normal { mean: f64, deviation: f64 },
    Uniform { low: f64, high: f64 },
}

impl Initializer {
    fn new(hint: Init, shape: &Shape) -> Self {
        match hint {
            Init::Const(value) => Self::Constant(value),
            Init::Randn { mean, stdev } => Self::Normal { mean, deviation: stdev },
            Init::Uniform { lo, up } => Self::Uniform { low: lo, high: up },
            Init::Kaiming { dist, fan, non_linearity } => {
                let deviation = non_linearity.gain() / (fan.for_shape(shape).max(1) as f64).sqrt();
                let bound = 3f64.sqrt() * deviation;
                match dist {
                    NormalOrUniform::Normal => Self::Normal { mean: 0.0, deviation },
                    NormalOrUniform::Uniform => Self::Uniform { low: -bound, high: bound },
                }
            }
        }
    }

    /// The engine's own name for it, if it has one.
    pub(super) fn native(self) -> Option<flatshard_fsdp::Init> {
        match self {
            Self::Constant(value) => Some(flatshard_fsdp::Init::constant(value as f32)),
            Self::Normal { mean: 0.0, deviation } => Some(flatshard_fsdp::Init::normal(deviation as f32)),
            _ => None,
        }
    }

    /// Turns the engine's standard normal values into these. candle's own generator cannot be seeded on a CPU, so it
    /// would give each rank other values.
    pub(super) fn shape_values(self, normal: Vec<f32>) -> Result<Vec<f32>> {
        let normal = Tensor::new(normal, &Device::Cpu)?;
        let values = match self {
            Self::Constant(value) => normal.affine(0.0, value),
            Self::Normal { mean, deviation } => normal.affine(deviation, mean),
            Self::Uniform { low, high } => {
                (normal * FRAC_1_SQRT_2)?.erf()?.affine((high - low) / 2.0, (high + low) / 2.0)
            }
        };
        values?.to_vec1()
    }
}
