//! Declares the parameters and buffers of layers in a [`ModelSpec`].

mod buffers;
mod parameters;

use std::collections::HashMap;

use flatshard_fsdp::{Element, MeshAxis, ModelSpec, UnitId};
use flatshard_kernels::{DType, Error, Result, ensure};

use self::buffers::Allocation;
use self::parameters::Stack;
pub(crate) use self::parameters::{FirstGraph, Parameter, Role};
use crate::handles::Rows;
use crate::options::ModelOptions;
use crate::parallel::{Pass, Scope};

pub(crate) const F32: Element = Element::Fixed(DType::F32);
pub(crate) const U32: Element = Element::Fixed(DType::U32);

/// The most rows or columns of a parameter or value, which keeps products of sizes far from overflow.
const MAX_SIZE: usize = 1 << 30;

/// A collective that a layer runs. `len` is that of its larger buffer in a full micro-batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Collective {
    pub pass: Pass,
    pub axis: MeshAxis,
    pub element: Element,
    pub len: usize,
}

#[derive(Debug)]
pub(crate) struct DeclaredUnit {
    pub id: UnitId,
    /// Whether a layer keeps buffers for the backward pass.
    pub saves: bool,
    pub collectives: Vec<Collective>,
    /// How often each name of a buffer has been given out in it.
    uses: HashMap<String, usize>,
    opened: Vec<usize>,
}

/// What layers declare themselves in.
pub(crate) struct Builder<'a> {
    pub spec: &'a mut ModelSpec,
    pub options: ModelOptions,
    pub parameters: Vec<Parameter>,
    pub units: Vec<DeclaredUnit>,
    /// The index of the current layer's unit.
    pub unit: usize,
    /// What the current layer has a row for.
    pub rows: Rows,
    /// Which of those rows its buffers hold.
    pub scope: Scope,
    /// What comes before the names of its parameters.
    pub prefix: String,
    /// How many trained parameters have been declared or shared so far.
    pub trained_uses: usize,
    pub dropout_sites: u64,
    /// The whole names of the linear layers that could take an adapter.
    pub linear_modules: Vec<String>,
    /// For each tied head, the name that its weight would have, and that of its table.
    pub tied_heads: Vec<[String; 2]>,
    /// Whether a parameter's name stands for the earlier one that has it.
    pub ties: bool,
    /// If this is a model's second graph, which generates: what it takes over from the first.
    pub first_graph: Option<FirstGraph>,
    /// An error in declaring the current layer's parameters.
    pub mistake: Option<Error>,
    parameters_by_name: HashMap<String, usize>,
    stacks: Vec<Stack>,
    allocations: Vec<Allocation>,
    allocations_by_name: HashMap<String, usize>,
}

impl<'a> Builder<'a> {
    pub fn new(spec: &'a mut ModelSpec, options: &ModelOptions) -> Self {
        Self {
            spec,
            options: options.clone(),
            parameters: Vec::new(),
            units: Vec::new(),
            unit: 0,
            rows: Rows::Tokens,
            scope: Scope::Own,
            prefix: String::new(),
            trained_uses: 0,
            dropout_sites: 0,
            linear_modules: Vec::new(),
            tied_heads: Vec::new(),
            ties: false,
            first_graph: None,
            mistake: None,
            parameters_by_name: HashMap::new(),
            stacks: Vec::new(),
            allocations: vec![Allocation::new("FP8 scales", F32)],
            allocations_by_name: HashMap::new(),
        }
    }

    pub fn start_unit(&mut self, name: &str) {
        self.unit = self.units.len();
        self.prefix.clear();
        let known = self.first_graph.as_ref().and_then(|first| first.units.get(self.unit).copied());
        let id = known.unwrap_or_else(|| self.spec.unit(name));
        self.units.push(DeclaredUnit {
            id,
            saves: false,
            collectives: Vec::new(),
            uses: HashMap::new(),
            opened: Vec::new(),
        });
    }

    /// Whether the current layer's matmuls are in FP8, if it allows that.
    pub fn trains_in_fp8(&self) -> bool {
        let options = &self.options;
        // Frozen weights stay in bf16.
        let has_fp8_weights = options.fp8 == Some(true) && options.has_backward() && options.lora.is_none();
        self.first_graph.as_ref().map_or(has_fp8_weights, |first| first.has_fp8_weights) && self.rows == Rows::Tokens
    }

    /// Notes a collective of the current layer, unless it has no other rank.
    pub fn collective(&mut self, pass: Pass, axis: MeshAxis, element: Element, len: usize) {
        let ranks = match axis {
            MeshAxis::Tensor => self.options.tensor_parallel,
            MeshAxis::Context => self.options.context_parallel,
            _ => self.options.expert_groups,
        };
        if ranks > 1 {
            self.units[self.unit].collectives.push(Collective { pass, axis, element, len });
        }
    }

    pub fn in_scope<T>(&mut self, scope: Scope, declare: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.scope, scope);
        let declared = declare(self);
        self.scope = before;
        declared
    }

    /// A number that no other dropout has, even in another graph of the same spec.
    pub fn dropout_site(&mut self) -> u64 {
        self.dropout_sites += 1;
        (self.spec.params().len() as u64) << 32 | self.dropout_sites
    }

    /// The current layer's rows in a full micro-batch.
    pub fn row_count(&self) -> usize {
        let rows = match self.rows {
            Rows::Tokens => self.options.tokens(),
            Rows::Samples => self.options.samples,
        };
        self.options.rows_in(self.scope, rows)
    }
}

pub(crate) fn check_size(what: &str, size: usize) -> Result<()> {
    ensure!((1..=MAX_SIZE).contains(&size), "{what} must be from 1 to {MAX_SIZE}, not {size}");
    Ok(())
}
