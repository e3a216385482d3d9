//! Declares the buffers of layers.
//!
//! Note [Buffers share memory by name]
//! Each buffer has one meaning. Those that are declared under one name share one allocation, as large as the largest,
//! so they must never be live at once. That is how all layers use the same scratch memory, and how recomputation keeps
//! the activations of one unit only.

use std::ops::RangeInclusive;

use flatshard_fsdp::generation::{Lifetime, SpecGeneration};
use flatshard_fsdp::{ActivationId, Element, Visit};

use super::Builder;
use crate::buffer::{Buffer, ZEROED};

pub(super) struct Allocation {
    name: String,
    element: Element,
    len: usize,
    /// The only ones that use it, if it is kept from a forward to a backward visit.
    visits: Vec<Visit>,
    /// Whether its values must outlast a pass.
    is_lasting: bool,
}

impl Allocation {
    pub fn new(name: &str, element: Element) -> Self {
        Self { name: name.to_owned(), element, len: 0, visits: Vec::new(), is_lasting: false }
    }
}

impl Builder<'_> {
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

    /// With the current layer's rows, in the compute precision. See Note [Buffers share memory by name].
    pub fn scratch(&mut self, name: &str, cols: usize) -> Buffer {
        self.scratch_of(name, Element::Compute, self.row_count(), cols)
    }

    pub fn scratch_of(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Buffer {
        let allocation = *self.allocations_by_name.entry(name.to_owned()).or_insert(self.allocations.len());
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
