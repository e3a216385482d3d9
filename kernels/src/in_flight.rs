//! Memory that one stream has handed to another for a while, as for a collective that runs beside the model.
//!
//! Whatever the first stream then queues on those bytes waits for the other's work. So a forgotten wait is no race.

use std::ops::Range;

use easy_ext::ext;
use parking_lot::Mutex;

use crate::stream::StreamInternals;
use crate::{Event, Result, Stream, View};

/// What another stream does with some bytes until an event.
struct Loan {
    bytes: Range<u64>,
    is_written: bool,
    until: Event,
}

/// A stream's loans that it has not waited for yet.
#[derive(Default)]
pub(crate) struct InFlight(Mutex<Vec<Loan>>);

impl InFlight {
    /// Makes `stream` wait for the loans that reading `inputs` or writing `outputs` would race with.
    pub(crate) fn wait(&self, stream: &Stream, inputs: &[View<'_>], outputs: &[View<'_>]) -> Result<()> {
        let meets = |loan: &Loan, views: &[View<'_>]| {
            views.iter().any(|view| view.span().start.max(loan.bytes.start) < view.span().end.min(loan.bytes.end))
        };
        let races = |loan: &mut Loan| meets(loan, outputs) || (loan.is_written && meets(loan, inputs));
        let ended = Vec::from_iter(self.0.lock().extract_if(.., races));
        ended.iter().try_for_each(|loan| stream.wait(&loan.until))
    }
}

/// Handing views to another stream.
#[ext(StreamLoans)]
pub impl Stream {
    /// Checks a view as this stream's own, and returns it for `other`.
    ///
    /// # Safety
    /// `other` must wait for what this stream has queued so far. Before this stream queues more, all that `other` does
    /// with the view must be noted with [`lend_until`](Self::lend_until).
    unsafe fn hand_over<'v>(&self, view: View<'v>, is_written: bool, other: &Stream) -> Result<View<'v>> {
        let outputs = if is_written { &[view][..] } else { &[] };
        self.check_ownership("a collective", &[view], outputs)?;
        Ok(view.moved_to_stream(other.id))
    }

    /// Notes that another stream reads or writes `view` until this event, which is not recorded again meanwhile.
    fn lend_until(&self, view: View<'_>, is_written: bool, until: &Event) {
        self.in_flight.0.lock().push(Loan { bytes: view.span(), is_written, until: until.clone() });
    }

    /// Waits until `view` may be read.
    fn take_back(&self, view: View<'_>) -> Result<()> {
        self.in_flight.wait(self, &[view], &[])
    }

    /// Waits for every loan.
    fn take_all_back(&self) -> Result<()> {
        let loans = std::mem::take(&mut *self.in_flight.0.lock());
        loans.iter().try_for_each(|loan| self.wait(&loan.until))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::device::DeviceInternals;
    use crate::test_support::on_both_devices;
    use crate::{Device, ops};

    fn work_on_lent_memory_waits_by_itself(device: &Device) {
        let stream = device.stream();
        let other = device.new_stream("other").unwrap();
        let [ready, done] = [(); 2].map(|()| device.new_event().unwrap());
        let tensors = [1.0f32, 2.0].map(|value| device.tensor(&[value], 1, 1).unwrap());
        let [from, to] = tensors.each_ref().map(|tensor| tensor.view());
        let copy_slowly = || {
            stream.record(&ready)?;
            other.wait(&ready)?;
            other.delay(Duration::from_millis(20))?;
            // SAFETY: `other` has waited, and both loans are noted.
            unsafe { other.copy(stream.hand_over(from, false, &other)?, stream.hand_over(to, true, &other)?) }?;
            other.record(&done)?;
            stream.lend_until(from, false, &done);
            stream.lend_until(to, true, &done);
            Ok::<_, crate::Error>(())
        };
        copy_slowly().unwrap();
        assert_eq!(stream.read::<f32>(to).unwrap(), [1.0]);

        ops::fill(stream, from, 3.0).unwrap();
        copy_slowly().unwrap();
        ops::fill(stream, from, 4.0).unwrap();
        assert_eq!(stream.read::<f32>(to).unwrap(), [3.0]);
    }

    on_both_devices!(work_on_lent_memory_waits_by_itself);
}
