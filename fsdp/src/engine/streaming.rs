//! The current compute weights, whole and on the device, one bucket at a time.

use std::ops::Range;

use flatshard_kernels::{Result, Stream, View};

use super::Fsdp;
use crate::mesh::Cut;
use crate::plan::{Held, Use};
use crate::schedule::{Collective, Kind};
use crate::{Lane, ParamSpec};

/// One parameter's compute weights, lent by [`Fsdp::stream_weights`].
#[derive(Debug)]
pub struct StreamedWeight<'a> {
    param: &'a ParamSpec,
    range: Range<usize>,
    view: View<'a>,
    scale: Option<View<'a>>,
    stream: &'a Stream,
}

impl StreamedWeight<'_> {
    /// Its name and shape.
    pub fn param(&self) -> &ParamSpec {
        self.param
    }

    /// Which elements these are: all, or with expert groups this group's experts.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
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
    /// # let (mut spec, device) = (ModelSpec::new(), Device::cpu());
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
            let (executor, plan) = (&fsdp.executor, &fsdp.executor.plan);
            executor.own_world.barrier("streaming weights")?;
            // All on one stream, between two waits, so no event is needed.
            let stream = executor.stream(Lane::Compute);
            executor.synchronize()?;
            if executor.stale && plan.layout.scales > 0 {
                executor.fit_scales(stream)?;
                Collective::of_scales(plan).map_or(Ok(()), |call| executor.communicate(stream, call))?;
                executor.quantize(stream)?;
            }
            for (bucket, layout) in plan.layout.buckets.iter().enumerate() {
                let (held, cut) = (plan.buffers[bucket].weights, plan.cuts[bucket].weights);
                let pooled = (cut != Cut::Whole).then_some(0);
                let whole = Held::whole(plan.weights(&Use { bucket, pooled, acquires: true, releases: true }));
                let refresh = Collective::refresh(plan, bucket).filter(|_| executor.stale);
                let gather = Collective::between(plan, Kind::AllGather, bucket, (held, cut), (whole, Cut::Whole));
                refresh.into_iter().chain(gather).try_for_each(|call| executor.communicate(stream, call))?;
                for &index in &layout.params {
                    let (param, site) = (&plan.spec.params[index], plan.layout.params[index]);
                    let range = plan.layout.piece(index, &site.range()).map_or(0..0, |piece| piece.in_param);
                    let (view, scale) = (executor.lend_weight(whole.region, site)?, executor.lend_scale(site)?);
                    sink(&StreamedWeight { param, range, view, scale, stream })?;
                }
            }
            stream.synchronize()?;
            fsdp.executor.stale = false;
            Ok(())
        })
    }
}
