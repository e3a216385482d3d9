//! Work that is queued again and again, such as a step of decoding, whose kernels take less time than their launches.

use crate::cuda::CudaGraph;
use crate::stream::StreamInternals;
use crate::{Result, Stream};

/// Recording costs about as much as so many launches save.
const RUNS_BEFORE_RECORDING: u32 = 2;

/// Some work. On a GPU it becomes a CUDA graph, unless it needs the host, another stream or a flag on its way.
#[derive(Default)]
pub struct Replay {
    /// How often it has run, the latest times, with nothing but kernels and copies.
    plain_runs: u32,
    graph: Option<CudaGraph>,
    /// The stream's id, and its device's bytes and allocations, before the latest run.
    setting: (u64, usize, usize),
}

impl Replay {
    /// Queues `work`, or what it has queued before. So it must queue the same operations on the same memory each time.
    pub fn run(&mut self, stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let Some(gpu) = stream.cuda().filter(|gpu| gpu.can_capture()) else { return work() };
        let memory = *stream.state.counters.lock();
        let setting = (stream.id, memory.bytes, memory.allocations);
        if setting != self.setting {
            *self = Self { setting, ..Self::default() };
        }
        let graph = match &mut self.graph {
            Some(graph) => graph,
            empty if self.plain_runs >= RUNS_BEFORE_RECORDING => empty.insert(CudaGraph::capture(gpu, work)?),
            None => {
                let before = gpu.uncapturable_calls();
                work()?;
                self.plain_runs = if gpu.uncapturable_calls() == before { self.plain_runs + 1 } else { 0 };
                return Ok(());
            }
        };
        // SAFETY: the work was checked for this stream, and the device has freed no memory since before it was recorded.
        unsafe { graph.launch(gpu) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::test_support::on_both_devices;
    use crate::{Device, Flags, ops};

    fn replayed_work_runs_once_for_each_call_and_sees_new_uploads(device: &Device) {
        let stream = device.stream();
        for uploads in [false, true] {
            let [sum, term] = [0.0f32, 0.0].map(|value| device.tensor(&[value], 1, 1).unwrap());
            let mut replay = Replay::default();
            for value in [1.0f32, 2.0, 4.0, 8.0, 16.0] {
                let upload = || stream.write(term.view(), &[value]);
                let add = || ops::add(stream, sum.view(), term.view(), sum.view());
                let queued = match uploads {
                    true => replay.run(stream, || upload().and_then(|()| add())),
                    false => upload().and_then(|()| replay.run(stream, add)),
                };
                queued.unwrap();
            }
            assert_eq!(stream.read::<f32>(sum.view()).unwrap(), [31.0]);
            assert_eq!(replay.graph.is_some(), device.is_cuda() && !uploads);
        }
    }

    fn work_that_sets_a_flag_sets_each_new_value(device: &Device) {
        let stream = device.stream();
        let (flags, _descriptor) = Flags::new(device, 1).unwrap();
        let mut replay = Replay::default();
        for value in 1..=5 {
            replay.run(stream, || flags.signal(stream, 0, value)).unwrap();
        }
        stream.synchronize().unwrap();
        assert_eq!(flags.load(0), 5);
    }

    on_both_devices!(
        replayed_work_runs_once_for_each_call_and_sees_new_uploads,
        work_that_sets_a_flag_sets_each_new_value
    );
}
