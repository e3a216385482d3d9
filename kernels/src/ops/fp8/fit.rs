//! Fitting a tensor's scale in the operation that writes it. `Fit` in prelude.cuh is the kernels' half.

use std::sync::atomic::{AtomicU32, Ordering};

use super::cpu;
use crate::ops::launch::address;
use crate::ops::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{Result, Stream, View};

/// An operation's duty to the scale that an output carries, if any: see `View::fitting`.
#[must_use]
pub(in crate::ops) struct Fit<'a> {
    tensor: View<'a>,
    scale: Option<View<'a>>,
}

impl<'a> Fit<'a> {
    /// Takes the scale off `output`, which no check lets pass with one.
    pub(in crate::ops) fn take(stream: &Stream, output: &mut View<'a>) -> Result<Self> {
        let scale = output.take_scale();
        stream.check_views("fitting an FP8 scale", &[], scale.as_slice())?;
        Ok(Self { tensor: *output, scale })
    }

    /// The kernel's argument, null if there is nothing to fit.
    pub(in crate::ops) fn address(&self) -> u64 {
        address(self.scale)
    }

    /// Follows the operation on a CPU, where FP8 serves tests and another pass does not matter.
    pub(in crate::ops) fn on_cpu(self, stream: &Stream) -> Result<()> {
        let Some(scale) = self.scale else { return Ok(()) };
        let [tensor, scale] = Rows::all([self.tensor, scale]);
        on_cpu(stream, move |pool| {
            let bits = AtomicU32::new(scale.scalar().to_bits());
            pool.for_pieces(tensor.shape(), PIECE, |row, cols, [buffer]| {
                bits.fetch_max(cpu::scale_bits(tensor.read(row, cols.start, buffer)), Ordering::Relaxed);
            });
            scale.store(0, 0, &[f32::from_bits(bits.into_inner())]);
            Ok(())
        })
    }
}
