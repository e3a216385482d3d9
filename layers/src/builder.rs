//! Declares the parameters and buffers of layers in a [`ModelSpec`].
//!
//! Note [Buffers share memory by name]
//! Each buffer has one meaning. Those that are declared under one name share one allocation, as large as the largest,
//! so they must never be live at once. That is how all blocks use the same scratch memory, and how recomputation keeps
//! the activations of one block only. Two names serve buffers of several meanings:
//!
//! | name | in the forward pass | in the backward pass |
//! |---|---|---|
//! | [`NORMED`] | a norm's output | a sublayer's `dy` after a post-norm, its `dx`, and the norm's output again |
//! | [`RESIDUAL`] | what a block has yet to add to the hidden states | the gradient of the hidden states |

use std::collections::HashMap;

use flatshard_fsdp::{ActivationId, Element, Init, ModelSpec, ParamId, UnitId};
use flatshard_kernels::DType;

use crate::buffer::{Buffer, ZEROED};

pub(crate) const NORMED: &str = "normed";
pub(crate) const RESIDUAL: &str = "residual";

pub(crate) const F32: Element = Element::Fixed(DType::F32);
pub(crate) const U32: Element = Element::Fixed(DType::U32);

/// What the forward pass keeps for the backward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keep {
    /// Whatever is not as cheap to compute again as to read.
    Activations,
    /// Each block's input, from which the backward pass recomputes the rest.
    BlockInputs,
    /// There is no backward pass.
    Nothing,
}

/// What decides the sizes of buffers.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The most sequences of a micro-batch.
    pub sequences: usize,
    /// The most tokens of a sequence.
    pub seq_length: usize,
    /// What is kept for the backward pass.
    pub keep: Keep,
    /// Whether linear layers multiply in FP8 if that is the engine's precision.
    pub fp8: bool,
    /// How many logits may exist at once.
    pub logits_at_once: usize,
}

impl Settings {
    /// The tokens of a full micro-batch.
    pub(crate) fn tokens(&self) -> usize {
        self.sequences * self.seq_length
    }
}

/// A declared parameter.
#[derive(Clone, Debug)]
pub struct Parameter {
    /// Its name in Transformers.
    pub name: String,
    /// Its shape there.
    pub shape: Vec<usize>,
    /// Whether it is not frozen.
    pub trained: bool,
}

struct Allocation {
    name: String,
    element: Element,
    len: usize,
}

/// What layers declare themselves in.
pub struct Builder<'a> {
    pub(crate) spec: &'a mut ModelSpec,
    pub(crate) settings: Settings,
    parameters: Vec<Parameter>,
    is_frozen: &'a dyn Fn(&str) -> bool,
    /// What comes before the names of the current unit's parameters.
    prefix: String,
    allocations: Vec<Allocation>,
    by_name: HashMap<String, usize>,
}

impl<'a> Builder<'a> {
    /// `is_frozen` is asked about each parameter's name.
    pub fn new(spec: &'a mut ModelSpec, settings: Settings, is_frozen: &'a dyn Fn(&str) -> bool) -> Self {
        Self {
            spec,
            settings,
            parameters: Vec::new(),
            is_frozen,
            prefix: String::new(),
            allocations: vec![Allocation { name: "FP8 scales".into(), element: F32, len: 0 }],
            by_name: HashMap::new(),
        }
    }

    /// Starts a unit, the names of whose parameters begin with `prefix`.
    pub fn unit(&mut self, name: &str, prefix: &str) -> UnitId {
        self.prefix = prefix.to_owned();
        self.spec.unit(name)
    }

    /// Declares the allocations, now that their sizes are known. Returns them, and all parameters.
    pub fn finish(self) -> (Vec<ActivationId>, Vec<Parameter>) {
        let declare = |Allocation { name, element, len }| self.spec.activation(name, element, 1, len);
        (self.allocations.into_iter().map(declare).collect(), self.parameters)
    }

    pub(crate) fn param(&mut self, unit: UnitId, name: &str, shape: &[usize], init: Init) -> ParamId {
        let name = format!("{}{name}", self.prefix);
        let id = self.spec.param(unit, &name, shape, init);
        let trained = !(self.is_frozen)(&name);
        if !trained {
            self.spec.freeze(id);
        }
        self.parameters.push(Parameter { name, shape: shape.to_vec(), trained });
        id
    }

    /// Whether any parameter so far is not frozen.
    pub(crate) fn trains_any(&self) -> bool {
        self.parameters.iter().rev().any(|parameter| parameter.trained)
    }

    pub(crate) fn has_backward(&self) -> bool {
        self.settings.keep != Keep::Nothing
    }

    /// One row for each token, in the compute precision. See Note [Buffers share memory by name].
    pub fn scratch(&mut self, name: &str, cols: usize) -> Buffer {
        self.scratch_of(name, Element::Compute, self.settings.tokens(), cols)
    }

    pub(crate) fn scratch_of(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Buffer {
        let allocation = *self.by_name.entry(name.to_owned()).or_insert(self.allocations.len());
        if allocation == self.allocations.len() {
            self.allocations.push(Allocation { name: name.to_owned(), element, len: 0 });
        }
        let len = &mut self.allocations[allocation].len;
        *len = rows.saturating_mul(cols).max(*len);
        Buffer { allocation, offset: 0, rows, cols }
    }

    /// Scratch memory that only the backward pass uses.
    pub(crate) fn backward_scratch(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Buffer {
        let rows = if self.has_backward() { rows } else { 0 };
        self.scratch_of(name, element, rows, cols)
    }

    /// One row for each token, which the backward pass reads.
    pub(crate) fn saved(&mut self, name: &str, cols: usize) -> Buffer {
        self.saved_of(name, Element::Compute, self.settings.tokens(), cols)
    }

    pub(crate) fn saved_of(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Buffer {
        match self.settings.keep {
            Keep::Activations => self.scratch_of(&format!("{}{name}", self.prefix), element, rows, cols),
            Keep::BlockInputs | Keep::Nothing => self.scratch_of(name, element, rows, cols),
        }
    }

    /// A block's input, which recomputation keeps too.
    pub(crate) fn block_input(&mut self, cols: usize) -> Buffer {
        match self.settings.keep {
            Keep::Activations | Keep::BlockInputs => self.scratch(&format!("{}input", self.prefix), cols),
            Keep::Nothing => self.scratch("input", cols),
        }
    }

    /// fp32 elements of the caller's own, which are zero at the start of each micro-batch.
    pub(crate) fn zeroed(&mut self, len: usize) -> Buffer {
        let offset = self.allocations[ZEROED].len;
        self.allocations[ZEROED].len += len;
        Buffer { allocation: ZEROED, offset, rows: 1, cols: len }
    }
}
