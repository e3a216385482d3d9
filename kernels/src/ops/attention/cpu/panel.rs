//! Small fp32 matrices that stay in the cache, and their products.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use pulp::{Simd, WithSimd};

use crate::ops::simd::{self, LINE};

/// Products have a multiple of this many rows.
pub(super) const ROWS: usize = 8;

/// How many dropped panels a thread keeps, and of how many elements at most.
const SPARE_PANELS: usize = 16;
const LARGEST_SPARE: usize = 1 << 16;

thread_local! {
    /// The allocator would give these back to the system after every head, and the next one would fault them in again.
    static SPARE: RefCell<Vec<Vec<f32>>> = const { RefCell::new(Vec::new()) };
}

/// A row-major matrix whose rows start on cache lines, which are as wide as the widest vector.
pub(super) struct Panel {
    storage: Vec<f32>,
    start: usize,
    width: usize,
}

impl Panel {
    pub(super) fn zeros(rows: usize, width: usize) -> Self {
        assert!(width.is_multiple_of(LINE));
        let mut storage = SPARE.with_borrow_mut(Vec::pop).unwrap_or_default();
        storage.clear();
        storage.resize(rows * width + LINE, 0.0);
        let start = storage.as_ptr().addr().wrapping_neg() / size_of::<f32>() % LINE;
        storage.truncate(start + rows * width);
        Self { storage, start, width }
    }

    pub(super) fn rows_mut(&mut self, first: usize, count: usize) -> &mut [f32] {
        let width = self.width;
        &mut self[first * width..][..count * width]
    }

    /// The rows from `first` on, as a product's left side.
    pub(super) fn left(&self, first: usize) -> Left<'_> {
        Left { values: &self[first * self.width..], row_step: self.width, depth_step: 1 }
    }

    pub(super) fn transpose_into(&self, other: &mut Panel) {
        assert_eq!([self.len(), other.len()], [self.width * other.width; 2]);
        simd::arch().dispatch(Transpose { from: self, to: other });
    }
}

impl Drop for Panel {
    fn drop(&mut self) {
        SPARE.with_borrow_mut(|spare| {
            if spare.len() < SPARE_PANELS && self.storage.capacity() <= LARGEST_SPARE {
                spare.push(std::mem::take(&mut self.storage));
            }
        });
    }
}

struct Transpose<'a> {
    from: &'a Panel,
    to: &'a mut Panel,
}

impl WithSimd for Transpose<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(self, simd: S) {
        let width = self.from.width;
        let height = self.to.width;
        let to = &mut **self.to;
        for (row, rows) in (0..).step_by(8).zip(self.from.chunks_exact(8 * width)) {
            let rows = std::array::from_fn(|index| &rows[index * width..][..width]);
            for col in (0..width).step_by(8) {
                simd::transpose_8x8(simd, &rows, col, &mut to[col * height + row..], height);
            }
        }
    }
}

impl Deref for Panel {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.storage[self.start..]
    }
}

impl DerefMut for Panel {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.storage[self.start..]
    }
}

/// A product's left side. Its elements are read one at a time, so a transpose costs nothing.
#[derive(Clone, Copy)]
pub(super) struct Left<'a> {
    values: &'a [f32],
    row_step: usize,
    depth_step: usize,
}

impl Left<'_> {
    pub(super) fn t(self) -> Self {
        Self { row_step: self.depth_step, depth_step: self.row_step, ..self }
    }
}

/// `out = left · right` or, with `add`, `out += left · right`, over the first `depth` rows of `right`. `out` has the
/// width of `right`. Each element is one chain of fused multiply-adds, so the vector width changes no bit.
pub(super) fn multiply(out: &mut [f32], left: Left, right: &Panel, depth: usize, add: bool) {
    let width = right.width;
    let rows = out.len() / right.width;
    assert!(out.len().is_multiple_of(ROWS * width) && rows > 0 && depth > 0);
    assert!((rows - 1) * left.row_step + (depth - 1) * left.depth_step < left.values.len());
    simd::arch().dispatch(Product { out, left, right: &right[..depth * width], width, add });
}

/// The operands of [`multiply`], once it has checked their sizes.
struct Product<'a> {
    out: &'a mut [f32],
    left: Left<'a>,
    right: &'a [f32],
    width: usize,
    add: bool,
}

impl WithSimd for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn with_simd<S: Simd>(mut self, simd: S) {
        let paired = self.width / (2 * S::F32_LANES) * 2 * S::F32_LANES;
        for column in (0..paired).step_by(2 * S::F32_LANES) {
            if S::REGISTER_COUNT >= 32 {
                self.columns::<S, ROWS, 2>(simd, column);
            } else {
                self.columns::<S, { ROWS / 2 }, 2>(simd, column);
            }
        }
        if paired < self.width {
            self.columns::<S, ROWS, 1>(simd, paired);
        }
    }
}

impl Product<'_> {
    /// Computes `N` vectors of every row, `M` rows at a time, in registers.
    #[inline(always)]
    fn columns<S: Simd, const M: usize, const N: usize>(&mut self, simd: S, column: usize) {
        let width = self.width;
        let depth = self.right.len() / self.width;
        let Left { values, row_step, depth_step } = self.left;
        assert!(column + N * S::F32_LANES <= width);
        // If the compiler knew how these come about, it would spend an addition on each, in every step.
        let offsets: [usize; M] = std::hint::black_box(std::array::from_fn(|row| row * row_step));
        for row in (0..self.out.len() / width).step_by(M) {
            // SAFETY: `multiply` checked that the three operands cover all rows, a multiple of `M`, and the whole depth.
            // The columns were checked above, and those of `right`, a panel, start on a multiple of the vector's size.
            unsafe {
                let out = self.out.as_mut_ptr().add(row * width + column);
                let out = |m: usize| out.add(m * width).cast::<[S::f32s; N]>();
                let mut sums = [[simd.splat_f32s(0.0); N]; M];
                if self.add {
                    for (m, sums) in sums.iter_mut().enumerate() {
                        *sums = out(m).read_unaligned();
                    }
                }
                // Stepping pointers keeps a debug build's overflow checks out of this loop.
                let mut left = values.as_ptr().add(row * row_step);
                let mut right = self.right.as_ptr().add(column);
                for _ in 0..depth {
                    let first = left;
                    let vectors = *right.cast::<[S::f32s; N]>();
                    left = left.wrapping_add(depth_step);
                    right = right.wrapping_add(width);
                    for (&offset, sums) in offsets.iter().zip(&mut sums) {
                        let factor = simd.splat_f32s(*first.wrapping_add(offset));
                        for n in 0..N {
                            sums[n] = simd.mul_add_f32s(factor, vectors[n], sums[n]);
                        }
                    }
                }
                for (m, sums) in sums.into_iter().enumerate() {
                    out(m).write_unaligned(sums);
                }
            }
        }
    }
}
