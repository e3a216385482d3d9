//! The current compute weights, whole and on the device, one bucket at a time.

use std::ops::Range;

use flatshard_kernels::{Result, Stream, View};

use super::Fsdp;
use super::executor::Executor;
use super::fp8::lend_scale;
use super::memory::Views;
use super::unit::lend_weight;
use crate::boxes::Boxes;
use crate::plan::{BucketUse, Region};
use crate::schedule::{Action, Collective, HostCopy};
use crate::{Lane, ParamSpec};

/// One parameter's compute weights, lent by [`Fsdp::stream_weights`].
#[derive(Debug)]
pub struct StreamedWeight<'a> {
    param: &'a ParamSpec,
    boxes: &'a Boxes,
    view: View<'a>,
    scale: Option<View<'a>>,
    stream: &'a Stream,
}

impl StreamedWeight<'_> {
    /// Its name and shape.
    pub fn param(&self) -> &ParamSpec {
        self.param
    }

    /// Which elements these are, in order, counted row by row through the whole tensor. It is one range of all, unless
    /// the parameter is [split](crate::ModelSpec::split) or holds experts.
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.boxes.runs(0..self.view.len()).map(|run| run.in_tensor)
    }

    /// The values, read-only, in the compute type.
    pub fn view(&self) -> View<'_> {
        self.view
    }

    /// What the values are multiplied by, if they are in FP8.
    pub fn scale(&self) -> Option<View<'_>> {
        self.scale
    }

    /// The stream on which to copy or read them.
    pub fn stream(&self) -> &Stream {
        self.stream
    }
}

impl Fsdp {
    /// Hands every parameter's current compute weights to `sink` on every rank, unit by unit, as an inference engine
    /// needs them. They are gathered into the engine's pooled buckets, so it takes no more memory. Collective.
    ///
    /// ```
    /// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
    /// # let mut spec = ModelSpec::new();
    /// # let device = Device::cpu();
    /// # let layer = spec.unit("layer");
    /// # let weight = spec.param(layer, "weight", [1, 2], Init::constant(1.0));
    /// # let mut fsdp = Fsdp::builder(spec).optimizer(Sgd::new(1.0)).build(&World::alone(), &device)?;
    /// let mut copies = std::collections::HashMap::new();
    /// fsdp.stream_weights(|weight| {
    ///     // Or `weight.stream().copy` it into the inference engine's memory, on the device.
    ///     copies.insert(weight.param().name().to_owned(), weight.stream().read::<f32>(weight.view())?);
    ///     Ok(())
    /// })?;
    /// assert_eq!(copies["weight"], [1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn stream_weights(&mut self, mut sink: impl FnMut(&StreamedWeight<'_>) -> Result<()>) -> Result<()> {
        self.guarded(|fsdp| {
            let executor = &fsdp.executor;
            let plan = &fsdp.executor.plan;
            let views = executor.begin_gathering("streaming weights")?;
            let stream = views.stream;
            for (bucket, layout) in plan.layout.buckets.iter().enumerate() {
                let used = BucketUse::of_weights(bucket, plan.placements[bucket].pools_weights().then_some(0));
                let whole = executor.gather_whole(&used, views)?;
                for &index in &layout.params {
                    let param = &plan.spec.params[index];
                    let info = plan.layout.params[index];
                    let boxes = &plan.layout.boxes[index];
                    let view = lend_weight(views, whole, info)?;
                    let scale = lend_scale(plan, views, info)?;
                    sink(&StreamedWeight { param, boxes, view, scale, stream })?;
                }
            }
            stream.synchronize()?;
            fsdp.executor.stale = false;
            Ok(())
        })
    }
}

impl Executor {
    /// Readies the compute weights for [`Self::gather_whole`]. All is on one stream, between two waits, so no event is
    /// needed. Collective.
    pub(super) fn begin_gathering(&self, what: &str) -> Result<Views<'_>> {
        self.own_world.barrier(what)?;
        let views = self.between_passes(Lane::Compute)?;
        self.synchronize()?;
        if self.plan.layout.scales > 0 {
            self.perform(&Action::FitScales, views)?;
            if let Some(call) = Collective::of_scales(&self.plan) {
                self.perform(&Action::Refresh(call), views)?;
            }
            self.perform(&Action::Quantize, views)?;
        }
        Ok(views)
    }

    /// Returns where the bucket then lies. Collective.
    pub(super) fn gather_whole(&self, used: &BucketUse, views: Views<'_>) -> Result<Region> {
        let plan = &self.plan;
        let whole = plan.weights(used);
        if let Some(call) = Collective::refresh(plan, used.bucket) {
            self.perform(&Action::Refresh(call), views)?;
        }
        if let Some(copy) = HostCopy::of_weights(plan, used.bucket, whole) {
            self.perform(&Action::Copy(copy), views)?;
        }
        if let Some(call) = Collective::unshard(plan, used.bucket, whole) {
            self.perform(&Action::Collective(call), views)?;
        }
        Ok(whole)
    }
}
