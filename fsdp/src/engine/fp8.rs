//! Rounding sharded main weights to FP8. A matrix has one scale however it is cut, so the ranks first compare the scales
//! that their own parts need, all in one collective.

use std::ops::Range;

use flatshard_kernels::{DType, Result, View, ops};

use super::memory::Views;
use crate::layout::{ParamInfo, Piece};
use crate::mesh::Placement;
use crate::plan::{Plan, Region, SCALE_STRIDE};

/// Fits this rank's row of candidate scales to the main weights that it owns.
pub(super) fn fit_scales(plan: &Plan, views: Views<'_>) -> Result<()> {
    let candidates = plan.own_candidate_scales();
    ops::fill(views.stream, views.write(candidates)?, 0.0)?;
    for bucket in plan.fp8_buckets() {
        for run in runs(plan, bucket, plan.range(bucket, Placement::FullShard)) {
            let main = run.matrix(views.read(plan.buffers[bucket].main.at(&run.in_bucket))?)?;
            let scales = column(views.write(scales_in(candidates, &run.scales))?)?;
            ops::fit_row_scales(views.stream, main, scales)?;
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
        for run in runs(plan, bucket, buffers.main.range()) {
            let main = run.matrix(views.read(buffers.main.at(&run.in_bucket))?)?;
            let scales = column(views.read(scales_in(plan.scales, &run.scales))?)?;
            let weights = run.matrix(views.write(buffers.weights.at(&run.in_bucket))?)?;
            ops::quantize_rows(views.stream, main, scales, weights)?;
        }
    }
    Ok(())
}

/// As a column. `None` for a matrix that is not in FP8.
pub(super) fn lend_scale<'a>(plan: &Plan, views: Views<'a>, info: ParamInfo) -> Result<Option<View<'a>>> {
    if plan.layout.buckets[info.bucket].dtype != DType::F8E4M3 {
        return Ok(None);
    }
    let scales = views.lend(scales_in(plan.scales, &(info.scale..info.scale + info.scale_count)))?;
    if info.scale_count == 1 { scales.slice(0..1).map(Some) } else { column(scales).map(Some) }
}

/// Elements of a bucket of which each of some scales has equally many.
struct Run {
    in_bucket: Range<usize>,
    scales: Range<usize>,
}

impl Run {
    /// With a row for each scale.
    fn matrix<'a>(&self, elements: View<'a>) -> Result<View<'a>> {
        elements.reshape(self.scales.len(), self.in_bucket.len() / self.scales.len())
    }
}

fn runs(plan: &Plan, bucket: usize, within: Range<usize>) -> impl Iterator<Item = Run> {
    plan.pieces(bucket, within).flat_map(|piece| runs_of(plan.layout.params[piece.param], piece))
}

/// A shard may start and end within an expert, so a piece has up to three runs.
fn runs_of(info: ParamInfo, Piece { local, .. }: Piece) -> impl Iterator<Item = Run> {
    let per_scale = info.range().len() / info.scale_count;
    let first_whole = local.start.next_multiple_of(per_scale).min(local.end);
    let last_part = (local.end / per_scale * per_scale).max(first_whole);
    let parts = [local.start..first_whole, first_whole..last_part, last_part..local.end];
    parts.into_iter().filter(|part| !part.is_empty()).map(move |part| Run {
        in_bucket: info.offset + part.start..info.offset + part.end,
        scales: info.scale + part.start / per_scale..info.scale + part.end.div_ceil(per_scale),
    })
}

fn scales_in(all: Region, scales: &Range<usize>) -> Region {
    all.slice(scales.start * SCALE_STRIDE..scales.end * SCALE_STRIDE)
}

fn column(scales: View<'_>) -> Result<View<'_>> {
    scales.reshape(scales.len() / SCALE_STRIDE, SCALE_STRIDE)?.slice_cols(0..1)
}
