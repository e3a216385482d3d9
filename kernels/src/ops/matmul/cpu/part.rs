//! One thread's part of a product, cut into blocks that stay in its caches.
//!
//! A block of the right side is packed into the L2 cache, and all rows of the left side pass by it.

use std::cell::RefCell;
use std::ops::Range;

use memmap2::MmapRaw;
use pulp::{Simd, WithSimd};

use super::Product;
use super::pack::GROUP;
use super::tile::{Sums, Tile, Upcoming};
use crate::memory::map_zeros;
use crate::ops::simd;
use crate::{DType, Result, Write};

/// The most terms that are summed in registers.
const DEPTH: usize = 288;
/// The most columns of a block, with AVX-512: such processors have at least 1 MiB of L2 cache.
const COLS: usize = 576;
/// The same for other processors, some of which have 256 KiB.
const FEWER_COLS: usize = 192;
/// The rows of the left side that are packed at once: a multiple of every tile's, and whole cache lines if transposed.
const ROWS: usize = 48;
/// The rows of a 16-bit output whose fp32 sums are held at once.
const HELD_ROWS: usize = 576;

/// A thread's buffers. Each starts on a cache line, and any bits are a valid value.
#[repr(C, align(64))]
struct Scratch {
    right: [f32; DEPTH * COLS],
    left: [f32; ROWS * DEPTH],
    converted: [f32; GROUP * DEPTH],
    held: [f32; HELD_ROWS * COLS],
}

/// Lends this thread's buffers. They lie on a huge page, if the system has those, where they fill the cache evenly.
fn with_scratch(work: impl FnOnce(&mut Scratch)) -> Result<()> {
    const HUGE_PAGE: usize = 2 << 20;
    thread_local!(static MAP: RefCell<Option<MmapRaw>> = const { RefCell::new(None) });
    MAP.with_borrow_mut(|map| {
        let bytes = size_of::<Scratch>().next_multiple_of(HUGE_PAGE) + HUGE_PAGE;
        let start = match map {
            Some(map) => map.as_mut_ptr(),
            None => map.insert(map_zeros(bytes)?).as_mut_ptr(),
        };
        // SAFETY: the map has room after any alignment, and is borrowed for as long as the reference lives.
        work(unsafe { &mut *start.map_addr(|address| address.next_multiple_of(HUGE_PAGE)).cast() });
        Ok(())
    })
}

/// Pieces of `range` with at most `most` elements, as even as can be if all but the last are multiples of `multiple`.
fn even_pieces(range: Range<usize>, most: usize, multiple: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let size = range.len().div_ceil(range.len().div_ceil(most)).next_multiple_of(multiple);
    pieces(range, size)
}

fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range.clone().step_by(size).map(move |start| start..range.end.min(start + size))
}

/// Computes these rows and columns of the output.
///
/// # Safety
/// They must lie inside the output, and nothing else may touch them.
pub(super) unsafe fn compute(product: &Product, rows: Range<usize>, cols: Range<usize>) -> Result<()> {
    with_scratch(|scratch| simd::arch().dispatch(Part { product, rows, cols, scratch }))
}

struct Part<'a> {
    product: &'a Product,
    rows: Range<usize>,
    cols: Range<usize>,
    scratch: &'a mut Scratch,
}

impl WithSimd for Part<'_> {
    type Output = ();

    /// A tile's sums, one step of its right side and one element of its left side fill the registers.
    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        if const { S::REGISTER_COUNT >= 32 } {
            self.blocks::<S, 8, 3>(simd);
        } else if const { S::F32_LANES > 1 } {
            self.blocks::<S, 6, 2>(simd);
        } else {
            self.blocks::<S, 4, 8>(simd);
        }
    }
}

impl Part<'_> {
    #[inline(always)]
    fn blocks<S: Simd, const M: usize, const N: usize>(&mut self, simd: S) {
        let (Product { out, depth, write, .. }, width) = (self.product, N * S::F32_LANES);
        // The sum is cut by its length alone, so that neither the threads nor the vector width change a bit.
        let depths = even_pieces(0..*depth, DEPTH, 16);
        let most_cols = if S::F32_LANES >= 16 { COLS } else { FEWER_COLS };
        let in_place = out.host().dtype == DType::F32;
        for cols in even_pieces(self.cols.clone(), most_cols, width) {
            for rows in even_pieces(self.rows.clone(), if in_place { usize::MAX } else { HELD_ROWS }, M) {
                if !in_place && *write == Write::Add {
                    let held = rows.clone().zip(self.scratch.held.chunks_exact_mut(COLS));
                    held.for_each(|(row, sums)| out.load(row, cols.start, &mut sums[..cols.len()]));
                }
                let sums = if in_place {
                    Sums { first: out.host().pointer(), stride: out.host().stride }.at(rows.start, cols.start)
                } else {
                    Sums { first: self.scratch.held.as_mut_ptr(), stride: COLS }
                };
                for depth in depths.clone() {
                    self.block::<S, M, N>(simd, rows.clone(), cols.clone(), depth, sums);
                }
                if !in_place {
                    let held = rows.zip(self.scratch.held.chunks_exact(COLS));
                    held.for_each(|(row, sums)| out.store(row, cols.start, &sums[..cols.len()]));
                }
            }
        }
    }

    /// Adds one stretch of the depth to `sums`, which has these rows and columns.
    #[inline(always)]
    fn block<S: Simd, const M: usize, const N: usize>(
        &mut self,
        simd: S,
        rows: Range<usize>,
        cols: Range<usize>,
        depth: Range<usize>,
        sums: Sums,
    ) {
        let (Product { left, right, write, .. }, width) = (self.product, N * S::F32_LANES);
        let Scratch { right: strips, left: packed, converted, .. } = self.scratch;
        right.pack(simd, width, cols.clone(), depth.clone(), strips, converted);
        let together = if left.needs_no_packing() { M } else { ROWS };
        let add = depth.start > 0 || *write == Write::Add;
        for group in pieces(rows.clone(), together) {
            let (mut tile_left, step) = left.as_left::<S, M>(simd, group.clone(), depth.clone(), packed, converted);
            let turns = together * cols.len().div_ceil(width);
            let mut upcoming = left.upcoming(group.end..rows.end.min(group.end + together), depth.clone(), turns);
            for tile_rows in pieces(group, M) {
                let out = sums.at(tile_rows.start - rows.start, 0);
                let shape = [tile_rows.len(), cols.len()];
                let tile = Tile { left: tile_left, right: strips.as_ptr(), depth: depth.len(), out, shape, add };
                simd.vectorize(TileRow::<M, N> { tile, upcoming: &mut upcoming });
                tile_left.first = tile_left.first.wrapping_add(step);
            }
        }
    }
}

/// All tiles that share their rows: `tile` has the width of the block.
struct TileRow<'a, const M: usize, const N: usize> {
    tile: Tile,
    upcoming: &'a mut Upcoming,
}

impl<const M: usize, const N: usize> WithSimd for TileRow<'_, M, N> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { mut tile, upcoming } = self;
        let (width, mut cols) = (N * S::F32_LANES, tile.shape[1]);
        while cols > 0 {
            tile.shape[1] = cols.min(width);
            // SAFETY: `block` made both sides for this shape, and `compute` was promised the output.
            unsafe {
                match tile.shape[1].div_ceil(S::F32_LANES) {
                    1 => tile.compute::<S, M, N, 1>(simd, upcoming),
                    2 if N > 2 => tile.compute::<S, M, N, 2>(simd, upcoming),
                    _ => tile.compute::<S, M, N, N>(simd, upcoming),
                }
            }
            cols -= tile.shape[1];
            (tile.right, tile.out) = (tile.right.wrapping_add(width * tile.depth), tile.out.at(0, width));
        }
    }
}
