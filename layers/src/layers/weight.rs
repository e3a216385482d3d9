//! A linear layer's weight as its matmuls see it, whichever way it is stored and padded.

use flatshard_fsdp::{BackwardUnit, ParamId, Unit};
use flatshard_kernels::{Operand, Result, View, ops};

use super::padding::PaddedWeight;
use crate::context::Context;

#[derive(Clone, Debug)]
pub(super) struct Weight {
    pub id: ParamId,
    /// Whether it is stored as `[inputs, outputs]`.
    pub is_transposed: bool,
    pub padding: Option<PaddedWeight>,
}

impl Weight {
    /// In the layout in which it is stored.
    pub fn stored<'a>(&self, unit: &'a Unit, cx: Context<'a>) -> Result<View<'a>> {
        let weight = unit.weight(self.id)?;
        match &self.padding {
            Some(padding) => padding.copy(unit.stream(), cx, weight),
            None => Ok(weight),
        }
    }

    /// An FP8 weight in the other layout, which may be written to `buffer`.
    pub fn transposed<'a>(&self, unit: &'a Unit, cx: Context<'a>, buffer: View<'a>) -> Result<View<'a>> {
        if self.padding.is_none() {
            return unit.transposed_weight(self.id, buffer);
        }
        let stored = self.stored(unit, cx)?;
        let transposed = buffer.reshape(stored.cols(), stored.rows())?;
        ops::transpose(unit.stream(), stored, transposed)?;
        Ok(transposed)
    }

    /// As `[outputs, inputs]`.
    pub fn operand<'a>(&self, unit: &'a Unit, cx: Context<'a>) -> Result<Operand<'a>> {
        let stored = self.stored(unit, cx)?;
        Ok(if self.is_transposed { stored.t() } else { stored.into() })
    }

    /// Adds the gradient that follows from these two to its `main_grad`.
    pub fn accumulate(&self, unit: &BackwardUnit, cx: Context, dy: Operand, x: Operand) -> Result<()> {
        let [a, b] = if self.is_transposed { [x, dy] } else { [dy, x] };
        match &self.padding {
            Some(padding) if unit.is_trained(self.id)? => padding.accumulate(unit, cx, self.id, a, b),
            Some(_) => Ok(()),
            None => unit.main_grad(self.id)?.accumulate_matmul(a, b),
        }
    }
}
