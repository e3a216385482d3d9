//! Records a model's layers and how they are connected.

mod blueprint;
mod fuse;
mod layers;
mod losses;
mod memory;
pub(crate) mod node;

use std::fmt;

use flatshard_fsdp::{Element, ModelSpec};
use flatshard_kernels::{Error, Result, ensure};

pub use self::blueprint::Blueprint;
use self::node::{Node, Op, ValueInfo, Work};
use crate::batch::{Input, InputKind};
use crate::buffer::Buffer;
use crate::builder::{Builder, U32, check_size};
use crate::handles::{GraphId, Handle, Ids, Rows, Shape, Value};
use crate::layers::experts::Pools;
use crate::layers::rope::Ropes;
use crate::options::ModelOptions;
use crate::parallel::Scope;

/// A model under construction. Each method adds a layer to the current unit, and returns that layer's output.
///
/// Layers run in the order in which they are added, and a value may go to any number of later ones. A mistake, such as
/// a value of the wrong width, is reported by [`finish`](Self::finish).
pub struct Graph<'a> {
    id: GraphId,
    builder: Builder<'a>,
    inputs: Vec<Input>,
    values: Vec<ValueInfo>,
    nodes: Vec<Node>,
    losses: usize,
    ropes: Ropes,
    pools: Pools,
    positions: Buffer,
    /// Whether any attention is not causal.
    looks_ahead: bool,
    has_own_layers: bool,
    unit_name: String,
    mistake: Option<Error>,
}

impl<'a> Graph<'a> {
    /// Starts a model whose units, parameters and memory are declared in `spec`.
    pub fn new(spec: &'a mut ModelSpec, options: &ModelOptions) -> Self {
        if let Some(lora) = &options.lora {
            spec.lora(lora);
        }
        let mut builder = Builder::new(spec, options);
        Self {
            id: GraphId::new(),
            positions: builder.in_scope(Scope::Whole, |builder| builder.unshared("positions", U32, 1)),
            builder,
            inputs: Vec::new(),
            values: Vec::new(),
            nodes: Vec::new(),
            losses: 0,
            ropes: Ropes::default(),
            pools: Pools::default(),
            looks_ahead: false,
            has_own_layers: false,
            unit_name: String::new(),
            mistake: options.check().err(),
        }
    }

    pub(crate) fn builder(&mut self) -> &mut Builder<'a> {
        &mut self.builder
    }

    /// Starts a unit: the layers whose parameters are gathered and reduced together, such as one block.
    pub fn unit(&mut self, name: impl Into<String>) {
        self.unit_name = name.into();
        self.builder.start_unit(&self.unit_name);
    }

    /// Puts `prefix` and a dot before the names of the parameters that follow, up to the end of the unit.
    pub fn prefix(&mut self, prefix: impl Into<String>) {
        let prefix = prefix.into();
        self.builder.prefix = if prefix.is_empty() { String::new() } else { format!("{prefix}.") };
    }

    /// Within `layers`, a layer makes no parameters, and uses the earlier ones of the same names: those of a second tower,
    /// say, or of a block that is repeated. Their gradients add up.
    pub fn tied<T>(&mut self, layers: impl FnOnce(&mut Self) -> T) -> T {
        let before = std::mem::replace(&mut self.builder.ties, true);
        let result = layers(self);
        self.builder.ties = before;
        result
    }

    /// The options that it was started with.
    pub fn options(&self) -> &ModelOptions {
        &self.builder.options
    }

    /// The spec, with all parameters so far.
    pub fn spec(&self) -> &ModelSpec {
        self.builder.spec
    }

    /// Numbers that each batch gives with [`Batch::input`](crate::Batch::input). Errors call them `name`.
    pub fn input(&mut self, name: &str, shape: Shape) -> Value {
        self.attempt(|_| check_size("an input's width", shape.cols));
        let input = self.add_input(name, InputKind::Floats, Element::Compute, shape);
        let input = Some((input, self.inputs[input].buffer));
        self.add_value(ValueInfo { shape, is_split: false, input, is_output: false, needs_grad: false })
    }

    /// An id for each row, which each batch gives with [`Batch::ids`](crate::Batch::ids).
    pub fn ids(&mut self, name: &str, rows: Rows) -> Ids {
        let index = self.add_input(name, InputKind::Ids, U32, Shape { rows, cols: 1 });
        Ids { handle: self.handle(index), rows }
    }

    /// Each token's position, for a learned position embedding.
    pub fn positions(&mut self) -> Ids {
        let handle = self.handle(self.inputs.len());
        let name = "positions".to_owned();
        self.inputs.push(Input { name, kind: InputKind::Positions, buffer: self.positions, limit: usize::MAX });
        Ids { handle, rows: Rows::Tokens }
    }

    /// Keeps a value for [`Model::output`](crate::Model::output), and lets [`Gradients`](crate::Gradients) give it one.
    pub fn output(&mut self, value: Value) {
        if let Some(index) =
            self.attempt(|graph| check_not_split(&[value]).and_then(|()| graph.id.index_of(value.handle)))
        {
            self.values[index].is_output = true;
        }
    }

    /// Has the ranks compare a layer's settings, of which the engine sees only those that shape a parameter.
    fn agree_on(&mut self, layer: &str, settings: impl fmt::Debug) {
        let name = format!("the {layer} at layer {} (unit {})", self.nodes.len(), self.unit_name);
        self.builder.spec.same_on_all_ranks(name, format!("{settings:?}"));
    }

    fn handle(&self, index: usize) -> Handle {
        Handle { graph: self.id, index }
    }

    fn add_input(&mut self, name: &str, kind: InputKind, element: Element, shape: Shape) -> usize {
        self.builder.rows = shape.rows;
        self.builder.scope = if element == U32 { Scope::Whole } else { Scope::Own };
        let buffer = self.builder.unshared("input", element, shape.cols);
        self.inputs.push(Input { name: name.to_owned(), kind, buffer, limit: usize::MAX });
        self.inputs.len() - 1
    }

    fn add_value(&mut self, info: ValueInfo) -> Value {
        let value = Value { handle: self.handle(self.values.len()), shape: info.shape, is_split: info.is_split };
        self.values.push(info);
        value
    }

    /// Adds the layer that `declare` makes, and returns its output.
    fn add_layer(&mut self, inputs: &[Value], shape: Shape, declare: impl FnOnce(&mut Self) -> Result<Op>) -> Value {
        self.add_any_layer(inputs, shape, false, |graph| check_not_split(inputs).and_then(|()| declare(graph)))
    }

    /// The same for one that treats each element apart, and so takes split values too.
    fn add_elementwise(&mut self, inputs: &[Value], declare: impl FnOnce(&mut Self) -> Result<Op>) -> Value {
        let Value { shape, is_split, .. } = inputs[0];
        self.add_any_layer(inputs, shape, is_split, |graph| {
            if inputs.iter().any(|input| input.is_split != is_split) {
                check_not_split(inputs)?;
            }
            declare(graph)
        })
    }

    fn add_any_layer(
        &mut self,
        inputs: &[Value],
        shape: Shape,
        is_split: bool,
        declare: impl FnOnce(&mut Self) -> Result<Op>,
    ) -> Value {
        let output = self.values.len();
        let needs_grad = self.add_node(inputs, shape.rows, |graph| {
            check_size("a layer's width", shape.cols)?;
            Ok(Work::Layer { op: declare(graph)?, output })
        });
        self.add_value(ValueInfo { shape, is_split, input: None, is_output: false, needs_grad })
    }

    /// Returns whether the node has a backward pass.
    fn add_node(&mut self, inputs: &[Value], rows: Rows, declare: impl FnOnce(&mut Self) -> Result<Work>) -> bool {
        let added = self.attempt(|graph| {
            ensure!(!graph.builder.units.is_empty(), "a layer is outside any unit; call `Graph::unit` first");
            let inputs: Vec<_> = inputs.iter().map(|input| graph.id.index_of(input.handle)).collect::<Result<_>>()?;
            let trained_before = graph.builder.trained_uses;
            graph.builder.rows = rows;
            graph.builder.scope = Scope::Own;
            let work = declare(graph).and_then(|work| graph.builder.mistake.take().map_or(Ok(work), Err));
            let work = work.map_err(|error| error.context(format_args!("in unit {}", graph.unit_name)))?;
            let is_trained = graph.builder.trained_uses > trained_before;
            let has_backward = is_trained || inputs.iter().any(|&input| graph.values[input].needs_grad);
            graph.nodes.push(Node { work, inputs, unit: graph.builder.unit, has_backward });
            Ok(has_backward)
        });
        added.unwrap_or(false)
    }

    /// Runs `change` unless there has been a mistake, and remembers the first.
    fn attempt<T>(&mut self, change: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        if self.mistake.is_some() {
            return None;
        }
        change(self).map_err(|error| self.mistake = Some(error)).ok()
    }
}

/// On any mesh, so that a graph which works on one rank works on all.
fn check_not_split(values: &[Value]) -> Result<()> {
    ensure!(
        values.iter().all(|value| !value.is_split),
        "the output of `column_parallel_linear` is cut across ranks, so only an activation, dropout, `scale`, or a sum or \
         product with another such output can follow it; give it to `row_parallel_linear` first"
    );
    Ok(())
}

impl fmt::Debug for Graph<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("unit", &self.unit_name).field("mistake", &self.mistake).finish_non_exhaustive()
    }
}
