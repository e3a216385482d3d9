//! When each piece of queued work ran, by the device's clock.

use std::sync::{Arc, Weak};

use easy_ext::ext;

use crate::device_state::DeviceState;
use crate::span::{Activity, Queued, Span};
use crate::stream::StreamInternals;
use crate::{Event, Result, Stream};

/// Notes the spans of all streams of a device, for as long as it lives.
pub struct Timeline {
    origin: Event,
    queued: Arc<Queued>,
}

impl Timeline {
    pub(crate) fn start(device: &Arc<DeviceState>, stream: &Stream) -> Result<Self> {
        let origin = timestamp(device, stream)?;
        let queued = Arc::default();
        *device.timeline.lock() = Arc::downgrade(&queued);
        Ok(Self { origin, queued })
    }

    /// How many spans are noted, and not yet taken.
    pub fn noted(&self) -> usize {
        self.queued.lock().len()
    }

    /// Waits for the noted work, and returns its spans. The timeline goes on.
    pub fn take(&self) -> Result<Vec<Span>> {
        let queued = std::mem::take(&mut *self.queued.lock());
        let mut spans = Vec::with_capacity(queued.len());
        for (span, events) in queued {
            let [start, end] = events?;
            spans.push(Span {
                start: start.seconds_since(&self.origin)?,
                end: end.seconds_since(&self.origin)?,
                ..span
            });
        }
        Ok(spans)
    }
}

fn timestamp(device: &Arc<DeviceState>, stream: &Stream) -> Result<Event> {
    let event = device.new_event(true)?;
    stream.record(&event).map(|()| event)
}

/// Recording a stream's work.
#[ext(StreamSpans)]
pub impl Stream {
    /// Puts what is queued until the result is dropped on the device's [`Timeline`], if it has one.
    fn span(&self, activity: Activity, name: impl FnOnce() -> String) -> OpenSpan<'_> {
        OpenSpan::new(&self.state, self, activity, name)
    }
}

/// A span that ends behind whatever is queued when this is dropped.
#[must_use = "the span ends when this is dropped"]
pub struct OpenSpan<'a> {
    device: &'a Arc<DeviceState>,
    stream: &'a Stream,
    queued: Weak<Queued>,
    begun: Option<(Span, Result<Event>)>,
}

impl<'a> OpenSpan<'a> {
    fn new(
        device: &'a Arc<DeviceState>,
        stream: &'a Stream,
        activity: Activity,
        name: impl FnOnce() -> String,
    ) -> Self {
        let queued = device.timeline.lock().clone();
        let begun = (queued.strong_count() > 0).then(|| {
            let span = Span { stream: stream.name().clone(), activity, name: name(), start: 0.0, end: 0.0 };
            (span, timestamp(device, stream))
        });
        Self { device, stream, queued, begun }
    }
}

impl Drop for OpenSpan<'_> {
    fn drop(&mut self) {
        if let Some((span, start)) = self.begun.take()
            && let Some(queued) = self.queued.upgrade()
        {
            let events = start.and_then(|start| Ok([start, timestamp(self.device, self.stream)?]));
            queued.lock().push((span, events));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::Activity;
    use crate::device::DeviceInternals;
    use crate::stream::StreamInternals;
    use crate::test_support::on_both_devices;
    use crate::timeline::StreamSpans;
    use crate::{DType, Device, ops};

    fn spans_nest_and_take_the_time_of_their_work(device: &Device) {
        let stream = device.new_stream("side").unwrap();
        let tensor = device.zeros(DType::F32, 1, 8).unwrap();
        ops::fill(&stream, tensor.view(), 1.0).unwrap();
        let timeline = device.timeline().unwrap();
        device.stream().synchronize().unwrap();
        {
            let _span = stream.span(Activity::Unit, || "both".into());
            stream.delay(Duration::from_millis(20)).unwrap();
            ops::fill(&stream, tensor.view(), 2.0).unwrap();
        }
        let [inner, outer] = &timeline.take().unwrap()[..] else { panic!("not two spans") };
        drop(timeline);
        assert_eq!([&*inner.name, &*outer.name, &*outer.stream], ["fill", "both", "side"]);
        assert!(0.0 <= outer.start && outer.start + 0.019 <= inner.start && inner.end <= outer.end);
        drop(stream.span(Activity::Unit, || unreachable!("nothing is noted after the timeline has ended")));
    }

    on_both_devices!(spans_nest_and_take_the_time_of_their_work);
}
