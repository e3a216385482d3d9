//! fp32 goes straight to the `gemm` kernels; narrower matrices go through fp32 panels.

use std::cmp::Reverse;
use std::ops::Range;

use gemm_common::Parallelism;

use crate::ops::fp8;
use crate::ops::rows::{Pool, Rows, on_cpu};
use crate::{DType, Operand, Result, Stream, View, Write};

/// The side of a converted panel.
const PANEL: usize = 1024;

/// The fewest multiplications that are worth a second thread.
const PARALLEL_WORK: usize = 1 << 21;

/// `gemm` sums in another order for outputs of up to 64 × 64, so no part of a larger one may be that small.
const SMALLEST_PART: usize = 96;

/// An fp32 matrix with any strides.
#[derive(Clone, Copy)]
struct Strided {
    data: *mut f32,
    row_stride: usize,
    col_stride: usize,
}

// SAFETY: it is only an address, which `gemm` uses before it returns.
unsafe impl Sync for Strided {}

impl Strided {
    fn new(data: *mut f32, stride: usize, transposed: bool) -> Self {
        let (row_stride, col_stride) = if transposed { (1, stride) } else { (stride, 1) };
        Self { data, row_stride, col_stride }
    }

    fn at(&self, row: usize, col: usize) -> *mut f32 {
        self.data.wrapping_add(row * self.row_stride + col * self.col_stride)
    }
}

/// How many parts the `m × n` output is cut into along each side, so that every thread gets one as square as can be.
fn grid(sides: [usize; 2], k: usize, threads: usize) -> [usize; 2] {
    let mut best = [1, 1];
    if sides.contains(&1) || (sides[0] * sides[1]).saturating_mul(k) < PARALLEL_WORK {
        return best;
    }
    let most = sides.map(|side| (side / SMALLEST_PART).max(1));
    let cost = |[down, across]: [usize; 2]| (Reverse(down * across), sides[0] / down + sides[1] / across);
    for down in 1..=most[0].min(threads) {
        best = std::cmp::min_by_key(best, [down, (threads / down).min(most[1])], |&parts| cost(parts));
    }
    best
}

/// Each thread multiplies its own part of the output, so that none waits while another packs an operand.
/// `gemm` cuts the sum over `k` by that length alone, so the thread count changes no bit.
///
/// # Safety
/// `a`, `b` and `out` must be `m × k`, `k × n` and `m × n` matrices, and nothing else may touch `out`.
unsafe fn gemm(pool: &Pool, [m, n, k]: [usize; 3], matrices: [Strided; 3], write: Write) {
    let [down, across] = grid([m, n], k, pool.0.count());
    let part = |len: usize, parts: usize, index: usize| {
        let edge = |index: usize| if index == parts { len } else { len * index / parts / 16 * 16 };
        edge(index)..edge(index + 1)
    };
    pool.0.for_each(down * across, |index| {
        let (rows, cols, [a, b, out]) = (part(m, down, index / across), part(n, across, index % across), &matrices);
        let [[a_rs, a_cs], [b_rs, b_cs], [out_rs, out_cs]] =
            matrices.map(|x| [x.row_stride as isize, x.col_stride as isize]);
        let (gemm, add) = (gemm_f32::gemm::f32::get_gemm_fn(), write == Write::Add);
        // Its kernels want contiguous columns in the output, so it is given outᵀ = bᵀ·aᵀ.
        // SAFETY: the parts lie inside the caller's matrices, and no two tasks share an element of `out`.
        #[rustfmt::skip]
        unsafe {
            gemm(
                cols.len(), rows.len(), k,
                out.at(rows.start, cols.start), out_rs, out_cs, add,
                b.at(0, cols.start), b_rs, b_cs,
                a.at(rows.start, 0), a_rs, a_cs,
                1.0, 1.0, false, false, false, Parallelism::None,
            );
        };
    });
}

struct Input {
    rows: Rows,
    transposed: bool,
    scale: Option<Rows>,
}

impl Input {
    fn new(operand: Operand) -> Self {
        Self { rows: Rows::new(operand.view), transposed: operand.transposed, scale: Rows::optional(operand.scale) }
    }

    fn in_place(&self) -> Strided {
        Strided::new(self.rows.host().pointer(), self.rows.host().stride, self.transposed)
    }

    /// Converts these rows and columns of the operand into `panel`.
    fn convert(&self, rows: &Range<usize>, cols: &Range<usize>, panel: &mut Vec<f32>) -> Strided {
        let (rows, cols) = if self.transposed { (cols, rows) } else { (rows, cols) };
        panel.resize(rows.len() * cols.len(), 0.0);
        for (row, values) in rows.clone().zip(panel.chunks_exact_mut(cols.len())) {
            match &self.scale {
                Some(scale) => fp8::cpu::dequantize(self.rows.slice(row, cols.clone()), scale.scalar(), values),
                None => self.rows.load(row, cols.start, values),
            }
        }
        Strided::new(panel.as_mut_ptr(), cols.len(), self.transposed)
    }
}

fn panels(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(PANEL).map(move |start| start..len.min(start + PANEL))
}

pub(super) fn matmul(stream: &Stream, a: Operand, b: Operand, out: View, write: Write) -> Result<()> {
    let (m, n, k, dtype) = (out.rows(), out.cols(), a.shape().1, a.view.dtype());
    let [a, b, out] = [a, b, out.into()].map(Input::new);
    on_cpu(stream, move |pool| {
        if dtype == DType::F32 {
            // SAFETY: the shapes were checked, `out` overlaps neither input, and the stream's order gives it to this job.
            unsafe { gemm(pool, [m, n, k], [&a, &b, &out].map(Input::in_place), write) };
            return Ok(());
        }
        let (mut a_panel, mut b_panel, mut sums) = (Vec::new(), Vec::new(), Vec::new());
        for (rows, cols) in panels(m).flat_map(|rows| panels(n).map(move |cols| (rows.clone(), cols))) {
            sums.resize(rows.len() * cols.len(), 0.0);
            if write == Write::Add {
                out.convert(&rows, &cols, &mut sums);
            }
            for depth in panels(k) {
                let (a, b) = (a.convert(&rows, &depth, &mut a_panel), b.convert(&depth, &cols, &mut b_panel));
                let matrices = [a, b, Strided::new(sums.as_mut_ptr(), cols.len(), false)];
                let write = if depth.start == 0 { write } else { Write::Add };
                // SAFETY: the three panels are this job's own, and were just given these shapes.
                unsafe { gemm(pool, [rows.len(), cols.len(), depth.len()], matrices, write) };
            }
            rows.zip(sums.chunks_exact(cols.len())).for_each(|(row, values)| out.rows.store(row, cols.start, values));
        }
        Ok(())
    })
}
