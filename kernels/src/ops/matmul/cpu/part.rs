//! One thread's part of a product.
//!
//! Each pass packs a block of the right side into the L2 cache, and multiplies all rows of the left side by it.

use std::cell::RefCell;

use memmap2::MmapRaw;
use parking_lot::Mutex;
use pulp::{Simd, WithSimd};

use super::pack::GROUP;
use super::product::{DEPTH, Product};
use super::progress::{Part, Progress};
use super::tile::{Prefetcher, Sums, Tile};
use crate::memory::map_zeros;
use crate::ops::simd;
use crate::{DType, Result, Write};

/// The most columns of a part, with AVX-512: such processors have at least 1 MiB of L2 cache.
const COLS: usize = 576;
/// The same for other processors, some of which have 256 KiB.
const FEWER_COLS: usize = 192;
/// The rows of the left side that are packed at once: a multiple of every tile's, and whole cache lines if transposed.
const ROWS: usize = 48;
/// While a pass is at so many last rows, the right side of the next one is fetched.
const LAST_ROWS: usize = 128;
/// The most rows of a part of a 16-bit output, whose sums are held in fp32.
pub(super) const HELD_ROWS: usize = 576;

/// A thread's buffers. Each starts on a cache line, and any bits are a valid value.
#[repr(C, align(64))]
struct Scratch {
    buffers: Buffers,
    held: [f32; HELD_ROWS * COLS],
}

#[repr(C)]
struct Buffers {
    right: [f32; DEPTH * COLS],
    left: [f32; ROWS * DEPTH],
    converted: [f32; GROUP * COLS],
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

/// The most columns of a part.
pub(super) fn most_cols() -> usize {
    match simd::arch() {
        #[cfg(target_arch = "x86_64")]
        pulp::Arch::V4(_) => COLS,
        _ => FEWER_COLS,
    }
}

/// Computes a part. If the output is fp32, others may take over some of it through `progress`.
///
/// # Safety
/// The part must lie inside the output, and nothing else may touch it but those who take over.
pub(super) unsafe fn compute(product: &Product, part: Part, progress: &Mutex<Progress>) -> Result<()> {
    let out = &product.out;
    let Part { rows, cols, .. } = part.clone();
    assert!(cols.len() <= COLS);
    with_scratch(|Scratch { buffers, held }| {
        if out.host().dtype == DType::F32 {
            let sums = Sums { first: out.host().pointer(), stride: out.host().stride }.at(rows.start, cols.start);
            return simd::arch().dispatch(Passes { product, part, progress, sums, buffers });
        }
        let held = &mut held[..rows.len() * COLS];
        if product.write == Write::Add {
            let held = rows.clone().zip(held.chunks_exact_mut(COLS));
            for (row, sums) in held {
                out.load(row, cols.start, &mut sums[..cols.len()]);
            }
        }
        let sums = Sums { first: held.as_mut_ptr(), stride: COLS };
        simd::arch().dispatch(Passes { product, part, progress: &Mutex::default(), sums, buffers });
        for (row, sums) in rows.zip(held.chunks_exact(COLS)) {
            out.store(row, cols.start, &sums[..cols.len()]);
        }
    })
}

struct Passes<'a> {
    product: &'a Product,
    part: Part,
    progress: &'a Mutex<Progress>,
    /// The part's rows and columns.
    sums: Sums,
    buffers: &'a mut Buffers,
}

impl WithSimd for Passes<'_> {
    type Output = ();

    /// A tile's sums, one step of its right side and one element of its left side fill the registers.
    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        if const { S::REGISTER_COUNT >= 32 } {
            self.run::<S, 8, 3>(simd);
        } else if const { S::F32_LANES > 1 } {
            self.run::<S, 6, 2>(simd);
        } else {
            self.run::<S, 4, 8>(simd);
        }
    }
}

impl Passes<'_> {
    #[inline(always)]
    fn run<S: Simd, const M: usize, const N: usize>(self, simd: S) {
        let Self { product, part, progress, sums, buffers: Buffers { right: strips, left: packed, converted } } = self;
        let Product { left, right, write, .. } = product;
        let width = N * S::F32_LANES;
        let together = if left.needs_no_packing() { M } else { ROWS };
        let across = part.cols.len().div_ceil(width);
        let mut packed_pass = None;
        let mut prefetcher = [Prefetcher::NOTHING; 2];
        *progress.lock() = Progress::new(part.clone());
        loop {
            let mut progress = progress.lock();
            let Some((rows, pass)) = progress.advance(together) else { return };
            let (next_rows, next_pass) = progress.peek(together).unwrap_or_default();
            drop(progress);

            let depth = product.stretch(pass);
            if packed_pass.replace(pass) != Some(pass) {
                right.pack(simd, width, part.cols.clone(), depth.clone(), strips, converted);
            }
            prefetcher[0] = left.prefetcher(next_rows, product.stretch(next_pass), together * across);
            if pass + 1 < part.passes.end && rows.contains(&part.rows.end.saturating_sub(LAST_ROWS)) {
                prefetcher[1] = right.prefetcher(part.cols.clone(), product.stretch(pass + 1), LAST_ROWS * across);
            }
            let (mut left, step) = left.as_left::<S, M>(simd, rows.clone(), depth.clone(), packed, converted);
            for row in rows.clone().step_by(M) {
                let out = sums.at(row - part.rows.start, 0);
                let shape = [M.min(rows.end - row), part.cols.len()];
                let add = pass > 0 || *write == Write::Add;
                let tile = Tile { left, right: strips.as_ptr(), depth: depth.len(), out, shape, add };
                simd.vectorize(TileRow::<M, N> { tile, prefetcher: &mut prefetcher });
                left.first = left.first.wrapping_add(step);
            }
        }
    }
}

/// All tiles that share their rows: `tile` has the width of the block.
struct TileRow<'a, const M: usize, const N: usize> {
    tile: Tile,
    prefetcher: &'a mut [Prefetcher; 2],
}

impl<const M: usize, const N: usize> WithSimd for TileRow<'_, M, N> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let Self { mut tile, prefetcher } = self;
        let width = N * S::F32_LANES;
        let mut cols = tile.shape[1];
        while cols > 0 {
            tile.shape[1] = cols.min(width);
            // SAFETY: `run` made both sides for this shape, and `compute` was promised the output.
            unsafe {
                match tile.shape[1].div_ceil(S::F32_LANES) {
                    1 => tile.compute::<S, M, N, 1>(simd, prefetcher),
                    2 if N > 2 => tile.compute::<S, M, N, 2>(simd, prefetcher),
                    _ => tile.compute::<S, M, N, N>(simd, prefetcher),
                }
            }
            cols -= tile.shape[1];
            tile.right = tile.right.wrapping_add(width * tile.depth);
            tile.out = tile.out.at(0, width);
        }
    }
}
