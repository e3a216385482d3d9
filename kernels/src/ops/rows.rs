//! What the CPU operations share: any floating-point matrix seen as rows of `f32`, and work spread over threads.

use std::ops::Range;

use half::slice::HalfFloatSliceExt;

use super::simd::{add_to, vectorised};
use crate::stream::StreamInternals;
use crate::tensor::ViewInternals;
use crate::{DType, HostView, Result, Scalar, Stream, Threads, View, Write, bf16, ensure, f16};

/// How many elements of a row an element-wise operation takes at once, so that its buffers stay in the L1 cache.
pub(super) const PIECE: usize = 2048;

/// The fewest elements that are worth handing to another thread.
const TASK: usize = 1 << 16;

/// Queues a CPU operation.
pub(super) fn on_cpu(stream: &Stream, job: impl FnOnce(&Pool) -> Result<()> + Send + 'static) -> Result<()> {
    let pool = Pool(stream.threads());
    stream.enqueue_host(move || job(&pool));
    Ok(())
}

/// The device's threads.
pub(super) struct Pool(pub(super) Threads);

impl Pool {
    /// Runs `task(0)` to `task(count - 1)`, each about `size` elements of work, with `K` buffers of `len` floats.
    pub(super) fn for_tasks<const K: usize>(
        &self,
        count: usize,
        size: usize,
        len: usize,
        task: impl Fn(usize, [&mut [f32]; K]) + Sync,
    ) {
        let together = TASK.div_ceil(size.max(1)).max(count / (8 * self.0.count()));
        self.0.for_each(count.div_ceil(together), |batch| {
            let mut buffers: [Vec<f32>; K] = std::array::from_fn(|_| vec![0.0; len]);
            for index in batch * together..count.min((batch + 1) * together) {
                task(index, buffers.each_mut().map(Vec::as_mut_slice));
            }
        });
    }

    /// Cuts each row into pieces of `piece` columns, and runs `task(row, columns, buffers of that length)` on each.
    pub(super) fn for_pieces<const K: usize>(
        &self,
        [rows, cols]: [usize; 2],
        piece: usize,
        task: impl Fn(usize, Range<usize>, [&mut [f32]; K]) + Sync,
    ) {
        let piece = piece.min(cols).max(1);
        let per_row = cols.div_ceil(piece);
        self.for_tasks(rows * per_row, piece, piece, |index, buffers| {
            let start = index % per_row * piece;
            let len = piece.min(cols - start);
            task(index / per_row, start..start + len, buffers.map(|buffer| &mut buffer[..len]));
        });
    }
}

/// A checked view inside a queued CPU operation.
///
/// The stream's order gives the operation its views. Within it, tasks write disjoint elements, and never hold a
/// borrowed slice while they write a view that the checks allow to be the same one.
pub(super) struct Rows(HostView);

impl Rows {
    pub(super) fn new(view: View) -> Self {
        Self(view.host())
    }

    pub(super) fn all<const N: usize>(views: [View; N]) -> [Self; N] {
        views.map(Self::new)
    }

    pub(super) fn optional(view: Option<View>) -> Option<Self> {
        view.map(Self::new)
    }

    pub(super) fn shape(&self) -> [usize; 2] {
        [self.0.rows, self.0.cols]
    }

    pub(super) fn host(&self) -> &HostView {
        &self.0
    }

    fn span<T: Scalar>(&self, row: usize, cols: Range<usize>) -> *mut [T] {
        assert!(size_of::<T>() == self.0.dtype.size() && row < self.0.rows && cols.end <= self.0.cols);
        let first = self.0.pointer::<T>().wrapping_add(row * self.0.stride + cols.start);
        std::ptr::slice_from_raw_parts_mut(first, cols.len())
    }

    /// Part of a row, in its own type.
    pub(super) fn slice<T: Scalar>(&self, row: usize, cols: Range<usize>) -> &[T] {
        // SAFETY: `span` checks the type and the bounds; see the type's rules for why nothing writes it.
        unsafe { &*self.span(row, cols) }
    }

    /// One element, in its own type.
    pub(super) fn get<T: Scalar>(&self, row: usize, col: usize) -> T {
        self.slice(row, col..col + 1)[0]
    }

    /// The first element of an fp32 view.
    pub(super) fn scalar(&self) -> f32 {
        self.get(0, 0)
    }

    /// Changes part of a row, in its own type.
    pub(super) fn modify<T: Scalar, R>(&self, row: usize, cols: Range<usize>, change: impl FnOnce(&mut [T]) -> R) -> R {
        // SAFETY: `span` checks the type and the bounds; see the type's rules for why nothing else touches it.
        change(unsafe { &mut *self.span(row, cols) })
    }

    /// Copies the elements from `col` on into `values`.
    pub(super) fn load(&self, row: usize, col: usize, values: &mut [f32]) {
        let cols = col..col + values.len();
        match self.0.dtype {
            DType::BF16 => widen(self.slice(row, cols), values),
            DType::F16 => self.slice::<f16>(row, cols).convert_to_f32_slice(values),
            _ => values.copy_from_slice(self.slice(row, cols)),
        }
    }

    /// Rounds `values` into the elements from `col` on.
    pub(super) fn store(&self, row: usize, col: usize, values: &[f32]) {
        let cols = col..col + values.len();
        match self.0.dtype {
            DType::BF16 => self.modify(row, cols, |to| narrow(values, to)),
            DType::F16 => self.modify(row, cols, |to: &mut [f16]| to.convert_from_f32_slice(values)),
            _ => self.modify(row, cols, |to| to.copy_from_slice(values)),
        }
    }

    /// As many elements from `col` on as `buffer` holds; fp32 ones are not copied.
    pub(super) fn read<'a>(&'a self, row: usize, col: usize, buffer: &'a mut [f32]) -> &'a [f32] {
        if self.0.dtype == DType::F32 {
            return self.slice(row, col..col + buffer.len());
        }
        self.load(row, col, buffer);
        buffer
    }

    /// Lets `write` give part of a row its values, through `buffer` unless it is fp32.
    pub(super) fn overwrite<R>(
        &self,
        row: usize,
        cols: Range<usize>,
        buffer: &mut [f32],
        write: impl FnOnce(&mut [f32]) -> R,
    ) -> R {
        if self.0.dtype == DType::F32 {
            return self.modify(row, cols, write);
        }
        let result = write(buffer);
        self.store(row, cols.start, buffer);
        result
    }

    /// The same, starting from the present values.
    pub(super) fn update<R>(
        &self,
        row: usize,
        cols: Range<usize>,
        buffer: &mut [f32],
        change: impl FnOnce(&mut [f32]) -> R,
    ) -> R {
        if self.0.dtype != DType::F32 {
            self.load(row, cols.start, buffer);
        }
        self.overwrite(row, cols, buffer, change)
    }

    /// Stores `values` from `col` on, or adds them in fp32 by way of `buffer`, which has their length.
    pub(super) fn write(&self, row: usize, col: usize, values: &[f32], buffer: &mut [f32], write: Write) {
        match write {
            Write::Set => self.store(row, col, values),
            Write::Add => self.update(row, col..col + values.len(), buffer, |sums| add_to(sums, values)),
        }
    }

    /// A single row of indices, each checked to be below `count` or `exempt`.
    pub(super) fn indices(&self, what: &str, count: usize, exempt: Option<u32>) -> Result<&[u32]> {
        let indices = self.slice::<u32>(0, 0..self.0.cols);
        for (token, &index) in indices.iter().enumerate() {
            ensure!(
                (index as usize) < count || Some(index) == exempt,
                "{what} {index} of token {token} is not below {count}"
            );
        }
        Ok(indices)
    }
}

// The `half` crate converts bf16 with branches, which the compiler does not turn into SIMD.
vectorised! {
    fn widen(from: &[bf16], to: &mut [f32]) {
        for (from, to) in from.iter().zip(to) {
            *to = f32::from_bits(u32::from(from.to_bits()) << 16);
        }
    }

    fn narrow(from: &[f32], to: &mut [bf16]) {
        for (from, to) in from.iter().zip(to) {
            let bits = from.to_bits();
            let rounded = if from.is_nan() { bits | 1 << 22 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) };
            *to = bf16::from_bits((rounded >> 16) as u16);
        }
    }
}
