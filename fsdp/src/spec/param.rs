//! What is declared of a parameter.

use crate::hash::mix;
use crate::{ParamId, UnitId};

/// A parameter's first values. They depend only on the seed, its name and each element's index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Init(pub(crate) Fill);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fill {
    Constant(f32),
    Normal(f32),
}

impl Init {
    /// One value everywhere.
    pub fn constant(value: f32) -> Self {
        Self(Fill::Constant(value))
    }

    /// Normally distributed around zero.
    pub fn normal(standard_deviation: f32) -> Self {
        Self(Fill::Normal(standard_deviation))
    }
}

/// How a parameter is cut along the tensor axis.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Split {
    pub(crate) dim: usize,
    pub(crate) sections: Vec<usize>,
}

/// What was declared of one parameter.
#[derive(Clone, Debug)]
pub struct ParamSpec {
    pub(super) id: ParamId,
    pub(crate) index: usize,
    pub(crate) name: String,
    pub(crate) unit: UnitId,
    pub(crate) shape: Vec<usize>,
    pub(crate) init: Init,
    pub(crate) frozen: bool,
    pub(crate) keep_f32: bool,
    pub(crate) allows_fp8: bool,
    pub(crate) allows_new_rows: bool,
    pub(crate) allows_missing: bool,
    pub(crate) experts: bool,
    pub(crate) split: Option<Split>,
    pub(crate) has_partial_gradient: bool,
    pub(crate) has_gradient_kernels: bool,
    pub(crate) is_base: bool,
    pub(super) is_embedding_or_output: bool,
    pub(crate) rate_factor: f64,
    pub(crate) weight_decay: Option<f64>,
}

impl ParamSpec {
    pub(super) fn new(id: ParamId, index: usize, name: String, unit: UnitId, shape: Vec<usize>, init: Init) -> Self {
        Self {
            id,
            index,
            name,
            unit,
            shape,
            init,
            frozen: false,
            keep_f32: false,
            allows_fp8: false,
            allows_new_rows: false,
            allows_missing: false,
            experts: false,
            split: None,
            has_partial_gradient: false,
            has_gradient_kernels: true,
            is_base: false,
            is_embedding_or_output: false,
            rate_factor: 1.0,
            weight_decay: None,
        }
    }

    /// Its handle.
    pub fn id(&self) -> ParamId {
        self.id
    }

    /// Its name, which checkpoints use too.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The shape of the whole tensor.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The number of elements of the whole tensor.
    pub fn elements(&self) -> usize {
        self.shape.iter().fold(1, |product, &size| product.saturating_mul(size))
    }

    /// Whether training leaves it alone.
    pub fn is_frozen(&self) -> bool {
        self.frozen
    }

    /// Whether it is a [base weight](crate::ModelSpec::base_weight), which checkpoints leave out.
    pub fn is_base(&self) -> bool {
        self.is_base
    }

    /// Random bits that follow from a seed and its name.
    pub(crate) fn key(&self, seed: u64) -> u64 {
        self.name.bytes().fold(mix(seed), |key, byte| mix(key ^ u64::from(byte)))
    }

    /// Whether it was [declared so](crate::ModelSpec::embedding_or_output).
    pub fn is_embedding_or_output(&self) -> bool {
        self.is_embedding_or_output
    }
}

/// [Adjacent](super::ModelSpec::adjacent) parameters.
#[derive(Clone, Debug)]
pub(crate) struct Stack {
    pub(crate) id: ParamId,
    pub(crate) members: Vec<usize>,
    /// The rows of zeros after each member, or for vectors the elements.
    pub(crate) padding: Vec<usize>,
}
