//! Products in which a row's bits do not depend on the other rows. With cuBLASLt they do. See Note [Batch invariance].
//!
//! Large ones go to the persistent kernel, and the others to in_order.cu. Both add the same terms in the same order.

use bytemuck::{NoUninit, Zeroable};

use super::{Epilogue, Gemm, can_extend, suits_tma, tensor_map};
use crate::cuda::{CudaStream, Launch, Program};
use crate::ops::hopper::{TensorMap, numbered_accumulators, ptx_type};
use crate::ops::launch::{Matrix, adds};
use crate::ops::matmul::ragged::Product;
use crate::{DType, Operand, Result, View, Write};

const PROGRAM: Program = Program::new(
    "matmul_in_order",
    concat!(include_str!("../../common.cuh"), include_str!("../../hopper/common.cuh"), include_str!("in_order.cu")),
)
.starts_early();

/// Two blocks share a multiprocessor, so that one kernel can start beside the one before it.
const STAGES_BYTES: usize = 100 << 10;
/// What `wgmma` reads of `a`.
const CONSUMER_BYTES: usize = 64 * 128;
/// The least share of its tiles' work that the persistent kernel must be able to use, in percent.
const WORTH_LARGE_TILES: usize = 60;

#[derive(Clone, Copy, Debug)]
pub(super) struct Tile {
    pub rows: usize,
    pub cols: usize,
}

impl Tile {
    /// The one with which the busiest multiprocessor loads the least.
    fn choose(gpu: &CudaStream, out: View, b: Operand) -> Self {
        let widths: &[usize] = if b.transposed { &[16, 32, 64, 128] } else { &[64, 128] };
        let tiles = [8, 32, 64, 128].into_iter().flat_map(|rows| widths.iter().map(move |&cols| Self { rows, cols }));
        // A `wgmma` takes as long for a few rows as for 64, which is about as long as loading 16.
        let cost =
            |tile: &Self| tile.count(out).div_ceil(gpu.context().multiprocessors()) * (tile.rows + tile.cols + 16);
        tiles.min_by_key(cost).unwrap_or(Self { rows: 128, cols: 128 })
    }

    fn count(self, out: View) -> usize {
        out.rows().div_ceil(self.rows) * out.cols().div_ceil(self.cols)
    }

    fn consumers(self) -> usize {
        self.rows.div_ceil(64)
    }

    /// The k-tiles of a stage.
    fn depth(self) -> usize {
        (128 / (self.rows + self.cols)).clamp(1, 4)
    }

    fn stage_bytes(self) -> usize {
        self.depth() * (self.rows + self.cols) * 128
    }

    fn stages(self) -> usize {
        STAGES_BYTES / self.stage_bytes()
    }

    pub fn program(self, dtype: DType, b_is_transposed: bool) -> Program {
        let count = self.cols / 2;
        let (registers, accumulators) = numbered_accumulators(count);
        let program = PROGRAM.hopper_only().define_type("T", dtype).define("TYPE", ptx_type(dtype));
        let program =
            program.define("ROWS", self.rows).define("COLUMNS", self.cols).define("CONSUMERS", self.consumers());
        let program = program.define("DEPTH", self.depth()).define("STAGE_COUNT", self.stages());
        let program = program.define("OPERANDS", format!("\"{registers}, %{count}, %{}\"", count + 1));
        program.define("ACCUMULATORS", accumulators).define("B_MN_MAJOR", u8::from(!b_is_transposed))
    }
}

/// Mirrors `Params` in in_order.cu.
#[derive(Clone, Copy, NoUninit)]
#[repr(C)]
struct Params {
    a: [TensorMap; 2],
    b: [TensorMap; 2],
    out: Matrix,
    rows: u32,
    cols: u32,
    first_extra_k_tile: u32,
    stages: u32,
    add: u32,
    padding: [u32; 7],
}

impl Product<'_> {
    /// Whether the stream asks for batch invariance, and this is a product of rows of tokens that can have it.
    pub(in crate::ops::matmul) fn goes_in_order(self, gpu: &CudaStream) -> bool {
        let is_16_bit = self.a.view.dtype().size() == 2 && self.out.dtype().size() == 2;
        gpu.is_batch_invariant()
            && is_16_bit
            && !self.a.transposed
            && PROGRAM.hopper_only().runs_on(gpu.context().architecture())
    }

    /// Whether tensor cores can multiply the operands, with any extensions.
    pub(in crate::ops::matmul) fn suits_tma(self) -> bool {
        [self.a, self.b].into_iter().all(|operand| suits_tma(operand.view) && can_extend(operand))
    }

    /// The views must have passed the matmul's checks. Only operands that suit TMA may be extended.
    pub(in crate::ops::matmul) fn multiply_in_order(self, gpu: &CudaStream) -> Result<()> {
        let Self { a, b, out, write } = self;
        if !self.suits_tma() {
            return self.multiply_unaligned(gpu);
        }
        let large = (write == Write::Set).then(|| Gemm::new(gpu, Epilogue::Store16, a, b, out, None)).flatten();
        if let Some(gemm) = large.filter(|gemm| gemm.fills(WORTH_LARGE_TILES)) {
            return gemm.launch(gpu);
        }

        let tile = Tile::choose(gpu, out, b);
        let maps = |operand: Operand, panel_rows: usize| {
            let map = |view| tensor_map(gpu, view, panel_rows as u32);
            Result::Ok([map(operand.view)?, operand.extension.map_or(Ok(TensorMap::zeroed()), |(view, _)| map(view))?])
        };
        let own_k_tiles = a.view.cols().div_ceil(64);
        let extra_k_tiles = a.extension.map_or(0, |(view, _)| view.cols().div_ceil(64));
        let stages = (own_k_tiles + extra_k_tiles).div_ceil(tile.depth());
        let params = Params {
            a: maps(a, tile.rows)?,
            b: maps(b, if b.transposed { tile.cols } else { 64 })?,
            out: Matrix::of(out),
            rows: out.rows() as u32,
            cols: out.cols() as u32,
            first_extra_k_tile: if extra_k_tiles > 0 { own_k_tiles } else { stages * tile.depth() } as u32,
            stages: stages as u32,
            add: adds(write),
            padding: [0; 7],
        };
        let shared_bytes = 1024 + tile.stages() * tile.stage_bytes() + CONSUMER_BYTES;
        let launch = Launch { shared_bytes, ..Launch::new(tile.count(out), 128 * tile.consumers() as u32 + 32) };
        // SAFETY: the kernel reads only through these views' maps, and writes only inside `out`.
        unsafe { gpu.launch(&tile.program(out.dtype(), b.transposed), "matmul_in_order", launch, &[&params]) }
    }

    fn multiply_unaligned(self, gpu: &CudaStream) -> Result<()> {
        let Self { a, b, out, write } = self;
        let [term_step, col_step] = if b.transposed { [1, b.view.stride()] } else { [b.view.stride(), 1] };
        let program = Tile { rows: 8, cols: 16 }.program(out.dtype(), true);
        let launch = Launch::new(out.len().div_ceil(256), 256);
        let [rows, cols, terms] = [out.rows(), out.cols(), a.view.cols()];
        let [a, out] = [a.view, out].map(Matrix::of);
        let b = b.view.address();
        // SAFETY: the views have the sides that the kernel is told.
        unsafe {
            gpu.launch(
                &program,
                "matmul_unaligned",
                launch,
                &[&a, &b, &term_step, &col_step, &out, &rows, &cols, &terms, &adds(write)],
            )
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;
    use crate::operand::OperandInternals;
    use crate::ops::matmul;
    use crate::ops::testing::Fixture;
    use crate::stream::StreamInternals;
    use crate::test_support::{assert_compile, on_both_devices};

    fn a_row_has_the_same_bits_among_any_others(device: &Device) {
        let fixture = &mut Fixture::new(device, DType::BF16, 0);
        let stream = device.stream();
        // Enough for the persistent kernel.
        let (rows, cols) = if device.is_cuda() { (2048, 2056) } else { (260, 72) };
        if let Some(gpu) = stream.cuda() {
            gpu.set_batch_invariant(true);
        }
        for (terms, is_transposed, extra) in
            [(1096, true, 0), (328, false, 0), (200, true, 24), (136, false, 8), (37, true, 0)]
        {
            let a = fixture.random([rows, terms], 1.0);
            let b = fixture.random(if is_transposed { [cols, terms] } else { [terms, cols] }, 1.0);
            let [more_a, more_b] = [rows, cols].map(|rows| fixture.random([rows, extra.max(1)], 1.0));
            let mut product_of = |rows: std::ops::Range<usize>| {
                let out = fixture.blank(DType::BF16, [rows.len(), cols]);
                let mut left: Operand = a.view().slice_rows(rows.clone()).unwrap().into();
                let mut right: Operand = if is_transposed { b.view().t() } else { b.view().into() };
                if extra > 0 {
                    left = left.extended(more_a.view().slice_rows(rows).unwrap().into());
                    right = right.extended(more_b.view().t());
                }
                matmul(stream, left, right, out.view(), Write::Set).unwrap();
                fixture.read(&out)
            };
            let all = product_of(0..rows);
            for (col, found) in all[..cols].iter().enumerate() {
                let own = (0..terms)
                    .map(|k| a.values[k] * b.values[if is_transposed { col * terms + k } else { k * cols + col }]);
                let exact: f64 = own.chain((0..extra).map(|k| more_a.values[k] * more_b.values[col * extra + k])).sum();
                assert!((found - exact).abs() < 0.01 * (exact.abs() + (terms as f64).sqrt()), "{found} for {exact}");
            }
            for count in [1, 7, 20, 64, 100, 256] {
                assert!(product_of(3..3 + count) == all[3 * cols..][..count * cols], "{count} rows of {terms} terms");
            }
        }
    }

    on_both_devices!(a_row_has_the_same_bits_among_any_others);

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_kernel() {
        assert_compile(
            [(8, 16, true), (128, 128, false)]
                .map(|(rows, cols, is_transposed)| Tile { rows, cols }.program(DType::BF16, is_transposed)),
        );
    }
}
