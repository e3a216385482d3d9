//! Attention on a GPU: which kernels run, on which grids.

mod args;
mod hopper;
mod variant;

use self::args::Args;
pub(super) use self::args::workspace_len;
use self::variant::Variant;
use super::problem::{Backward, Forward, Shape};
use crate::cuda::{CudaStream, Launch, Program};
use crate::ops::fp8::Fit;
use crate::{DType, Result, View};

const FP32: Program = Program::new(
    "attention_fp32",
    concat!(include_str!("../../dropout/mask.cuh"), include_str!("common.cuh"), include_str!("fp32.cu")),
);
const AMPERE: Program = Program::new(
    "attention_ampere",
    concat!(
        include_str!("../../dropout/mask.cuh"),
        include_str!("common.cuh"),
        include_str!("fragments.cuh"),
        include_str!("../../mma.cuh"),
        include_str!("ampere.cu")
    ),
);

/// The kernels that run on any GPU. Each block takes some rows of one head.
struct Portable {
    program: Program,
    forward: Tile,
    backward: Tile,
    /// Blocks that share the columns of dk and dv.
    key_slices: usize,
}

#[derive(Clone, Copy)]
struct Tile {
    rows: usize,
    shared_bytes: usize,
}

impl Portable {
    fn new(variant: Variant) -> Self {
        if variant.dtype == DType::F32 {
            let tile = Tile { rows: 16, shared_bytes: 0 };
            return Self { program: variant.define(FP32), forward: tile, backward: tile, key_slices: 1 };
        }
        // Rows and columns of a tile: the most that fit in registers, and in the 99 KiB that the smallest GPUs give a block.
        let (forward, backward, key_slices) = match variant.head_dim {
            ..=64 => ([128, 64], [128, 32], 1),
            65..=128 => ([128, 32], [64, 32], 1),
            _ => ([64, 32], [64, 16], 2),
        };
        let row_bytes = 2 * (variant.head_dim.next_multiple_of(16) + 8);
        let program = variant.define(AMPERE).define("KEY_SLICES", key_slices);
        let program = program.define("FORWARD_ROWS", forward[0]).define("FORWARD_COLUMNS", forward[1]);
        Self {
            program: program.define("BACKWARD_ROWS", backward[0]).define("BACKWARD_COLUMNS", backward[1]),
            forward: Tile { rows: forward[0], shared_bytes: (forward[0] + 4 * forward[1]) * row_bytes },
            backward: Tile { rows: backward[0], shared_bytes: (2 * backward[0] + 4 * backward[1]) * row_bytes },
            key_slices,
        }
    }
}

impl Tile {
    fn launch(self, shape: Shape, heads: usize, slices: usize) -> Launch {
        let blocks = shape.batch * heads * shape.seq.div_ceil(self.rows);
        Launch { grid: [blocks, slices, 1], block: [128, 1, 1], shared_bytes: self.shared_bytes }
    }
}

pub(super) fn forward(gpu: &CudaStream, shape: Shape, views: &Forward<View>, fit: Fit) -> Result<()> {
    let args = Args::new(shape, views).with_fit(fit);
    let variant = Variant::new(shape, views, &args);
    // SAFETY: the views were checked against the shape, and the kernels stay inside them.
    unsafe {
        if !shape.portable && hopper::runs(gpu, variant) {
            return hopper::forward(gpu, shape, variant, &args);
        }
        let Portable { program, forward, .. } = Portable::new(variant);
        gpu.launch(&program, "attention_forward", forward.launch(shape, shape.heads, 1), &[&args])
    }
}

pub(super) fn backward(
    gpu: &CudaStream,
    shape: Shape,
    forward: &Forward<View>,
    backward: &Backward<View>,
    workspace: View,
    fits: [Fit; 3],
) -> Result<()> {
    let args = Args::new(shape, forward).with_backward(backward, workspace, fits);
    let variant = Variant::new(shape, forward, &args);
    let prepare = Launch::new(shape.batch * shape.heads * (args.padded_seq as usize / 32), 256);
    // SAFETY: the views and the workspace were checked against the shape, and the kernels stay inside them.
    unsafe {
        if !shape.portable && hopper::runs(gpu, variant) {
            return hopper::backward(gpu, shape, variant, &args, prepare);
        }
        let Portable { program, backward: tile, key_slices, .. } = Portable::new(variant);
        gpu.launch(&program, "attention_prepare", prepare, &[&args])?;
        gpu.launch(&program, "attention_backward_keys", tile.launch(shape, shape.kv_heads, key_slices), &[&args])?;
        gpu.launch(&program, "attention_backward_queries", tile.launch(shape, shape.heads, 1), &[&args])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn variant(dtype: DType, head_dim: usize, aligned: bool) -> Variant {
        Variant { dtype, head_dim, aligned, causal: true, dropout: false }
    }

    /// The two switches touch different code, so each is on once and off once.
    fn with_both_switches(variant: Variant) -> [Variant; 2] {
        [variant, Variant { causal: false, dropout: true, ..variant }]
    }

    #[test]
    fn tiles_fit_the_smallest_gpus() {
        for head_dim in 1..=256 {
            let kernels = Portable::new(variant(DType::BF16, head_dim, false));
            assert!(kernels.forward.shared_bytes.max(kernels.backward.shared_bytes) <= 99 << 10, "{head_dim}");
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_kernel() {
        let narrow = variant(DType::BF16, 64, true);
        let wide = variant(DType::F16, 128, true);
        let portable = [variant(DType::F32, 19, false), narrow, variant(DType::F16, 201, false)];
        let mut programs = Vec::new();
        for variant in portable.into_iter().flat_map(with_both_switches) {
            programs.push(Portable::new(variant).program);
        }
        // Hopper's kernels are short of registers, and any combination could cost them their overlap.
        for variant in [narrow, wide].into_iter().flat_map(with_both_switches) {
            for causal in [true, false] {
                let variant = Variant { causal, ..variant };
                programs.push(hopper::Persistent::forward(variant).program);
                programs.push(hopper::Persistent::backward(variant, false).program);
            }
        }
        for variant in [24, 80, 256].map(|head_dim| variant(DType::BF16, head_dim, true)) {
            for variant in with_both_switches(variant) {
                programs.push(hopper::Persistent::forward(variant).program);
                programs.push(hopper::Persistent::backward(variant, false).program);
            }
        }
        programs.extend(with_both_switches(narrow).map(|variant| hopper::Persistent::backward(variant, true).program));
        crate::test_support::assert_compile(programs);
    }
}
