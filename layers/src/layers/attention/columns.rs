//! Gives each tensor-parallel rank all columns of the queries, keys and values, where its own share is not enough.

use flatshard_fsdp::{Element, MeshAxis, Unit};
use flatshard_kernels::{Result, View, ops};

use super::AttentionConfig;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::parallel::Pass;

pub(super) struct GatheredColumns {
    /// The widths of the queries, the keys and the values.
    sections: [usize; 3],
    /// `[ranks × gathered rows, a rank's columns]`
    parts: Buffer,
    /// The same, for the other ranks' terms of a gradient.
    received: Buffer,
    /// `[gathered rows, q + k + v]`
    whole: Buffer,
}

impl GatheredColumns {
    /// Each rank has `cols` columns.
    pub fn declare(builder: &mut Builder, config: &AttentionConfig, cols: usize) -> Self {
        let rows = builder.options.tensor_parallel * builder.row_count();
        let this = Self {
            sections: config.sections(),
            parts: builder.scratch_of("parts of qkv", Element::Compute, rows, cols),
            received: builder.backward_scratch("received parts of qkv", Element::Compute, rows, cols),
            whole: builder.scratch("all columns of qkv", config.qkv.out_features()),
        };
        this.declare_collective(builder, Pass::Forward);
        this.declare_collective(builder, Pass::Backward);
        this
    }

    /// One more of its size.
    pub fn declare_collective(&self, builder: &mut Builder, pass: Pass) {
        builder.collective(pass, MeshAxis::Tensor, Element::Compute, self.parts.len());
    }

    pub fn gather<'a>(&self, unit: &Unit, cx: Context<'a>, own: View) -> Result<View<'a>> {
        let parts = Self::for_all_ranks(cx, self.parts, own)?;
        let whole = cx.view(self.whole)?;
        unit.group(MeshAxis::Tensor)?.start_all_gather(own, parts)?.wait()?;
        for [part, columns] in self.pairs(cx, parts, whole)? {
            unit.stream().copy(part, columns)?;
        }
        Ok(whole)
    }

    /// Sums the ranks' gradients for all columns into that of each one's own.
    pub fn reduce_scatter(&self, unit: &Unit, cx: Context, whole: View, own: View) -> Result<()> {
        let parts = Self::for_all_ranks(cx, self.parts, own)?;
        if parts.len() > whole.len() {
            ops::fill(unit.stream(), parts, 0.0)?;
        }
        for [part, columns] in self.pairs(cx, parts, whole)? {
            unit.stream().copy(columns, part)?;
        }
        let received = Self::for_all_ranks(cx, self.received, own)?;
        unit.group(MeshAxis::Tensor)?.start_reduce_scatter(parts, received, own)?.wait()
    }

    fn for_all_ranks<'a>(cx: Context<'a>, buffer: Buffer, own: View) -> Result<View<'a>> {
        cx.buffers.matrix(buffer, cx.mesh().size(MeshAxis::Tensor) * own.rows(), own.cols())
    }

    /// Each rank's share of each section, among the `parts` and in the `whole`.
    fn pairs<'a>(&self, cx: Context, parts: View<'a>, whole: View<'a>) -> Result<Vec<[View<'a>; 2]>> {
        let mesh = cx.mesh();
        let ranks = mesh.size(MeshAxis::Tensor);
        let mut pairs = Vec::new();
        for rank in 0..ranks {
            let part = parts.slice_rows(mesh.share_of(MeshAxis::Tensor, rank, parts.rows()))?;
            let mut in_part = 0;
            let mut in_whole = 0;
            for section in self.sections {
                let share = mesh.share_of(MeshAxis::Tensor, rank, section);
                let columns = whole.slice_cols(in_whole + share.start..in_whole + share.end)?;
                pairs.push([part.slice_cols(in_part..in_part + share.len())?, columns]);
                in_part += section.div_ceil(ranks);
                in_whole += section;
            }
        }
        Ok(pairs)
    }
}
