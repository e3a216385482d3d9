//! Copies to, from and within a device.

use super::{Stream, StreamInternals};
use crate::tensor::ViewInternals;
use crate::{Result, Scalar, View, ensure};

impl Stream {
    /// Queues a copy of `values` into a contiguous view of their type and number. They may be dropped at once.
    pub fn write<T: Scalar>(&self, to: View<'_>, values: &[T]) -> Result<()> {
        self.check_views("write", &[], &[to])?;
        let fits = to.dtype() == T::DTYPE && to.len() == values.len() && to.is_contiguous();
        ensure!(fits, "write: {} values of {} do not fill a contiguous {to:?}", values.len(), T::DTYPE);
        if let Some(cuda) = self.cuda() {
            return cuda.upload(&self.state.failure, to.address(), bytemuck::cast_slice(values));
        }
        let to = to.host();
        let values = values.to_vec();
        self.enqueue_host(move || {
            // SAFETY: the stream's order gives this job the view.
            unsafe { to.slice_mut() }.copy_from_slice(&values);
            Ok(())
        });
        Ok(())
    }

    /// Waits for the stream, and returns the view's elements row by row. `T` must be their type.
    pub fn read<T: Scalar>(&self, from: View<'_>) -> Result<Vec<T>> {
        self.check_views("read", &[from], &[])?;
        ensure!(from.dtype() == T::DTYPE, "read: {from:?} does not hold {}; convert it first", T::DTYPE);
        if let Some(cuda) = self.cuda() {
            let mut values = vec![T::zeroed(); from.len()];
            self.synchronize()?;
            return cuda.download(from, bytemuck::cast_slice_mut(&mut values)).map(|()| values);
        }
        let from = from.host();
        let (sender, receiver) = std::sync::mpsc::channel();
        self.enqueue_host(move || {
            let mut values = Vec::with_capacity(from.rows * from.cols);
            for row in 0..from.rows {
                // SAFETY: the stream's order keeps writers away.
                values.extend_from_slice(unsafe { from.row::<T>(row) });
            }
            let _ = sender.send(values);
            Ok(())
        });
        self.synchronize()?;
        Ok(receiver.recv().unwrap_or_default())
    }

    /// Queues a copy between views of one type, and of one shape unless both are contiguous.
    pub fn copy(&self, from: View<'_>, to: View<'_>) -> Result<()> {
        self.check_views("copy", &[from], &[to])?;
        self.queue_copy(from, to)
    }

    pub(super) fn queue_copy(&self, from: View<'_>, to: View<'_>) -> Result<()> {
        let flat = from.is_contiguous() && to.is_contiguous();
        let fits = from.dtype() == to.dtype() && from.len() == to.len() && (flat || from.rows() == to.rows());
        ensure!(fits, "copy: {from:?} does not fit {to:?}");
        let (from, to) = if flat { (from.reshape(1, to.len())?, to.reshape(1, to.len())?) } else { (from, to) };
        if from.is_empty() || (from.address() == to.address() && from.stride() == to.stride()) {
            return Ok(());
        }
        ensure!(!from.overlaps(to), "copy: {from:?} and {to:?} overlap");
        if let Some(cuda) = self.cuda() {
            return cuda.copy(from, to);
        }
        let from = from.host();
        let to = to.host();
        self.enqueue_host(move || {
            for row in 0..from.rows {
                // SAFETY: the stream's order gives this job both views, and they do not overlap.
                unsafe { to.row_mut::<u8>(row).copy_from_slice(from.row(row)) };
            }
            Ok(())
        });
        Ok(())
    }
}
