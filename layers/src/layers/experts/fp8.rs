//! The experts' forward and input-gradient matmuls in FP8.
//!
//! Each expert's matrix has a scale, and so has each row that it multiplies. A row's result thus depends on no other
//! row, and on no mesh. A weight gradient sums over those rows, so it stays in bf16.

use flatshard_fsdp::{ParamId, Unit};
use flatshard_kernels::ops::{FP8_MULTIPLE, QuantizedRows};
use flatshard_kernels::{Result, View};

use super::config::ExpertsConfig;
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, F32};
use crate::layers::fp8::{F8, SCALE_LEN};

#[derive(Clone, Copy)]
pub(super) struct Fp8Room {
    /// `[rows, the widest operand]`
    codes: Buffer,
    /// `[rows, 1]`
    scales: Buffer,
    workspace: Buffer,
    /// `[1, the elements of this rank's gate_up_proj]`
    transposed_weight: Buffer,
}

impl Fp8Room {
    /// `None` if the experts stay in the compute precision, as they do with widths that a GPU cannot take in FP8.
    pub fn declare(builder: &mut Builder, config: &ExpertsConfig, weights: [ParamId; 2], rows: usize) -> Option<Self> {
        let &ExpertsConfig { hidden_size: hidden, intermediate_size: intermediate, num_experts, .. } = config;
        let has_fit_widths = hidden.is_multiple_of(FP8_MULTIPLE) && intermediate.is_multiple_of(FP8_MULTIPLE);
        if !builder.trains_in_fp8() || !has_fit_widths {
            return None;
        }
        for weight in weights {
            builder.spec.allow_fp8(weight);
        }
        let own_experts = num_experts / builder.options.expert_groups;
        let weight_len = own_experts.saturating_mul(2 * intermediate).saturating_mul(hidden);
        Some(Self {
            codes: builder.scratch_of("FP8 rows of experts", F8, rows, hidden.max(2 * intermediate)),
            scales: builder.scratch_of("scales of the rows of experts", F32, rows, 1),
            workspace: builder.scratch_of("spare scale", F32, 1, SCALE_LEN),
            transposed_weight: builder.scratch_of("transposed FP8 weight", F8, 1, weight_len),
        })
    }

    /// Holds `x` until the next call.
    pub fn quantize<'a>(self, unit: &Unit, buffers: &'a Buffers, x: View) -> Result<QuantizedRows<'a>> {
        let rows = QuantizedRows {
            codes: buffers.matrix(self.codes, x.rows(), x.cols())?,
            scales: buffers.matrix(self.scales, x.rows(), 1)?,
            workspace: buffers.matrix(self.workspace, 1, 1)?,
        };
        rows.write(unit.stream(), x).map(|()| rows)
    }

    /// The transposes of all of this rank's experts, side by side.
    pub fn transpose<'a>(self, unit: &'a Unit, buffers: &'a Buffers, weight: ParamId) -> Result<View<'a>> {
        unit.transposed_weight(weight, buffers.whole(self.transposed_weight)?)
    }
}
