//! The innermost loop: one tile of the output, summed in registers.

use pulp::Simd;

use crate::ops::simd::{Cache, LINE, prefetch};

/// How many elements ahead of its use the right side is called into the L1 cache.
const RIGHT_AHEAD: usize = 64 * LINE;

/// Memory that will soon be read. Tiles call it into the L2 cache a few lines at a time, so that no load waits for it.
#[derive(Clone, Copy)]
pub(super) struct Prefetcher {
    row: *const u8,
    stride: usize,
    rows: usize,
    lines: usize,
    line: usize,
    /// Lines called for at once.
    pace: usize,
}

impl Prefetcher {
    pub(super) const NOTHING: Self = Self { row: std::ptr::null(), stride: 0, rows: 0, lines: 0, line: 0, pace: 0 };

    /// The first `bytes` of `rows` rows, `stride` bytes apart, spread over so many `turns`.
    pub(super) fn new(first: *const u8, stride: usize, rows: usize, bytes: usize, turns: usize) -> Self {
        let lines = (first.addr() % 64 + bytes).div_ceil(64);
        Self { row: first, stride, rows, lines, line: 0, pace: (rows * lines).div_ceil(turns) }
    }

    #[inline(always)]
    fn turn(&mut self) {
        for _ in 0..self.pace {
            if self.rows == 0 {
                return;
            }
            prefetch(self.row.wrapping_add(self.line << 6), Cache::L2);
            self.line += 1;
            if self.line == self.lines {
                self.row = self.row.wrapping_add(self.stride);
                self.rows -= 1;
                self.line = 0;
            }
        }
    }
}

/// The left side of a tile. Its elements are read one at a time, so either layout will do.
#[derive(Clone, Copy)]
pub(super) struct Left {
    pub(super) first: *const f32,
    pub(super) row_step: usize,
    pub(super) depth_step: usize,
}

/// Rows of fp32 sums.
#[derive(Clone, Copy)]
pub(super) struct Sums {
    pub(super) first: *mut f32,
    pub(super) stride: usize,
}

impl Sums {
    #[inline(always)]
    pub(super) fn at(self, row: usize, col: usize) -> Self {
        Self { first: self.first.wrapping_add(row * self.stride + col), ..self }
    }
}

/// One product of `M` rows by a strip of columns.
pub(super) struct Tile {
    pub(super) left: Left,
    /// A packed strip: for each step in depth, `N` vectors.
    pub(super) right: *const f32,
    pub(super) depth: usize,
    pub(super) out: Sums,
    /// The part of the tile that lies inside the output.
    pub(super) shape: [usize; 2],
    pub(super) add: bool,
}

impl Tile {
    /// Computes the first `V` of the strip's `N` vectors, and gives `prefetcher` `M` turns. Each element is one chain of
    /// multiply-adds from zero, so neither the tile's shape nor an element's place in it changes a bit.
    ///
    /// # Safety
    /// `left` must have `M` rows, `right` must be aligned to vectors, and both must have the depth. `out` must have the
    /// shape, of at most `M` rows and `V` vectors, and nothing else may touch it.
    #[inline(always)]
    pub(super) unsafe fn compute<S: Simd, const M: usize, const N: usize, const V: usize>(
        &self,
        simd: S,
        prefetcher: &mut [Prefetcher; 2],
    ) {
        let Left { first: mut left, row_step, depth_step } = self.left;
        // If the compiler knew how these come about, it would spend an addition on each, in every step.
        let rows: [usize; M] = std::hint::black_box(std::array::from_fn(|row| row * row_step));
        let mut right = self.right;
        let mut sums = [[simd.splat_f32s(0.0); V]; M];
        let mut out_row = self.out.first;
        let mut remaining = self.depth;
        let share = self.depth.div_ceil(M + 1);
        // Requests to memory are spread over the tile: many at once would hold up the loads of `right`.
        for turn in 0..=M {
            if turn < M {
                prefetcher[0].turn();
                prefetcher[1].turn();
                for col in (0..V * S::F32_LANES).step_by(LINE) {
                    prefetch(out_row.wrapping_add(col), Cache::Own);
                }
                out_row = out_row.wrapping_add(self.out.stride);
            }
            let steps = share.min(remaining);
            let end = right.wrapping_add(steps * N * S::F32_LANES);
            remaining -= steps;
            // Wrapping arithmetic and `read` keep a debug build's checks out of this loop.
            while right != end {
                // SAFETY: the caller's promise.
                let vectors = unsafe { right.cast::<[S::f32s; V]>().read() };
                for line in 0..(N * S::F32_LANES).div_ceil(LINE) {
                    prefetch(right.wrapping_add(RIGHT_AHEAD + line * LINE), Cache::L1);
                }
                for (&row, sums) in rows.iter().zip(&mut sums) {
                    // SAFETY: the caller's promise.
                    let factor = simd.splat_f32s(unsafe { left.wrapping_add(row).read() });
                    for v in 0..V {
                        sums[v] = simd.mul_add_e_f32s(factor, vectors[v], sums[v]);
                    }
                }
                left = left.wrapping_add(depth_step);
                right = right.wrapping_add(N * S::F32_LANES);
            }
        }
        if self.shape != [M, V * S::F32_LANES] {
            let copy = sums;
            // SAFETY: the caller's promise.
            return unsafe { self.store_part(bytemuck::cast_slice(copy.as_flattened()), V * S::F32_LANES) };
        }
        for (row, sums) in sums.iter().enumerate() {
            let out = self.out.at(row, 0).first.cast::<S::f32s>();
            for (v, &sum) in sums.iter().enumerate() {
                let out = out.wrapping_add(v);
                // SAFETY: the whole tile lies inside the output.
                unsafe { out.write_unaligned(if self.add { simd.add_f32s(out.read_unaligned(), sum) } else { sum }) };
            }
        }
    }

    /// # Safety
    /// As for [`Self::compute`].
    #[inline(always)]
    unsafe fn store_part(&self, sums: &[f32], width: usize) {
        for (row, sums) in sums.chunks_exact(width).take(self.shape[0]).enumerate() {
            // SAFETY: the row lies inside the shape.
            let out = unsafe { std::slice::from_raw_parts_mut(self.out.at(row, 0).first, self.shape[1]) };
            for (out, &sum) in out.iter_mut().zip(sums) {
                *out = if self.add { *out + sum } else { sum };
            }
        }
    }
}
