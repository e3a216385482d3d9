//! Rounding sharded main weights to FP8. A matrix has one scale however it is cut, so the ranks first compare the scales
//! that their own parts need, all in one collective.

use flatshard_kernels::{DType, Result, Stream, View, ops};

use super::Executor;
use crate::Lane;
use crate::layout::Site;
use crate::mesh::Cut;
use crate::plan::{Region, SCALE_STRIDE};

impl Executor {
    /// Fits this rank's row of candidate scales to the main weights that it owns.
    pub(super) fn fit_scales(&self, stream: &Stream) -> Result<()> {
        let (plan, candidates) = (&self.plan, self.plan.own_candidate_scales());
        ops::fill(stream, self.view(candidates)?, 0.0)?;
        for bucket in plan.fp8_buckets() {
            for piece in plan.pieces(bucket, plan.range(bucket, Cut::Owned)) {
                let main = self.view(plan.buffers[bucket].main.at(&piece.in_bucket))?;
                let scale = self.scale(candidates, plan.layout.params[piece.param].scale)?;
                ops::fit_scale(stream, main, DType::F8E4M3, scale)?;
            }
        }
        Ok(())
    }

    /// Settles the scales, and rounds this rank's main weights into its part of the compute weights.
    pub(super) fn quantize(&self, stream: &Stream) -> Result<()> {
        let (plan, width) = (&self.plan, self.plan.scales.len);
        let candidates = self.view(plan.candidate_scales)?.reshape(plan.candidate_scales.len / width, width)?;
        ops::largest_scales(stream, candidates, self.view(plan.scales)?)?;
        self.transposed.iter().for_each(|current| current.set(false));
        for bucket in plan.fp8_buckets() {
            let buffers = &plan.buffers[bucket];
            for piece in plan.pieces(bucket, buffers.main.range()) {
                let [main, weights] = [buffers.main, buffers.weights].map(|held| self.view(held.at(&piece.in_bucket)));
                ops::quantize(
                    stream,
                    main?,
                    self.scale(plan.scales, plan.layout.params[piece.param].scale)?,
                    weights?,
                    None,
                )?;
            }
        }
        Ok(())
    }

    /// `None` for a matrix that is not in FP8.
    pub(super) fn weight_scale(&self, site: Site) -> Result<Option<View<'_>>> {
        let is_fp8 = self.plan.layout.buckets[site.bucket].dtype == DType::F8E4M3;
        is_fp8.then(|| self.scale(self.plan.scales, site.scale).map(View::read_only)).transpose()
    }

    /// The transpose of a `weight` that this rank holds whole, made once after each change. `None` for any other.
    pub(super) fn kept_transpose(&self, site: Site, weight: View) -> Result<Option<View<'_>>> {
        let room = self.plan.transposes[site.scale];
        if room.len != weight.len() {
            return Ok(None);
        }
        let kept = self.lend(room, Lane::Compute)?.reshape(site.cols, site.rows)?;
        if !self.transposed[site.scale].get() {
            ops::transpose(self.stream(Lane::Compute), weight, kept)?;
            self.transposed[site.scale].set(true);
        }
        Ok(Some(kept))
    }

    fn scale(&self, scales: Region, index: usize) -> Result<View<'_>> {
        self.view(scales.slice(index * SCALE_STRIDE..index * SCALE_STRIDE + 1))
    }
}
