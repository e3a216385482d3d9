//! The sizes that a plan reports. Its traffic is in `schedule/traffic.rs`.

use super::Plan;
use super::arena::{MemoryKind, Space};
use crate::{Offload, ParamSpec};

impl Plan {
    /// All that one rank allocates on its device.
    pub fn peak_memory_bytes(&self) -> usize {
        self.arena.end(Space::Device)
    }

    /// The bytes of one kind among those.
    pub fn memory_bytes(&self, kind: MemoryKind) -> usize {
        self.arena.bytes(Space::Device, kind)
    }

    /// All that one rank [offloads](crate::Options::offload) to the host's memory.
    pub fn host_memory_bytes(&self) -> usize {
        self.arena.end(Space::Host)
    }

    /// The bytes of one kind among those.
    pub fn offloaded_bytes(&self, kind: MemoryKind) -> usize {
        self.arena.bytes(Space::Host, kind)
    }

    /// The size of a checkpoint's tensors.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.saved_bytes(|_| true)
    }

    /// The part of that which is not offloaded. To save it, the ranks together need as much of their hosts' memory.
    pub fn snapshot_bytes(&self) -> u64 {
        self.saved_bytes(|is_offloaded| !is_offloaded)
    }

    fn saved_bytes(&self, counts: impl Fn(bool) -> bool) -> u64 {
        let bytes = |param: &ParamSpec| {
            let main = self.buffers[self.layout.params[param.index].bucket].main.region;
            let mut size = if counts(main.is_on_host()) { main.dtype.size() } else { 0 };
            if !param.frozen && counts(self.options.offloads(Offload::Optimizer)) {
                let states = self.optimizer.states.iter().filter(|state| state.is_of(param.index));
                size += states.map(|state| state.dtype.size()).sum::<usize>();
            }
            (param.elements() * size) as u64
        };
        self.spec.params.iter().filter(|param| !param.is_base).map(bytes).sum()
    }

    /// The share of all buckets' elements that is padding.
    pub fn padding(&self) -> f64 {
        let padded: usize = self.layout.buckets.iter().map(|bucket| bucket.len).sum();
        let used: usize = self.layout.params.iter().map(|info| info.range().len()).sum();
        (padded - used) as f64 / padded.max(1) as f64
    }
}
