//! The collectives between the `Own` and the `Gathered` rows. See Note [Rows are cut across ranks].

use std::ops::Range;

use flatshard_fsdp::{Element, MeshAxis, Pending, Unit};
use flatshard_kernels::{Result, View};

use super::{Pass, Scope};
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;

/// One end of a tensor-parallel region. Each of its buffers is `[gathered rows, cols]`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SequenceParallel {
    gathered: Buffer,
    /// This rank's terms of the sums that a reduce-scatter makes.
    partial: Buffer,
    /// The other ranks' terms.
    received: Buffer,
}

const PARTIAL: &str = "partial sums";

impl SequenceParallel {
    /// Where rows are gathered in the forward pass, as before a column-parallel layer.
    pub fn at_entry(builder: &mut Builder, cols: usize) -> Self {
        Self::declare(builder, "gathered input", cols)
    }

    /// Where they are reduce-scattered. It gathers only in the backward pass, when it has no partial sums.
    pub fn at_exit(builder: &mut Builder, cols: usize) -> Self {
        Self::declare(builder, PARTIAL, cols)
    }

    fn declare(builder: &mut Builder, gathered_name: &str, cols: usize) -> Self {
        let [gathered, partial, received] = [gathered_name, PARTIAL, "received sums"]
            .map(|name| builder.in_scope(Scope::Gathered, |builder| builder.scratch(name, cols)));
        let this = Self { gathered, partial, received };
        this.declare_collective(builder, Pass::Forward);
        this.declare_collective(builder, Pass::Backward);
        this
    }

    /// One more of its size.
    pub fn declare_collective(self, builder: &mut Builder, pass: Pass) {
        builder.collective(pass, MeshAxis::Tensor, Element::Compute, self.gathered.len());
    }

    pub fn gathered(self, cx: Context<'_>) -> Result<View<'_>> {
        cx.view(self.gathered)
    }

    pub fn partial(self, cx: Context<'_>) -> Result<View<'_>> {
        cx.view(self.partial)
    }

    /// Into [`Self::gathered`].
    pub fn start_gather<'a>(self, unit: &'a Unit, cx: Context<'a>, own: View<'a>) -> Result<Pending<'a>> {
        unit.group(MeshAxis::Tensor)?.start_all_gather(own, self.gathered(cx)?)
    }

    pub fn gather<'a>(self, unit: &Unit, cx: Context<'a>, own: View) -> Result<View<'a>> {
        self.start_gather(unit, cx, own)?.wait()?;
        self.gathered(cx)
    }

    /// The same, with `work` on the rows as they arrive.
    pub fn gather_into(
        self,
        unit: &Unit,
        cx: Context,
        own: View,
        work: impl FnMut(Range<usize>, View) -> Result<()>,
    ) -> Result<()> {
        unit.group(MeshAxis::Tensor)?.all_gather_into(own, self.gathered(cx)?, work)
    }

    /// Of [`Self::partial`].
    pub fn start_reduce_scatter<'a>(self, unit: &'a Unit, cx: Context<'a>, own: View<'a>) -> Result<Pending<'a>> {
        unit.group(MeshAxis::Tensor)?.start_reduce_scatter(self.partial(cx)?, cx.view(self.received)?, own)
    }

    /// Of what `work` writes for ranges of the gathered rows.
    pub fn reduce_scatter_from(
        self,
        unit: &Unit,
        cx: Context,
        own: View,
        work: impl FnMut(Range<usize>, View) -> Result<()>,
    ) -> Result<()> {
        let group = unit.group(MeshAxis::Tensor)?;
        group.reduce_scatter_from(self.partial(cx)?, cx.view(self.received)?, own, work)
    }
}
