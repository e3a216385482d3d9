//! Declares the parameters and buffers of layers in a [`ModelSpec`].
//!
//! Note [Buffers share memory by name]
//! Each buffer has one meaning. Those that are declared under one name share one allocation, as large as the largest,
//! so they must never be live at once. That is how all layers use the same scratch memory, and how recomputation keeps
//! the activations of one unit only.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use flatshard_fsdp::generation::{Lifetime, SpecGeneration};
use flatshard_fsdp::{ActivationId, Element, Init, MeshAxis, ModelSpec, ParamId, UnitId, Visit};
use flatshard_kernels::{DType, Error, Result, ensure};

use crate::buffer::{Buffer, ZEROED};
use crate::handles::Rows;
use crate::options::ModelOptions;
use crate::parallel::{Pass, Scope};

pub(crate) const F32: Element = Element::Fixed(DType::F32);
pub(crate) const U32: Element = Element::Fixed(DType::U32);

/// The most rows or columns of a parameter or value, which keeps products of sizes far from overflow.
const MAX_SIZE: usize = 1 << 30;

/// How the ranks that work on one micro-batch use a parameter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Role {
    /// Each has all of it, and uses it on its own rows.
    OnOwnRows,
    /// Each has all of it, and uses it on all rows.
    OnAllRows,
    /// Each rank of a tensor group has its share of each section of one dimension.
    Split { dim: usize, sections: Vec<usize> },
    /// Each rank of the expert axis has its share of the first dimension, and uses it on the rows that it is sent.
    Experts,
}

/// One that a layer runs. `len` is that of its larger buffer in a full micro-batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Collective {
    pub pass: Pass,
    pub axis: MeshAxis,
    pub element: Element,
    pub len: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Parameter {
    pub name: String,
    pub shape: Vec<usize>,
    pub is_trained: bool,
    pub id: ParamId,
    unit: usize,
    role: Role,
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

struct Allocation {
    name: String,
    element: Element,
    len: usize,
    /// The only ones that use it, if it is kept from a forward to a backward visit.
    visits: Vec<Visit>,
    /// Whether its values must outlast a pass.
    is_lasting: bool,
}

impl Allocation {
    fn new(name: &str, element: Element) -> Self {
        Self { name: name.to_owned(), element, len: 0, visits: Vec::new(), is_lasting: false }
    }
}

/// The units and weights of a graph, for a second one to use. See Note [Generation has a graph of its own].
#[derive(Clone)]
pub(crate) struct FirstGraph {
    pub units: Vec<UnitId>,
    pub stacks: Vec<Stack>,
    pub has_fp8_weights: bool,
}

/// Adjacent parameters, each with its rows of zeros, and their id together.
type Stack = (Vec<(ParamId, usize)>, ParamId);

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
    /// Of the current layer's parameters.
    pub mistake: Option<Error>,
    parameters_by_name: HashMap<String, usize>,
    stacks: Vec<Stack>,
    allocations: Vec<Allocation>,
    by_name: HashMap<String, usize>,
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
            by_name: HashMap::new(),
        }
    }

    /// Makes it declare no unit and no parameter, and use those of an earlier graph with the same layers.
    pub fn follow(&mut self, first: &FirstGraph, parameters: &[Parameter]) {
        self.parameters = parameters.iter().map(|known| Parameter { is_trained: false, ..known.clone() }).collect();
        self.parameters_by_name = parameters.iter().map(|known| known.name.clone()).zip(0..).collect();
        self.stacks.clone_from(&first.stacks);
        self.first_graph = Some(first.clone());
        self.ties = true;
    }

    /// What a second graph would take over.
    pub fn as_first_graph(&mut self) -> FirstGraph {
        self.rows = Rows::Tokens;
        FirstGraph {
            units: self.units.iter().map(|unit| unit.id).collect(),
            stacks: self.stacks.clone(),
            has_fp8_weights: self.trains_in_fp8(),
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

    /// Declares the allocations, now that their sizes are known.
    pub fn allocate(&mut self) -> Vec<ActivationId> {
        let lifetime = match (&self.first_graph, self.options.generation) {
            (Some(_), _) => Lifetime::Generation,
            (None, Some(_)) => Lifetime::Pass,
            (None, None) => Lifetime::Always,
        };
        let declare = |Allocation { name, element, len, visits, is_lasting }| {
            let id = match visits.is_empty() || lifetime == Lifetime::Generation {
                true => self.spec.activation(name, element, 1, len),
                false => self.spec.saved_activation(name, element, 1, len, &visits),
            };
            self.spec.set_lifetime(id, if is_lasting { Lifetime::Always } else { lifetime });
            id
        };
        self.allocations.drain(..).map(declare).collect()
    }

    /// Says that generation may not overwrite it.
    pub fn lasting(&mut self, buffer: Buffer) -> Buffer {
        self.allocations[buffer.allocation].is_lasting = true;
        buffer
    }

    pub fn param(&mut self, name: &str, shape: &[usize], init: Init, role: Role) -> ParamId {
        let name = format!("{}{name}", self.prefix);
        if self.ties {
            match self.tied_param(&name, shape, &role) {
                Ok(id) => return id,
                Err(error) => self.mistake = Some(error),
            }
        } else if self.parameters_by_name.insert(name.clone(), self.parameters.len()).is_some() {
            let remedy = "rename one, or to share it, add the second layer within `Graph::tied`";
            self.mistake = Some(Error::invalid(format_args!("two parameters are named {name}; {remedy}")));
        }
        let id = self.spec.param(self.units[self.unit].id, &name, shape, init);
        let is_trained = !self.options.freezes(&name);
        if !is_trained {
            self.spec.freeze(id);
        }
        if self.options.is_base(&name) {
            self.spec.base_weight(id);
        }
        if let Role::Split { dim, sections } = &role {
            self.spec.split_sections(id, *dim, sections);
        }
        if role == Role::Experts {
            self.spec.experts(id);
        }
        if role != Role::OnAllRows {
            self.spec.partial_gradient(id);
        }
        self.trained_uses += usize::from(is_trained);
        self.parameters.push(Parameter { name, shape: shape.to_vec(), is_trained, id, unit: self.unit, role });
        id
    }

    /// Whether it is, or for adjacent parameters any of them.
    pub fn is_trained(&self, id: ParamId) -> bool {
        match self.stacks.iter().rev().find(|&&(_, stack)| stack == id) {
            Some((members, _)) => members.iter().any(|&(member, _)| self.is_trained(member)),
            None => self.parameters.iter().rev().any(|parameter| parameter.id == id && parameter.is_trained),
        }
    }

    /// Whether the current layer's matmuls are in FP8, if it allows that.
    pub fn trains_in_fp8(&self) -> bool {
        let options = &self.options;
        // Frozen weights stay in bf16.
        let has_fp8_weights = options.fp8 == Some(true) && options.has_backward() && options.lora.is_none();
        self.first_graph.as_ref().map_or(has_fp8_weights, |first| first.has_fp8_weights) && self.rows == Rows::Tokens
    }

    /// That of a table with a row for each word.
    pub fn vocabulary_role(&self, words: usize) -> Role {
        let ranks = self.options.tensor_parallel;
        if ranks > 1 && words >= ranks { Role::Split { dim: 0, sections: vec![words] } } else { Role::OnOwnRows }
    }

    /// Notes a collective of the current layer, unless it has no other rank.
    pub fn collective(&mut self, pass: Pass, axis: MeshAxis, element: Element, len: usize) {
        let ranks = match axis {
            MeshAxis::Tensor => self.options.tensor_parallel,
            MeshAxis::Context => self.options.context_parallel,
            _ => self.options.expert_parallel,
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

    /// These parameters as one, whose rows lie end to end, with so many rows of zeros after each.
    pub fn adjacent(&mut self, members: Vec<(ParamId, usize)>) -> ParamId {
        if let [(only, 0)] = members[..] {
            return only;
        }
        if let Some(&(_, stack)) = self.stacks.iter().rev().find(|(known, _)| self.ties && *known == members) {
            return stack;
        }
        let stack = self.spec.adjacent_with_padding(&members);
        self.stacks.push((members, stack));
        stack
    }

    /// A parameter whose gradient the engine's own kernels accumulate, which saves the peer transport a buffer.
    pub fn matrix(&mut self, name: &str, shape: &[usize], init: Init, role: Role) -> ParamId {
        let id = self.param(name, shape, init, role);
        // An earlier layer that it is tied to may have kernels of its own.
        if !self.ties {
            self.spec.gradient_kernels(id, false);
        }
        id
    }

    /// An earlier parameter with this whole name and shape, for the current layer too.
    pub fn tied_param(&mut self, name: &str, shape: &[usize], role: &Role) -> Result<ParamId> {
        let found = self.parameters_by_name.get(name).map(|&index| &self.parameters[index]);
        let parameter = found.ok_or_else(|| Error::invalid(format_args!("no earlier parameter is called {name}")))?;
        ensure!(parameter.shape == shape, "{name} is {:?}, so it cannot be tied as {shape:?}", parameter.shape);
        ensure!(
            parameter.role == *role || self.options.model_parallel_size() == 1,
            "{name} cannot be tied here, since the two layers cut it differently across the tensor-parallel and \
             context-parallel ranks; tie it to a layer of its own kind"
        );
        if parameter.unit != self.unit
            && self.first_graph.is_none()
            && !self.units[self.unit].opened.contains(&parameter.unit)
        {
            self.spec.opens(self.units[self.unit].id, self.units[parameter.unit].id);
            self.units[self.unit].opened.push(parameter.unit);
        }
        self.trained_uses += usize::from(parameter.is_trained);
        Ok(parameter.id)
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

    /// With the current layer's rows, in the compute precision. See Note [Buffers share memory by name].
    pub fn scratch(&mut self, name: &str, cols: usize) -> Buffer {
        self.scratch_of(name, Element::Compute, self.row_count(), cols)
    }

    pub fn scratch_of(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Buffer {
        let allocation = *self.by_name.entry(name.to_owned()).or_insert(self.allocations.len());
        if allocation == self.allocations.len() {
            self.allocations.push(Allocation::new(name, element));
        }
        let len = &mut self.allocations[allocation].len;
        *len = rows.saturating_mul(cols).max(*len);
        Buffer { allocation, offset: 0, rows, cols, per: self.rows, scope: self.scope }
    }

    /// Scratch memory that only the backward pass uses.
    pub fn backward_scratch(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Buffer {
        let rows = if self.options.has_backward() { rows } else { 0 };
        self.scratch_of(name, element, rows, cols)
    }

    /// With the current layer's rows, in memory that nothing shares.
    pub fn unshared(&mut self, name: &str, element: Element, cols: usize) -> Buffer {
        self.scratch_of(&format!("{name} #{}", self.allocations.len()), element, self.row_count(), cols)
    }

    /// With the current layer's rows, for its backward pass to read.
    pub fn saved(&mut self, name: &str, cols: usize) -> Buffer {
        self.saved_of(name, Element::Compute, self.row_count(), cols)
    }

    pub fn saved_of(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Buffer {
        self.units[self.unit].saves = true;
        let name = self.numbered(name);
        if !self.options.has_backward() || self.options.recompute {
            return self.scratch_of(&name, element, rows, cols);
        }
        let buffer = self.scratch_of(&format!("{name} of unit {}", self.unit), element, rows, cols);
        self.limit_to_visits(buffer, self.unit..=self.unit, self.unit..=self.unit);
        buffer
    }

    /// Says that only these units' forward and backward visits use an unshared buffer, so that it can be offloaded.
    pub fn limit_to_visits(&mut self, buffer: Buffer, forward: RangeInclusive<usize>, backward: RangeInclusive<usize>) {
        let forward = self.units[forward].iter().map(|unit| Visit::Forward(unit.id));
        let backward = self.units[backward].iter().map(|unit| Visit::Backward(unit.id));
        self.allocations[buffer.allocation].visits = forward.chain(backward).collect();
    }

    /// A name that differs from all others in the current unit.
    pub fn numbered(&mut self, name: &str) -> String {
        let uses = self.units[self.unit].uses.entry(name.to_owned()).or_default();
        *uses += 1;
        format!("{name} {uses}")
    }

    /// fp32 elements of the caller's own, which are zero at the start of each micro-batch.
    pub fn zeroed(&mut self, len: usize) -> Buffer {
        let offset = self.allocations[ZEROED].len;
        self.allocations[ZEROED].len += len;
        Buffer { allocation: ZEROED, offset, rows: 1, cols: len, per: self.rows, scope: self.scope }
    }
}

pub(crate) fn check_size(what: &str, size: usize) -> Result<()> {
    ensure!((1..=MAX_SIZE).contains(&size), "{what} must be from 1 to {MAX_SIZE}, not {size}");
    Ok(())
}
