//! The launch of Hopper's kernels, which cover 16-bit heads that start and end at multiples of 16 bytes.

use bytemuck::{Pod, Zeroable};

use super::args::Args;
use super::variant::Variant;
use crate::cuda::{CudaStream, Launch, Program};
use crate::ops::attention::problem::Shape;
use crate::ops::hopper::{CACHED_BYTES, Dimension, SHARED_BYTES, TensorMap, item_counter, numbered_accumulators};
use crate::ops::launch::Matrix;
use crate::{DType, Result};

macro_rules! source {
    ($($file:literal),+) => {
        concat!(
            include_str!("../../dropout/mask.cuh"),
            include_str!("common.cuh"),
            include_str!("fragments.cuh"),
            include_str!("../../hopper/common.cuh"),
            include_str!("hopper.cuh"),
            include_str!("hopper_items.cuh"),
            $(include_str!($file)),+
        )
    };
}

const FORWARD: Program = Program::new("attention_hopper_forward", source!("hopper_forward.cu")).starts_early();
const BACKWARD: Program = Program::new(
    "attention_hopper_backward",
    source!("hopper_buffers.cuh", "hopper_one_pass.cuh", "hopper_backward.cu"),
)
.starts_early();

/// Mirrors `STAGING_BYTES` in hopper.cuh.
const STAGING_BYTES: usize = 64 * 128;

pub(super) fn runs(gpu: &CudaStream, variant: Variant) -> bool {
    let covered = variant.aligned && variant.dtype != DType::F32;
    covered && FORWARD.hopper_only().runs_on(gpu.context().architecture())
}

/// A program, and the shape of its blocks.
pub(super) struct Persistent {
    pub(super) program: Program,
    warpgroups: u32,
    /// The positions in a tile that the producer streams.
    columns: u32,
}

impl Persistent {
    pub(super) fn forward(variant: Variant) -> Self {
        match variant.head_dim {
            // Narrow heads have as many exponentials as wide ones in half the time, and need a third consumer to hide them.
            ..=64 => Self::new(FORWARD, variant, 3, 128),
            65..=128 => Self::new(FORWARD, variant, 2, 128),
            _ => Self::new(FORWARD, variant, 2, 64),
        }
    }

    pub(super) fn backward(variant: Variant, one_pass: bool) -> Self {
        // The widest tile that fits in registers beside dk and dv, or in shared memory beside the resident rows.
        // One pass leaves each consumer fewer registers.
        let columns = match variant.head_dim {
            ..=64 if !one_pass => 128,
            ..=128 => 64,
            _ => 32,
        };
        let kernels = Self::new(BACKWARD.define("ONE_PASS", u32::from(one_pass)), variant, 2, columns);
        Self { warpgroups: kernels.warpgroups + u32::from(one_pass), ..kernels }
    }

    fn new(program: Program, variant: Variant, consumers: u32, columns: u32) -> Self {
        let program = variant.define(program.hopper_only()).define("SHARED_BYTES", SHARED_BYTES);
        let program = define_sum(program, variant.head_dim.next_multiple_of(16));
        let program = program.define("CONSUMERS", consumers).define("COLUMNS", columns);
        Self { program, warpgroups: consumers + 1, columns }
    }

    /// # Safety
    /// The arguments must describe valid memory.
    unsafe fn launch(&self, gpu: &CudaStream, entry: &'static str, shape: Shape, args: &Args) -> Result<()> {
        let blocks = Launch::new(gpu.context().multiprocessors(), 128 * self.warpgroups);
        let launch = Launch { shared_bytes: SHARED_BYTES, ..blocks };
        let tma = TmaParams::new(gpu, shape, args, self.columns.min(64))?;
        // SAFETY: passed on to the caller.
        unsafe { gpu.launch(&self.program, entry, launch, &[args, &tma]) }
    }
}

/// Spells out the `wgmma` that adds to `width` columns.
fn define_sum(program: Program, width: usize) -> Program {
    let count = width / 2;
    let (registers, accumulators) = numbered_accumulators(count);
    let [a, b, c, d, descriptor] = [0, 1, 2, 3, 4].map(|input| count + input);
    let text = format!("\"{registers}, {{%{a}, %{b}, %{c}, %{d}}}, %{descriptor}\"");
    program.define("WIDTH", width).define("SUM_OPERANDS", text).define("SUM_ACCUMULATORS", accumulators)
}

/// # Safety
/// The arguments must describe valid memory.
pub(super) unsafe fn forward(gpu: &CudaStream, shape: Shape, variant: Variant, args: &Args) -> Result<()> {
    // SAFETY: passed on to the caller.
    unsafe { Persistent::forward(variant).launch(gpu, "attention_forward", shape, args) }
}

/// # Safety
/// The arguments must describe valid memory.
pub(super) unsafe fn backward(
    gpu: &CudaStream,
    shape: Shape,
    variant: Variant,
    args: &Args,
    prepare: Launch,
) -> Result<()> {
    let one_pass = shape.suits_one_pass();
    let args = &if one_pass { args.with_query_sums() } else { *args };
    let kernels = Persistent::backward(variant, one_pass);
    let strips = shape.batch * shape.heads * (args.padded_seq as usize / 64);
    let finish = Launch { shared_bytes: STAGING_BYTES, ..Launch::new(strips, 128) };
    // SAFETY: passed on to the caller.
    unsafe {
        gpu.launch(&kernels.program, "attention_prepare", prepare, &[args])?;
        kernels.launch(gpu, "attention_backward", shape, args)?;
        if one_pass {
            gpu.launch(&kernels.program, "attention_finish", finish, &[args])?;
        }
    }
    Ok(())
}

/// Mirrors `TmaParams` in hopper.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct TmaParams {
    q: TensorMap,
    k: TensorMap,
    v: TensorMap,
    d_out: TensorMap,
    next_item: u64,
    query_section: u32,
    key_section: u32,
    padding: [u32; 12],
}

impl TmaParams {
    fn new(gpu: &CudaStream, shape: Shape, args: &Args, panel_rows: u32) -> Result<Self> {
        let section = |streamed_heads: usize| {
            let pairs = shape.batch * shape.kv_heads;
            let pair_bytes = streamed_heads * shape.seq * shape.head_dim * 2;
            pairs.div_ceil((pairs * pair_bytes).div_ceil(CACHED_BYTES)) as u32
        };
        // A key item streams q and d_out, and in one pass the fp32 sums of dq too.
        let key_section = section(if args.query_sums == 0 { 2 } else { 4 } * shape.group());
        let map = |matrix, heads| tensor_map(gpu, shape, matrix, heads, panel_rows);
        Ok(Self {
            q: map(args.q, shape.heads)?,
            k: map(args.k, shape.kv_heads)?,
            v: map(args.v, shape.kv_heads)?,
            d_out: if args.d_out.data == 0 { TensorMap::zeroed() } else { map(args.d_out, shape.heads)? },
            next_item: item_counter(gpu)?,
            query_section: section(2),
            key_section,
            padding: [0; 12],
        })
    }
}

fn tensor_map(gpu: &CudaStream, shape: Shape, matrix: Matrix, heads: usize, panel_rows: u32) -> Result<TensorMap> {
    let stride = matrix.stride;
    let heads = Dimension { size: heads, stride: shape.head_dim, at_once: 1 };
    let positions = Dimension { size: shape.seq, stride, at_once: panel_rows };
    let sequences = Dimension { size: shape.batch, stride: shape.seq * stride, at_once: 1 };
    TensorMap::new(gpu, matrix.data, DType::BF16, shape.head_dim, &[heads, positions, sequences])
}
