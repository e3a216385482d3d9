//! Stochastic rounding of optimizer state to bf16.
//!
//! A moment moves by less than bf16's step in most updates, and rounding to the nearest would leave it where it is. So
//! it rounds up with a probability that keeps its mean. The noise follows from counters, and needs no state.

use std::ops::Range;

use crate::DType;
use crate::ops::rows::Rows;

/// Which noise an update's elements get. It is the same as `Rounding` in kernel.cu.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, bytemuck::NoUninit)]
pub struct Rounding {
    /// Well mixed, and another for each parameter and step.
    pub key: u64,
    /// The index of the first element within its parameter.
    pub first: u64,
}

impl Rounding {
    /// Has `change` update some elements of the `number`th state, which is 0 or 1, in fp32.
    pub(super) fn update(
        self,
        state: &Rows,
        number: u32,
        cols: Range<usize>,
        buffer: &mut [f32],
        change: impl FnOnce(&mut [f32]),
    ) {
        let first = self.first + cols.start as u64;
        let is_rounded = state.host().dtype == DType::BF16;
        state.update(0, cols, buffer, |values| {
            change(values);
            if is_rounded {
                for (index, value) in (first..).zip(values).filter(|(_, value)| !value.is_nan()) {
                    let noise = self.noise(index) >> (16 * number) & 0xffff;
                    *value = f32::from_bits((value.to_bits() + noise) & 0xffff_0000);
                }
            }
        });
    }

    fn noise(self, index: u64) -> u32 {
        let low = scramble((index as u32).wrapping_add(self.key as u32));
        scramble(low ^ ((index >> 32) as u32).wrapping_add((self.key >> 32) as u32))
    }
}

/// Wellons' `lowbias32`.
fn scramble(bits: u32) -> u32 {
    let bits = (bits ^ bits >> 16).wrapping_mul(0x7feb_352d);
    let bits = (bits ^ bits >> 15).wrapping_mul(0x846c_a68b);
    bits ^ bits >> 16
}
