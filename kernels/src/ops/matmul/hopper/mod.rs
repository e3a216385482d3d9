//! Our own 16-bit and FP8 matmul for Hopper, which finishes one tile while it multiplies the next. That hides what
//! cuBLASLt cannot: adding to an fp32 gradient, and SwiGLU.

#[cfg(test)]
mod tests;

use std::sync::OnceLock;

use bytemuck::{Pod, Zeroable};

use crate::cuda::{CudaStream, Launch, Program, nvrtc};
use crate::ops::fp8::Fit;
use crate::ops::hopper::{CACHED_BYTES, SHARED_BYTES, TensorMap, item_counter, ptx_type};
use crate::ops::launch::address;
use crate::{DType, Operand, Result, View, Write};

const PROGRAM: Program = Program::new(
    "matmul_hopper",
    concat!(
        include_str!("../../common.cuh"),
        include_str!("../../activation/math.cuh"),
        include_str!("../../hopper/common.cuh"),
        include_str!("product.cuh"),
        include_str!("endings.cuh"),
        include_str!("kernel.cu"),
    ),
);

/// The rows of the tile that a cluster of two blocks takes.
const TILE_ROWS: usize = 256;
/// The columns of a panel.
const PANEL: usize = 64;
/// The length of a step along the sum.
const STEP_BYTES: usize = 128;
/// The longest FP8 sum. Tensor cores keep 14 bits of it, and only cuBLASLt moves it to fp32 on the way. At this length
/// that costs mixed signs a twentieth of FP8's own error, and like signs 7% of their sum.
const LONGEST_FP8_SUM: usize = 4096;
/// The band in which all clusters together work on a square, which reads the least memory if nothing stays cached.
const SQUARE_BAND: usize = 8;

/// What becomes of the sums: the structs of endings.cuh.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Ending {
    Narrow,
    Wide(Write),
    Swiglu,
    SwigluBackward,
}

/// What a program is compiled for.
#[derive(Clone, Copy, Debug)]
struct Variant {
    /// Of the operands, unless they are FP8, and of any 16-bit output.
    dtype: DType,
    fp8: bool,
    transposed: [bool; 2],
    ending: Ending,
    /// 3 or 4, side by side in a tile.
    panels: usize,
}

impl Variant {
    fn program(self) -> Program {
        let ending = match self.ending {
            Ending::Wide(write) => format!("Wide<{}>", write == Write::Add),
            other => format!("{other:?}"),
        };
        let program = PROGRAM.hopper_only().define_type("T", self.dtype);
        let program = program.define("TYPE", ptx_type(self.dtype)).define("FP8", u8::from(self.fp8));
        let program = program.define("WORKERS", 2).define("SHARED_BYTES", SHARED_BYTES).define("PANELS", self.panels);
        let [a_down, b_down] = [self.transposed[0], !self.transposed[1]].map(u8::from);
        program.define("A_DOWN", a_down).define("B_DOWN", b_down).define("ENDING", ending)
    }

    /// Of a tile of the output.
    fn columns(self) -> usize {
        self.panels * PANEL / if self.ending == Ending::Swiglu { 2 } else { 1 }
    }
}

/// A product that the kernel can compute.
pub(super) struct Job<'a> {
    variant: Variant,
    a: Operand<'a>,
    b: Operand<'a>,
    out: View<'a>,
    gate_up: Option<View<'a>>,
    /// The address of the FP8 scale that an ending with SwiGLU fits, or 0.
    fitted: u64,
    /// How many fit on the GPU.
    clusters: usize,
}

impl<'a> Job<'a> {
    /// `None` where cuBLASLt is the better choice, or the only one.
    pub(super) fn plain(gpu: &CudaStream, a: Operand<'a>, b: Operand<'a>, out: View<'a>, write: Write) -> Option<Self> {
        let ending = match (out.dtype(), write) {
            (DType::F32, _) => Ending::Wide(write),
            (_, Write::Set) => Ending::Narrow,
            (_, Write::Add) => return None,
        };
        let job = Self::new(gpu, ending, a, b, out, None).filter(Self::is_worthwhile)?;
        // A long sum leaves little to hide, and on shapes that suit wide tiles cuBLASLt is then slightly ahead.
        let behind = ending == Ending::Narrow && job.variant.panels == 4 && a.shape().1 > 8192;
        if behind { None } else { Some(job) }
    }

    /// The same for the endings with SwiGLU, which fit a scale only in FP8.
    pub(super) fn gated(
        gpu: &CudaStream,
        ending: Ending,
        a: Operand<'a>,
        b: Operand<'a>,
        gate_up: View<'a>,
        out: View<'a>,
        fit: &Fit,
    ) -> Option<Self> {
        let job = Self { fitted: fit.address(), ..Self::new(gpu, ending, a, b, out, Some(gate_up))? };
        let can_fit_scale = job.variant.fp8 || job.fitted == 0;
        if job.is_worthwhile() && can_fit_scale { Some(job) } else { None }
    }

    fn new(
        gpu: &CudaStream,
        ending: Ending,
        a: Operand<'a>,
        b: Operand<'a>,
        out: View<'a>,
        gate_up: Option<View<'a>>,
    ) -> Option<Self> {
        let fp8 = a.view.dtype() == DType::F8E4M3;
        let transposed = [a.transposed, b.transposed];
        // This leaves FP8 weight gradients, whose terms often share a sign, to cuBLASLt.
        let dtype = if fp8 { out.dtype() } else { a.view.dtype() };
        let accurate = !fp8 || a.shape().1 <= LONGEST_FP8_SUM;
        // No piece may reach from the gates into the ups.
        let whole_pieces = gate_up.is_none() || (out.dtype() == dtype && out.cols().is_multiple_of(PANEL));
        let reachable = [a.view, b.view, out].into_iter().chain(gate_up).all(suits_the_copy_engine);
        if !(runs_on(gpu) && matches!(dtype, DType::BF16 | DType::F16) && accurate && whole_pieces && reachable) {
            return None;
        }
        let clusters = gpu.context().multiprocessors().div_ceil(2);
        let widths: &[usize] = if ending == Ending::Swiglu { &[4] } else { &[4, 3] };
        let jobs = widths.iter().map(|&panels| Self {
            variant: Variant { dtype, fp8, transposed, ending, panels },
            a,
            b,
            out,
            gate_up,
            fitted: 0,
            clusters,
        });
        // Three panels cost 5% more than their share, since they use each row of `a` less often.
        jobs.min_by_key(|job| job.waves() * if job.variant.panels == 4 { 400 } else { 315 })
    }

    fn tiles(&self) -> [usize; 2] {
        [self.out.rows().div_ceil(TILE_ROWS), self.out.cols().div_ceil(self.variant.columns())]
    }

    /// How many tiles the busiest cluster takes.
    fn waves(&self) -> usize {
        self.tiles().iter().product::<usize>().div_ceil(self.clusters)
    }

    /// Whether the tiles keep the GPU busy. cuBLASLt has more sizes, and can split the sum.
    fn is_worthwhile(&self) -> bool {
        100 * self.out.len() >= 85 * self.waves() * self.clusters * TILE_ROWS * self.variant.columns()
    }

    /// The views must have passed the operation's checks.
    pub(super) fn launch(&self, gpu: &CudaStream) -> Result<()> {
        let map = |view: View, panel_rows| {
            TensorMap::new(gpu, view.address(), view.dtype(), &[view.cols(), view.rows()], view.stride(), panel_rows)
        };
        let [tiles_down, tiles_across] = self.tiles();
        let sum_bytes = self.a.shape().1 * self.a.view.dtype().size();
        let band = (CACHED_BYTES / (TILE_ROWS * sum_bytes)).max(SQUARE_BAND);
        let product = Product {
            a: map(self.a.view, 64)?,
            b: map(self.b.view, 32)?,
            out: map(self.out, 16)?,
            gate_up: self.gate_up.map_or(Ok(TensorMap::zeroed()), |gate_up| map(gate_up, 16))?,
            scales: [self.a.scale, self.b.scale].map(address),
            fitted: self.fitted,
            next_tile: item_counter(gpu)?,
            tiles_down: tiles_down as u32,
            tiles_across: tiles_across as u32,
            band: band.min(tiles_down) as u32,
            steps: sum_bytes.div_ceil(STEP_BYTES) as u32,
            width: self.out.cols() as u32,
            padding: [0; 3],
        };
        let blocks = Launch::new(2 * self.clusters.min(tiles_down * tiles_across), 384);
        let launch = Launch { shared_bytes: SHARED_BYTES, ..blocks };
        // SAFETY: apart from the counter and the checked scales, the kernel reaches only what these views' maps do.
        unsafe { gpu.launch(&self.variant.program(), "matmul", launch, &[&product]) }
    }
}

fn runs_on(gpu: &CudaStream) -> bool {
    PROGRAM.hopper_only().runs_on(gpu.context().architecture()) && nvrtc_is_recent()
}

/// NVRTC 12.0 lacks `st.async`, and up to 12.5 it takes minutes over each epilogue.
fn nvrtc_is_recent() -> bool {
    static IS_RECENT: OnceLock<bool> = OnceLock::new();
    *IS_RECENT.get_or_init(|| {
        let is_recent = nvrtc::version().is_ok_and(|found| found >= (12, 6));
        if !is_recent {
            tracing::info!(
                "NVRTC before 12.6 leaves all matmuls to cuBLASLt; `pip install -U nvidia-cuda-nvrtc-cu12` is faster"
            );
        }
        is_recent
    })
}

/// Rows start and end at multiples of 16 bytes, and the kernel's 32-bit indices reach them all.
fn suits_the_copy_engine(view: View) -> bool {
    let ends = [view.address() as usize, view.stride() * view.dtype().size(), view.cols() * view.dtype().size()];
    !view.is_empty() && view.rows().max(view.stride()) < 1 << 30 && ends.iter().all(|bytes| bytes.is_multiple_of(16))
}

/// Mirrors `Product` in product.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Product {
    a: TensorMap,
    b: TensorMap,
    out: TensorMap,
    gate_up: TensorMap,
    scales: [u64; 2],
    fitted: u64,
    next_tile: u64,
    tiles_down: u32,
    tiles_across: u32,
    band: u32,
    steps: u32,
    width: u32,
    padding: [u32; 3],
}
