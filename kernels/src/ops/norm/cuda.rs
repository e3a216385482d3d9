//! The norms on a GPU: which variant of kernel.cu runs, on which grid.

use super::args::{Norm, NormGrads, Residual};
use crate::cuda::{CudaStream, KernelArg};
use crate::ops::fp8::Fit;
use crate::ops::launch::{Kernel, Matrix, Source, address, source};
use crate::ops::rope::Angles;
use crate::{DType, Result, View};

static SOURCE: Source = source!("norm", "../rope/angles.cuh");

/// The same as `Shape` in kernel.cu.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Shape {
    groups: usize,
    per_row: usize,
    eps: f32,
    padding: u32,
}

impl Shape {
    fn of(norm: Norm, x: View) -> Self {
        let per_row = x.cols() / norm.width();
        Self { groups: x.rows() * per_row, per_row, eps: norm.eps, padding: 0 }
    }
}

/// How a block's threads share out the columns: `teams` groups at a time, with `lanes` threads each.
pub(in crate::ops) struct Block {
    width: usize,
    lanes: usize,
    teams: usize,
}

impl Block {
    pub(in crate::ops) fn new(width: usize) -> Self {
        let packs = width.div_ceil(8);
        let lanes = packs.div_ceil(packs.div_ceil(512));
        let lanes = if lanes <= 32 { lanes.next_power_of_two() } else { lanes.next_multiple_of(32) };
        Self { width, lanes, teams: (256 / lanes).max(1) }
    }

    /// Enough to fill a large GPU, and few enough for their partial sums to be added from its cache.
    ///
    /// Blocks that start early take the first SMs that the kernel before them leaves, 1,024 threads to each. So fewer
    /// narrow blocks would crowd some SMs, and leave the others idle.
    pub(super) fn backward_blocks(&self) -> usize {
        const MULTIPROCESSORS: usize = 128;
        MULTIPROCESSORS * (1024 / (self.lanes * self.teams)).max(4)
    }

    pub(in crate::ops) fn kernel(&self, name: &'static str, x: DType, weight: DType, is_layer_norm: bool) -> Kernel {
        SOURCE
            .kernel(name, x)
            .second_type(weight)
            .define("LAYER_NORM", u8::from(is_layer_norm))
            .define("WIDTH", self.width)
            .define("LANES", self.lanes)
            .define("TEAMS", self.teams)
    }
}

/// A team takes a few of a row's narrow groups together, to share their addresses and angles and have more loads under way.
fn heads_at_once(per_row: usize, width: usize) -> usize {
    [4, 2].into_iter().find(|&heads| width <= 256 && per_row.is_multiple_of(heads)).unwrap_or(1)
}

/// `blocks` is given how many groups a block takes at once.
fn launch(
    cuda: &CudaStream,
    name: &'static str,
    norm: Norm,
    (x, others): (View, &[Option<View>]),
    blocks: impl FnOnce(usize) -> usize,
    args: &[&dyn KernelArg],
) -> Result<()> {
    let block = Block::new(norm.width());
    let kernel = block.kernel(name, x.dtype(), norm.weight.dtype(), norm.bias.is_some());
    let kernel = if norm.zero_centered { kernel.define("ZERO_CENTERED", 1) } else { kernel };
    let kernel = if norm.rotation.is_some() { kernel.define("ROPE", 1) } else { kernel };
    let table = norm.rotation.map(|rotation| rotation.table);
    let views = others.iter().copied().chain([Some(x), Some(norm.weight), norm.bias, table]);
    let kernel = kernel.whole_packs(norm.width(), views).define("WHOLE_ROWS", u8::from(x.cols() == norm.width()));
    let heads = heads_at_once(x.cols() / norm.width(), norm.width());
    kernel.define("HEADS", heads).launch(cuda, [blocks(block.teams * heads), 1], block.lanes * block.teams, args)
}

pub(super) fn forward(
    cuda: &CudaStream,
    norm: Norm,
    x: View,
    residual: Option<Residual>,
    out: View,
    fit: Fit,
) -> Result<()> {
    let shape = Shape::of(norm, x);
    let weight = address(norm.weight);
    let bias = address(norm.bias);
    let others = [residual.map(|r| r.other), residual.map(|r| r.sum), Some(out)];
    let input = Matrix::of(x);
    let [other, sum, out] = others.map(Matrix::of);
    launch(
        cuda,
        "norm_forward",
        norm,
        (x, &others),
        |at_once| shape.groups.div_ceil(at_once),
        &[&input, &other, &sum, &out, &weight, &bias, &shape, &Angles::of(norm.rotation), &fit.address()],
    )
}

pub(super) fn backward(cuda: &CudaStream, norm: Norm, x: View, dy: View, grads: NormGrads, fit: Fit) -> Result<()> {
    let shape = Shape::of(norm, x);
    let weight = address(norm.weight);
    let bias = address(norm.bias);
    let others = [Some(dy), grads.residual, Some(grads.dx), grads.output, Some(grads.partials)];
    let input = Matrix::of(x);
    let [dy, residual, dx, out, partials] = others.map(Matrix::of);
    launch(
        cuda,
        "norm_backward",
        norm,
        (x, &others),
        |_| grads.partials.rows(),
        &[
            &input,
            &dy,
            &residual,
            &dx,
            &out,
            &weight,
            &bias,
            &partials,
            &shape,
            &Angles::of(norm.rotation),
            &fit.address(),
        ],
    )
}
