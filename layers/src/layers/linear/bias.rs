//! A linear layer's bias.

use flatshard_fsdp::{BackwardUnit, ParamId, Unit};
use flatshard_kernels::{Result, View, ops};

use crate::parallel::{Slot, blocks};

pub(super) struct Bias {
    pub id: ParamId,
    /// The columns of `y` that it goes to, unless it is as wide.
    pub slots: Vec<Slot>,
}

impl Bias {
    pub fn add_to(&self, unit: &Unit, y: View) -> Result<()> {
        let bias = unit.weight(self.id)?;
        if self.slots.is_empty() {
            return ops::add_bias(unit.stream(), y, bias);
        }
        blocks(&self.slots, unit.mesh())
            .try_for_each(|[own, padded]| ops::add_bias(unit.stream(), y.slice_cols(padded)?, bias.slice_cols(own)?))
    }

    pub fn accumulate(&self, unit: &BackwardUnit, dy: View) -> Result<()> {
        if self.slots.is_empty() {
            return accumulate_rows(unit, self.id, dy);
        }
        unit.main_grad(self.id)?.write_dense(|gradient, write| {
            blocks(&self.slots, unit.mesh()).try_for_each(|[own, padded]| {
                ops::sum_rows(unit.stream(), dy.slice_cols(padded)?, gradient.slice_cols(own)?, write)
            })
        })
    }
}

/// Adds the sum of `rows` to a vector's gradient.
pub(crate) fn accumulate_rows(unit: &BackwardUnit, vector: ParamId, rows: View) -> Result<()> {
    unit.main_grad(vector)?.write_dense(|gradient, write| ops::sum_rows(unit.stream(), rows, gradient, write))
}
