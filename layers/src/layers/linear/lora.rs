//! A linear layer's low-rank adapters: `y += scale · x · Aᵀ · Bᵀ`.
//!
//! Note [Adapters ride in the frozen matmul]
//! With `u = x · Aᵀ`, the layer is `[x, u] · [W, scale · B]ᵀ`: a few more terms in each sum, and no pass over `y`. In the
//! same way `dx = [dy, du] · [W; A]`. Merged layers stack their `A`s, and their `B`s lie along the diagonal of one matrix.
//!
//! | layer | `A` | `B` |
//! |---|---|---|
//! | column-parallel | whole, with a partial gradient | cut as the weight is |
//! | row-parallel | cut as the weight is | whole, with a partial gradient |
//!
//! So `u` or `du` is this rank's term of a sum, which the layer's own reduce-scatter completes.

use std::ops::Range;

use flatshard_checkpoints::hf::lora;
use flatshard_fsdp::{BackwardUnit, Element, Init, MeshAxis, ParamId, Unit};
use flatshard_kernels::internal::OperandInternals;
use flatshard_kernels::ops::{self, Block};
use flatshard_kernels::{Operand, Result, View, Write};

use super::partition::{Partition, Side};
use crate::buffer::Buffer;
use crate::builder::{Builder, F32, Role};
use crate::context::Context;
use crate::layers::padding::{NEEDED_MULTIPLE, PaddedWeight, Widths};
use crate::layers::weight::Weight;
use crate::parallel::Slot;

pub(super) struct Adapters {
    /// `[ranks, inputs]`, where `ranks` is the sum over the parts that have one, padded.
    a: Weight,
    /// Those parts' `B`s, one below the other.
    b: ParamId,
    rank: usize,
    scale: f32,
    /// For each of those parts, where its rows of `b` go among the layer's outputs.
    slots: Vec<Vec<Slot>>,
    cuts_outputs: bool,
    /// `[outputs, ranks]`, saved: `scale · B`, block-diagonal.
    diagonal: Buffer,
    /// The same shape in fp32: `dyᵀ · u`.
    d_diagonal: Buffer,
    /// `[tokens, ranks]`, saved.
    u: Buffer,
    /// `[tokens, ranks]`
    du: Buffer,
}

impl Adapters {
    /// `None` if no part of the layer gets one.
    pub fn declare(builder: &mut Builder, partition: &Partition, widths: &Widths) -> Option<Self> {
        let config = &partition.whole;
        let settings = builder.options.lora.clone().filter(|_| config.allows_lora)?;
        let rank = settings.rank;
        let mut all_a = Vec::new();
        let mut all_b = Vec::new();
        let mut slots = Vec::new();
        for (part, (name, outputs)) in config.parts.iter().enumerate() {
            let module = format!("{}{name}", builder.prefix);
            builder.linear_modules.push(module.clone());
            if !lora::adapts(&settings, &module) {
                continue;
            }
            let role_if_cut =
                |side| if partition.side == Some(side) { partition.role(part, 0, Some(1)) } else { Role::OnOwnRows };
            let [a_name, b_name] = lora::matrices_of(name);
            // The variance of PEFT's uniform values.
            let init = Init::normal((3.0 * config.in_features as f32).sqrt().recip());
            let a = builder.matrix(&a_name, &[rank, config.in_features], init, role_if_cut(Side::Inputs));
            let b = builder.param(&b_name, &[*outputs, rank], Init::constant(0.0), role_if_cut(Side::Outputs));
            // A model that is saved whole can start a run with adapters.
            builder.spec.allow_missing(a);
            builder.spec.allow_missing(b);
            all_a.push((a, 0));
            all_b.push((b, 0));
            slots.push(partition.output_slots(part, widths));
        }

        let multiple = if builder.options.pads_widths { NEEDED_MULTIPLE } else { 1 };
        let ranks = (slots.len() * rank).next_multiple_of(multiple);
        all_a.last_mut()?.1 = ranks - slots.len() * rank;
        let is_copied = widths.inputs > partition.local.in_features
            || (partition.side == Some(Side::Inputs) && partition.is_uneven());
        let padding = is_copied.then(|| PaddedWeight::declare(builder, "adapter", [ranks, widths.inputs], Vec::new()));
        Some(Self {
            a: Weight { id: builder.adjacent(all_a), is_transposed: false, padding },
            b: builder.adjacent(all_b),
            rank,
            scale: settings.scale() as f32,
            slots,
            cuts_outputs: partition.side == Some(Side::Outputs),
            diagonal: builder.saved_of("adapters' B", Element::Compute, widths.outputs(), ranks),
            d_diagonal: builder.backward_scratch("gradient of adapters' B", F32, widths.outputs(), ranks),
            u: builder.saved("adapters' inner values", ranks),
            du: builder.backward_scratch(
                "gradient of adapters' inner values",
                Element::Compute,
                builder.row_count(),
                ranks,
            ),
        })
    }

    /// The parameter whose gradient takes `x`.
    pub fn a(&self) -> ParamId {
        self.a.id
    }

    /// Once in a forward pass, before all else.
    pub fn begin(&self, unit: &Unit, cx: Context) -> Result<()> {
        let diagonal = cx.buffers.whole(self.diagonal)?;
        ops::place_blocks(unit.stream(), unit.weight(self.b)?, &self.blocks(cx), self.scale, diagonal, Write::Set)
    }

    /// Saves `u` for some `rows`, of which `x` is, and extends the operands of their `y`.
    pub fn forward<'a>(
        &self,
        unit: &'a Unit,
        cx: Context<'a>,
        rows: Range<usize>,
        [x, weight]: [Operand<'a>; 2],
    ) -> Result<[Operand<'a>; 2]> {
        let u = cx.view(self.u)?.slice_rows(rows)?;
        ops::matmul(unit.stream(), x, self.a.operand(unit, cx)?.t(), u, Write::Set)?;
        Ok([x.extended(u.into()), weight.extended(cx.buffers.whole(self.diagonal)?.t())])
    }

    /// The same for `du`, and the operands of `dx`.
    pub fn backward<'a>(
        &self,
        unit: &'a Unit,
        cx: Context<'a>,
        rows: Range<usize>,
        [dy, weight]: [Operand<'a>; 2],
    ) -> Result<[Operand<'a>; 2]> {
        let du = cx.view(self.du)?.slice_rows(rows)?;
        ops::matmul(unit.stream(), dy, cx.buffers.whole(self.diagonal)?, du, Write::Set)?;
        Ok([dy.extended(du.into()), weight.extended(self.a.operand(unit, cx)?)])
    }

    /// From all rows of `dy`.
    pub fn accumulate_b(&self, unit: &BackwardUnit, cx: Context, dy: View) -> Result<()> {
        unit.main_grad(self.b)?.write_dense(|gradient, write| {
            let d_diagonal = cx.buffers.whole(self.d_diagonal)?;
            ops::matmul(unit.stream(), dy.t(), cx.view(self.u)?, d_diagonal, Write::Set)?;
            let blocks = Vec::from_iter(self.blocks(cx).into_iter().map(|block| Block {
                from: block.to,
                to: block.from,
                ..block
            }));
            ops::place_blocks(unit.stream(), d_diagonal, &blocks, self.scale, gradient, write)
        })
    }

    /// From all rows of `x`, after [`Self::backward`] of all.
    pub fn accumulate_a(&self, unit: &BackwardUnit, cx: Context, x: View) -> Result<()> {
        self.a.accumulate(unit, cx, cx.view(self.du)?.into(), x.into())
    }

    /// From this rank's `b` to the diagonal.
    fn blocks(&self, cx: Context) -> Vec<Block> {
        let mut blocks = Vec::new();
        let mut first_row = 0;
        for (number, slots) in self.slots.iter().enumerate() {
            for slot in slots {
                let rows =
                    if self.cuts_outputs { cx.mesh().share(MeshAxis::Tensor, slot.size).len() } else { slot.size };
                let [from, to, shape] = [[first_row, 0], [slot.start, number * self.rank], [rows, self.rank]]
                    .map(|pair| pair.map(|side| side as u32));
                blocks.push(Block { from, to, shape });
                first_row += rows;
            }
        }
        blocks
    }
}
