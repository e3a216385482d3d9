//! Blocks of an operand, copied into fp32 in the order in which tiles read them.

use std::ops::Range;

use pulp::Simd;

use super::tile::{Left, Prefetcher};
use crate::ops::fp8;
use crate::ops::rows::Rows;
use crate::ops::simd::{Cache, prefetch, transpose_8x8};
use crate::{DType, Operand};

/// The stored rows that are converted and copied together.
pub(super) const GROUP: usize = 8;

/// One side of a product. Its *lanes* are the rows of the left side or the columns of the right one, and its *depth* is
/// what the product sums over.
pub(super) struct Factor {
    rows: Rows,
    scale: Option<Rows>,
    /// Whether a stored row is a lane, and not a step in depth.
    rows_are_lanes: bool,
}

impl Factor {
    pub(super) fn left(operand: Operand) -> Self {
        Self {
            rows: Rows::new(operand.view),
            scale: Rows::optional(operand.scale),
            rows_are_lanes: !operand.transposed,
        }
    }

    pub(super) fn right(operand: Operand) -> Self {
        Self { rows_are_lanes: operand.transposed, ..Self::left(operand) }
    }

    /// Whether tiles can read it as their left side where it lies.
    pub(super) fn needs_no_packing(&self) -> bool {
        self.rows_are_lanes && self.rows.host().dtype == DType::F32
    }

    /// A block, to be called into the cache over so many `turns`.
    #[inline(always)]
    pub(super) fn prefetcher(&self, lanes: Range<usize>, depth: Range<usize>, turns: usize) -> Prefetcher {
        let (rows, cols) = if self.rows_are_lanes { (lanes, depth) } else { (depth, lanes) };
        let view = self.rows.host();
        let size = self.rows.host().dtype.size();
        Prefetcher::new(self.address(rows.start, cols.start), view.stride * size, rows.len(), cols.len() * size, turns)
    }

    #[inline(always)]
    fn address(&self, row: usize, col: usize) -> *const u8 {
        let view = self.rows.host();
        view.pointer::<u8>().wrapping_add((row * view.stride + col) * view.dtype.size())
    }

    /// Part of a stored row in fp32, converted into `buffer` if need be. The same part of the row that is read a
    /// [`GROUP`] later is called for, since a processor's own prefetcher does not follow such short runs.
    #[inline(always)]
    fn read<'a>(&'a self, row: usize, cols: &Range<usize>, buffer: &'a mut [f32]) -> &'a [f32] {
        let later = self.address(row + GROUP, cols.start);
        let buffer = &mut buffer[..cols.len()];
        for offset in (0..cols.len() * self.rows.host().dtype.size()).step_by(64) {
            prefetch(later.wrapping_add(offset), Cache::L2);
        }
        let Some(scale) = &self.scale else { return self.rows.read(row, cols.start, buffer) };
        fp8::cpu::dequantize(self.rows.slice(row, cols.clone()), scale.scalar(), buffer);
        buffer
    }

    /// The same for `count` rows. The others are empty.
    #[inline(always)]
    fn read_group<'a>(
        &'a self,
        first: usize,
        count: usize,
        cols: &Range<usize>,
        buffer: &'a mut [f32],
    ) -> [&'a [f32]; GROUP] {
        let mut rows = [&[][..]; GROUP];
        for (index, buffer) in buffer[..count * cols.len()].chunks_exact_mut(cols.len()).enumerate() {
            rows[index] = self.read(first + index, cols, buffer);
        }
        rows
    }

    /// Makes a block the left side of tiles of `M` rows. Returns the first tile's, and the step to the next one's.
    #[inline(always)]
    pub(super) fn as_left<S: Simd, const M: usize>(
        &self,
        simd: S,
        lanes: Range<usize>,
        depth: Range<usize>,
        packed: &mut [f32],
        buffer: &mut [f32],
    ) -> (Left, usize) {
        if self.needs_no_packing() && lanes.len().is_multiple_of(M) {
            let first = self.address(lanes.start, depth.start).cast();
            let row_step = self.rows.host().stride;
            return (Left { first, row_step, depth_step: 1 }, M * row_step);
        }
        let (row_step, depth_step) = if self.rows_are_lanes { (depth.len(), 1) } else { (1, M) };
        if self.rows_are_lanes {
            let (rows, padding) =
                packed[..lanes.len().next_multiple_of(M) * depth.len()].split_at_mut(lanes.len() * depth.len());
            for (lane, row) in lanes.zip(rows.chunks_exact_mut(depth.len())) {
                row.copy_from_slice(self.read(lane, &depth, buffer));
            }
            padding.fill(0.0);
        } else {
            self.pack(simd, M, lanes, depth.clone(), packed, buffer);
        }
        (Left { first: packed.as_ptr(), row_step, depth_step }, M * depth.len())
    }

    /// Copies a block into strips of `width` lanes, each with all lanes of one step in depth side by side. Zeros fill the
    /// last strip. `buffer` holds a [`GROUP`] of the block's stored rows.
    #[inline(always)]
    pub(super) fn pack<S: Simd>(
        &self,
        simd: S,
        width: usize,
        lanes: Range<usize>,
        depth: Range<usize>,
        packed: &mut [f32],
        buffer: &mut [f32],
    ) {
        let steps = depth.len();
        let strip = width * depth.len();
        let packed = &mut packed[..lanes.len().div_ceil(width) * strip];
        packed[lanes.len() / width * strip..].fill(0.0);
        if !self.rows_are_lanes {
            for step in (0..steps).step_by(GROUP) {
                let count = GROUP.min(steps - step);
                let rows = self.read_group(depth.start + step, count, &lanes, buffer);
                for (lane, strip) in (0..).step_by(width).zip(packed.chunks_exact_mut(strip)) {
                    let pairs = strip[step * width..][..count * width].chunks_exact_mut(width).zip(rows);
                    // Copies of a constant length become a few vector moves.
                    if lane + width <= lanes.len() {
                        for (to, row) in pairs {
                            to.copy_from_slice(&row[lane..][..width]);
                        }
                    } else {
                        pairs.for_each(|(to, row)| to[..lanes.len() - lane].copy_from_slice(&row[lane..]));
                    }
                }
            }
            return;
        }
        for (first, strip) in lanes.clone().step_by(width).zip(packed.chunks_exact_mut(strip)) {
            let filled = width.min(lanes.end - first);
            for lane in (0..filled).step_by(GROUP) {
                let count = GROUP.min(filled - lane);
                let rows = self.read_group(first + lane, count, &depth, buffer);
                let whole = if count == GROUP { steps / 8 * 8 } else { 0 };
                for step in (0..whole).step_by(8) {
                    transpose_8x8(simd, &rows, step, &mut strip[step * width + lane..], width);
                }
                for (index, row) in rows[..count].iter().enumerate() {
                    for step in whole..steps {
                        strip[step * width + lane + index] = row[step];
                    }
                }
            }
        }
    }
}
