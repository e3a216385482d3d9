//! Our own 16-bit and FP8 matmul for Hopper, which finishes one tile while it multiplies the next. That hides what
//! cuBLASLt cannot: adding to an fp32 gradient, SwiGLU and the loss. kernel.cu opens with its tile sizes and pipeline.

mod exponentials;
mod extended;
mod grouped;
mod in_order;
mod segments;
#[cfg(test)]
mod tests;
mod variant;

use bytemuck::{Pod, Zeroable};

pub(in crate::ops) use self::exponentials::RowSums;
use self::extended::can_extend;
pub(super) use self::grouped::{GROUP_ALIGNMENT, GroupedGemm};
pub(in crate::ops) use self::segments::{PIECE_ROWS, Segment};
pub(super) use self::variant::Epilogue;
pub(in crate::ops) use self::variant::MAX_SEGMENTS;
use self::variant::{Grouped, Variant, runs_on};
use crate::cuda::{CudaStream, KernelArg, Launch};
use crate::ops::hopper::{CACHED_BYTES, Dimension, SHARED_BYTES, TensorMap, item_counter};
use crate::ops::launch::address;
use crate::{DType, Operand, Result, View, Write};

/// The rows of the tile that a cluster of two blocks takes.
pub(super) const TILE_ROWS: usize = 256;
/// The length of a k-tile.
const K_TILE_BYTES: usize = 128;
/// The longest FP8 sum. Tensor cores keep 14 bits of it, and only cuBLASLt moves it to fp32 on the way. At this length
/// that costs mixed signs a twentieth of FP8's own error, and like signs 7% of their sum.
const LONGEST_FP8_SUM: usize = 4096;
/// The `group_m` with which all clusters together work on a square, which reads the least memory if nothing stays
/// cached.
const SQUARE_GROUP_M: usize = 8;

/// A product that the kernel can compute.
pub(in crate::ops) struct Gemm<'a> {
    variant: Variant,
    a: Operand<'a>,
    b: Operand<'a>,
    /// `None` if it goes to segments. In FP8, a gated epilogue stores fragments from its start on, and beyond its end.
    out: Option<View<'a>>,
    gate_up: Option<View<'a>>,
    /// The address of the FP8 scale that a gated epilogue fits, or 0.
    fitted: u64,
    /// How many fit on the GPU.
    clusters: usize,
}

impl<'a> Gemm<'a> {
    /// `None` where cuBLASLt is the better choice, or the only one.
    pub(super) fn plain(gpu: &CudaStream, a: Operand<'a>, b: Operand<'a>, out: View<'a>, write: Write) -> Option<Self> {
        let epilogue = match (out.dtype(), write) {
            (DType::F32, _) => Epilogue::StoreF32(write),
            (_, Write::Set) => Epilogue::Store16,
            (_, Write::Add) => return None,
        };
        let gemm = Self::new(gpu, epilogue, a, b, out, None).filter(Self::is_worthwhile)?;
        // A long sum leaves little to hide, and on shapes that suit wide tiles cuBLASLt is then slightly ahead. But
        // only this kernel makes use of a collective's SMs as soon as they are free.
        let behind = epilogue == Epilogue::Store16 && gemm.variant.panels == 4 && a.shape().1 > 8192;
        if behind && !gpu.is_beside_collectives() && !gemm.variant.extended { None } else { Some(gemm) }
    }

    /// The same for the gated epilogues. They take FP8 operands if and only if they have a scale to fit.
    pub(super) fn gated(
        gpu: &CudaStream,
        epilogue: Epilogue,
        [a, b]: [Operand<'a>; 2],
        gate_up: View<'a>,
        out: View<'a>,
        scale: Option<View>,
    ) -> Option<Self> {
        let gemm = Self { fitted: address(scale), ..Self::new(gpu, epilogue, a, b, out, Some(gate_up))? };
        let has_epilogue = gemm.variant.fp8 == scale.is_some();
        let is_cheap = matches!(epilogue, Epilogue::Glu(kind) | Epilogue::GluBackward(kind) if kind.hides_in_matmul());
        if gemm.is_worthwhile() && has_epilogue && is_cheap { Some(gemm) } else { None }
    }

    fn new(
        gpu: &CudaStream,
        epilogue: Epilogue,
        a: Operand<'a>,
        b: Operand<'a>,
        out: impl Into<Option<View<'a>>>,
        gate_up: Option<View<'a>>,
    ) -> Option<Self> {
        let out = out.into();
        let fp8 = a.view.dtype() == DType::F8E4M3;
        let transposed = [a.transposed, b.transposed];
        // This leaves FP8 weight gradients, whose terms often share a sign, to cuBLASLt.
        let dtype = if fp8 { out.map_or(DType::F32, View::dtype) } else { a.view.dtype() };
        let accurate = !fp8 || a.shape().1 <= LONGEST_FP8_SUM;
        let has_one_type = gate_up.is_none() || out.is_some_and(|out| out.dtype() == dtype);
        let tma_can_reach = [a.view, b.view].into_iter().chain(out).chain(gate_up).all(suits_tma);
        let tma_can_reach = tma_can_reach && can_extend(a) && can_extend(b);
        let is_16_bit = matches!(dtype, DType::BF16 | DType::F16);
        let is_supported = runs_on(gpu) && is_16_bit && accurate && has_one_type && tma_can_reach;
        if !is_supported {
            return None;
        }
        let clusters = gpu.context().multiprocessors().div_ceil(2);
        let extended = a.extension.is_some();
        let gemms = epilogue.panel_counts().iter().map(|&panels| {
            let variant = Variant { dtype, fp8, transposed, epilogue, panels, grouped: Grouped::No, extended };
            Self { variant, a, b, out, gate_up, fitted: 0, clusters }
        });
        gemms.min_by_key(|gemm| gemm.waves() * gemm.variant.cost())
    }

    /// Of the output.
    fn shape(&self) -> [usize; 2] {
        [self.a.shape().0, self.out.map_or(self.b.shape().1, View::cols)]
    }

    fn tiles(&self) -> [usize; 2] {
        let [rows, cols] = self.shape();
        [rows.div_ceil(TILE_ROWS), cols.div_ceil(self.variant.columns())]
    }

    /// How many tiles the busiest cluster takes.
    fn waves(&self) -> usize {
        self.tiles().iter().product::<usize>().div_ceil(self.clusters)
    }

    /// Whether the tiles keep the GPU busy. cuBLASLt has more sizes, and can split the sum.
    fn is_worthwhile(&self) -> bool {
        self.fills(85)
    }

    /// Whether the output is at least so many percent of what its waves could compute.
    fn fills(&self, percent: usize) -> bool {
        let [rows, cols] = self.shape();
        100 * rows * cols >= percent * self.waves() * self.clusters * TILE_ROWS * self.variant.columns()
    }

    /// The views must have passed the operation's checks.
    pub(super) fn launch(&self, gpu: &CudaStream) -> Result<()> {
        match self.a.extension.zip(self.b.extension) {
            Some(((a, _), (b, _))) => self.launch_extended(gpu, [a, b]),
            None => self.launch_with(gpu, &self.params(gpu)?),
        }
    }

    fn params(&self, gpu: &CudaStream) -> Result<Params> {
        let map = |view, panel_rows| tensor_map(gpu, view, panel_rows);
        let optional = |view: Option<View>| view.map_or(Ok(TensorMap::zeroed()), |view| tensor_map(gpu, view, 16));
        let half = |cols| self.gate_up.map(|gate_up| gate_up.slice_cols(cols)).transpose();
        let [_, width] = self.shape();
        let [tiles_m, tiles_n] = self.tiles();
        let sum_bytes = self.a.shape().1 * self.a.view.dtype().size();
        let group_m = (CACHED_BYTES / (TILE_ROWS * sum_bytes)).max(SQUARE_GROUP_M);
        Ok(Params {
            a: map(self.a.view, 64)?,
            b: map(self.b.view, 32)?,
            out: optional(self.out)?,
            gate: optional(half(0..width)?)?,
            up: optional(half(width..2 * width)?)?,
            scales: [self.a.scale, self.b.scale].map(address),
            fitted: self.fitted,
            fragments: address(self.out),
            next_tile: item_counter(gpu)?,
            tiles_m: tiles_m as u32,
            tiles_n: tiles_n as u32,
            group_m: group_m.min(tiles_m) as u32,
            k_tiles: sum_bytes.div_ceil(K_TILE_BYTES) as u32,
            width: width as u32,
            first_tile: 0,
        })
    }

    fn launch_with(&self, gpu: &CudaStream, params: &dyn KernelArg) -> Result<()> {
        let most_tiles = if self.variant.grouped == Grouped::No { self.tiles().iter().product() } else { usize::MAX };
        let blocks = Launch::new(2 * self.clusters.min(most_tiles), 384);
        let launch = Launch { shared_bytes: SHARED_BYTES, ..blocks };
        // SAFETY: apart from the counter and the checked scales and offsets, the kernel reaches only what these views' maps do.
        unsafe { gpu.launch(&self.variant.program(), "matmul", launch, &[params]) }
    }
}

fn tensor_map(gpu: &CudaStream, view: View, panel_rows: u32) -> Result<TensorMap> {
    let rows = Dimension { size: view.rows(), stride: view.stride(), at_once: panel_rows };
    TensorMap::new(gpu, view.address(), view.dtype(), view.cols(), &[rows])
}

/// Rows start and end at multiples of 16 bytes, and the kernel's 32-bit indices reach them all.
fn suits_tma(view: View) -> bool {
    let ends = [view.address() as usize, view.stride() * view.dtype().size(), view.cols() * view.dtype().size()];
    !view.is_empty() && view.rows().max(view.stride()) < 1 << 30 && ends.iter().all(|bytes| bytes.is_multiple_of(16))
}

/// Mirrors `Params` in params.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Params {
    a: TensorMap,
    b: TensorMap,
    out: TensorMap,
    gate: TensorMap,
    up: TensorMap,
    scales: [u64; 2],
    fitted: u64,
    fragments: u64,
    next_tile: u64,
    tiles_m: u32,
    tiles_n: u32,
    group_m: u32,
    k_tiles: u32,
    width: u32,
    first_tile: u32,
}
