//! Places the values between layers, and their gradients.
//!
//! | a value that | lives | in |
//! |---|---|---|
//! | is an output | until the next micro-batch | memory of its own |
//! | the backward pass reads | until then | memory of its own |
//! | the same, under recomputation | to the end of its unit, and is made again | a pool |
//! | another unit reads, under recomputation | until the backward pass | memory of its own |
//! | any other | until its last reader | the pool |
//!
//! The last unit is never recomputed, since its backward visit follows its forward visit. A gradient lives from its first
//! writer to the layer that takes it back further, in a second pool.

use std::collections::{BTreeMap, HashMap};

use flatshard_fsdp::Element;

use super::node::{Node, Op, ValueInfo, readers};
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::handles::{Rows, Shape};
use crate::parallel::{AllRows, Pass, Scope};

/// Where everything is. A value that was fused away, or that has no gradient, has no entry.
#[derive(Default)]
pub(crate) struct Placement {
    pub values: HashMap<usize, Buffer>,
    pub gradients: HashMap<usize, Buffer>,
    /// By a node and the number of its input: room for that input's gradient, if it must be added to an earlier one.
    pub addends: HashMap<(usize, usize), Buffer>,
    /// For each output that needs a gradient: room for the caller's.
    pub seeds: HashMap<usize, Buffer>,
    /// For each output of which a rank computes only some rows: room for all.
    pub gathered_outputs: BTreeMap<usize, AllRows>,
    /// By value: whether a later unit may overwrite it.
    pub is_pooled: Vec<bool>,
    /// By unit: whether its backward visit must run its layers forward again.
    pub is_recomputed: Vec<bool>,
}

/// What one rank holds of a value.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct LocalShape {
    rows: Rows,
    scope: Scope,
    cols: usize,
}

impl LocalShape {
    fn of(builder: &Builder, value: &ValueInfo) -> Self {
        let Shape { rows, cols } = value.shape;
        match value.is_split {
            true => Self { rows, scope: Scope::Gathered, cols: cols.div_ceil(builder.options.tensor_parallel) },
            false => Self { rows, scope: Scope::Own, cols },
        }
    }
}

/// Hands out buffers, and takes them back.
struct Pool {
    name: &'static str,
    free: HashMap<LocalShape, Vec<Buffer>>,
}

impl Pool {
    fn new(name: &'static str) -> Self {
        Self { name, free: HashMap::new() }
    }

    fn take(&mut self, builder: &mut Builder, shape: LocalShape) -> Buffer {
        self.free.get_mut(&shape).and_then(Vec::pop).unwrap_or_else(|| unshared(builder, self.name, shape))
    }

    fn give_back(&mut self, buffer: Buffer) {
        let shape = LocalShape { rows: buffer.per, scope: buffer.scope, cols: buffer.cols };
        self.free.entry(shape).or_default().push(buffer);
    }
}

fn unshared(builder: &mut Builder, name: &str, shape: LocalShape) -> Buffer {
    builder.rows = shape.rows;
    builder.scope = shape.scope;
    builder.unshared(name, Element::Compute, shape.cols)
}

pub(super) fn place(builder: &mut Builder, nodes: &[Node], values: &[ValueInfo]) -> Placement {
    let readers = readers(nodes, values.len());
    let mut placement = Placement::default();
    placement.place_values(builder, nodes, values, &readers);
    placement.place_gradients(builder, nodes, values);
    if builder.options.model_parallel_size() > 1 {
        placement.place_gathered_outputs(builder, values);
    }
    placement
}

impl Placement {
    /// The last unit gathers them.
    fn place_gathered_outputs(&mut self, builder: &mut Builder, values: &[ValueInfo]) {
        builder.unit = builder.units.len() - 1;
        for (index, value) in values.iter().enumerate().filter(|(_, value)| value.is_output) {
            let shape = LocalShape { scope: Scope::Whole, ..LocalShape::of(builder, value) };
            let buffer = unshared(builder, "gathered output", shape);
            let all = AllRows::declare(builder, Pass::Forward, buffer, Element::Compute, Scope::Own);
            self.gathered_outputs.insert(index, all);
        }
    }

    fn place_values(&mut self, builder: &mut Builder, nodes: &[Node], values: &[ValueInfo], readers: &[Vec<usize>]) {
        let recomputes = builder.options.recomputes();
        let last_unit = builder.units.len() - 1;
        // By unit: whether it writes memory that other units write too, and whether its backward pass reads such memory.
        let mut writes_shared: Vec<bool> = builder.units.iter().map(|unit| unit.saves).collect();
        let mut reads_shared = writes_shared.clone();

        self.is_pooled = vec![false; values.len()];
        self.values.extend(values.iter().enumerate().filter_map(|(index, value)| Some((index, value.input?.1))));
        let mut pool = Pool::new("pooled value");
        let mut ending_at: Vec<Vec<Buffer>> = vec![Vec::new(); nodes.len()];
        for (index, node) in nodes.iter().enumerate() {
            if let Some(value) = node.output() {
                let read_by = || readers[value].iter().map(|&reader| &nodes[reader]);
                let is_read_backward = read_by().any(|reader| reader.has_backward && reader.needs().reads_x);
                let crosses_units = read_by().any(|reader| reader.unit != node.unit);
                let is_kept = values[value].is_output
                    || (is_read_backward && (!recomputes || node.unit == last_unit))
                    || (crosses_units && recomputes);
                let shape = LocalShape::of(builder, &values[value]);
                let buffer = if is_kept { unshared(builder, "value", shape) } else { pool.take(builder, shape) };
                self.values.insert(value, buffer);
                if is_kept && !values[value].is_output {
                    // The layer after its last reader may make that one's residual add.
                    let last_reader = readers[value].last().copied().unwrap_or(index);
                    let after = nodes.get(last_reader + 1).unwrap_or(&nodes[last_reader]);
                    builder.limit_to_visits(buffer, node.unit..=after.unit, node.unit..=nodes[last_reader].unit);
                }
                if !is_kept {
                    self.is_pooled[value] = true;
                    writes_shared[node.unit] = true;
                    reads_shared[node.unit] |= is_read_backward;
                    let mut end = last_read(nodes, &readers[value]).unwrap_or(index);
                    if is_read_backward {
                        end = end.max(nodes.partition_point(|other| other.unit <= node.unit) - 1);
                    }
                    ending_at[end].push(buffer);
                }
            }
            for buffer in ending_at[index].drain(..) {
                pool.give_back(buffer);
            }
        }

        let last_writer = writes_shared.iter().rposition(|&writes| writes).unwrap_or(0);
        let is_recomputed = |unit: usize| recomputes && reads_shared[unit] && unit < last_writer;
        self.is_recomputed = (0..=last_unit).map(is_recomputed).collect();
    }

    fn place_gradients(&mut self, builder: &mut Builder, nodes: &[Node], values: &[ValueInfo]) {
        let mut pool = Pool::new("gradient");
        for (index, node) in nodes.iter().enumerate().rev().filter(|(_, node)| node.has_backward) {
            let mut ending = Vec::new();
            let mut dy = None;
            if let Some(output) = node.output() {
                let shape = LocalShape::of(builder, &values[output]);
                dy = Some(*self.gradients.entry(output).or_insert_with(|| pool.take(builder, shape)));
                if values[output].is_output {
                    let seed = pool.take(builder, shape);
                    self.seeds.insert(output, seed);
                    pool.give_back(seed);
                }
            }
            for (number, &input) in node.inputs.iter().enumerate() {
                let shape = LocalShape::of(builder, &values[input]);
                let is_first_writer = !self.gradients.contains_key(&input);
                let may_take_dy = number == 0 && node.needs().works_in_place;
                let in_place = dy.take_if(|dy| {
                    may_take_dy && (is_first_writer || !values[input].needs_grad) && dy.cols == shape.cols
                });
                let buffer = in_place.unwrap_or_else(|| pool.take(builder, shape));
                if is_first_writer && values[input].needs_grad {
                    self.gradients.insert(input, buffer);
                } else {
                    self.addends.insert((index, number), buffer);
                    ending.push(buffer);
                }
            }
            for buffer in ending.into_iter().chain(dy) {
                pool.give_back(buffer);
            }
        }
    }
}

/// The last node that needs a value with these `readers`.
fn last_read(nodes: &[Node], readers: &[usize]) -> Option<usize> {
    let last = *readers.last()?;
    // A norm that makes the pending add writes its own output in the same kernel. A residual connection does so later.
    let next = nodes.get(last + 1).filter(|next| matches!(next.op(), Some(Op::Norm(_))));
    Some(last + usize::from(next.is_some_and(|next| nodes[last].leaves_add_to(next))))
}
