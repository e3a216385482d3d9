//! Rounding sharded main weights to FP8. A matrix has one scale however it is cut, so the ranks first compare the scales
//! that their own parts need, all in one collective.

use flatshard_kernels::{DType, Result, View, ops};

use super::memory::Views;
use crate::layout::ParamInfo;
use crate::mesh::Placement;
use crate::plan::{Plan, Region, SCALE_STRIDE};

/// Fits this rank's row of candidate scales to the main weights that it owns.
pub(super) fn fit_scales(plan: &Plan, views: Views<'_>) -> Result<()> {
    let candidates = plan.own_candidate_scales();
    ops::fill(views.stream, views.write(candidates)?, 0.0)?;
    for bucket in plan.fp8_buckets() {
        for piece in plan.pieces(bucket, plan.range(bucket, Placement::FullShard)) {
            let main = views.read(plan.buffers[bucket].main.at(&piece.in_bucket))?;
            let scale = views.write(scale_of(candidates, plan.layout.params[piece.param]))?;
            ops::fit_scale(views.stream, main, DType::F8E4M3, scale)?;
        }
    }
    Ok(())
}

/// Settles the scales, and rounds this rank's main weights into its part of the compute weights.
pub(super) fn quantize(plan: &Plan, views: Views<'_>) -> Result<()> {
    let width = plan.scales.len;
    let candidates = views.read(plan.candidate_scales)?.reshape(plan.candidate_scales.len / width, width)?;
    ops::largest_scales(views.stream, candidates, views.write(plan.scales)?)?;
    for bucket in plan.fp8_buckets() {
        let buffers = &plan.buffers[bucket];
        for piece in plan.pieces(bucket, buffers.main.range()) {
            let main = views.read(buffers.main.at(&piece.in_bucket))?;
            let scale = views.read(scale_of(plan.scales, plan.layout.params[piece.param]))?;
            let weights = views.write(buffers.weights.at(&piece.in_bucket))?;
            ops::quantize(views.stream, main, scale, weights, None)?;
        }
    }
    Ok(())
}

/// `None` for a matrix that is not in FP8.
pub(super) fn lend_scale<'a>(plan: &Plan, views: Views<'a>, info: ParamInfo) -> Result<Option<View<'a>>> {
    if plan.layout.buckets[info.bucket].dtype != DType::F8E4M3 {
        return Ok(None);
    }
    views.lend(scale_of(plan.scales, info)).map(Some)
}

fn scale_of(scales: Region, info: ParamInfo) -> Region {
    let first = info.scale * SCALE_STRIDE;
    scales.slice(first..first + 1)
}
