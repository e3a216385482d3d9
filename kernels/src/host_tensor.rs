//! Host memory that a device's streams work on as on its own.

use std::ops::Range;
use std::sync::Arc;

use memmap2::MmapRaw;

use crate::cuda::Registration;
use crate::device_state::DeviceState;
use crate::memory::{Memory, Owner, map_zeros};
use crate::{DType, Result, Tensor};

const PAGE_BYTES: usize = 4096;
/// Less is not worth a thread.
const BYTES_PER_THREAD: usize = 1 << 28;

/// One row of bytes, which start as zeros. For a GPU they are pinned: copies run at the bus's speed while the host goes
/// on, and kernels can reach them across the bus. They do not count as the device's memory.
#[derive(Clone)]
pub struct HostTensor {
    tensor: Tensor,
    map: Arc<MmapRaw>,
}

impl HostTensor {
    pub(crate) fn new(device: &DeviceState, bytes: usize) -> Result<Self> {
        let is_stand_in = device.cuda.as_ref().is_some_and(|context| context.is_stand_in());
        let map = Arc::new(map_zeros(if is_stand_in { 0 } else { bytes })?);
        let (address, owner) = match &device.cuda {
            Some(context) if is_stand_in && bytes > 0 => (context.allocate(bytes)?.address() as usize, Owner::Nobody),
            Some(context) if bytes > 0 => {
                touch_every_page(&map);
                // SAFETY: the owner keeps the bytes mapped until it has dropped the registration.
                let pinned = unsafe { Registration::new(context, map.as_mut_ptr(), bytes)? };
                (pinned.address() as usize, Owner::Pinned { _pinned: Some(pinned), _map: map.clone() })
            }
            _ => (map.as_mut_ptr().expose_provenance(), Owner::Pinned { _pinned: None, _map: map.clone() }),
        };
        Ok(Self { tensor: Tensor::new(Memory::of(device, address, 0, owner), DType::U8, 1, bytes), map })
    }

    /// As the device's streams see it.
    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    /// As the host sees it.
    ///
    /// # Safety
    /// All queued writes to these bytes must have ended, and none may begin while the slice lives.
    pub unsafe fn bytes(&self, range: Range<usize>) -> &[u8] {
        assert!(range.start <= range.end && range.end <= self.map.len());
        // SAFETY: the range lies inside the map, and the caller excludes writers.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().add(range.start), range.len()) }
    }
}

/// The driver would fault the pages in on one core, which takes most of the time of pinning.
fn touch_every_page(map: &MmapRaw) {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let share = map.len().div_ceil(cores).next_multiple_of(BYTES_PER_THREAD);
    std::thread::scope(|scope| {
        for start in (0..map.len()).step_by(share) {
            let touch = move || {
                for offset in (start..map.len().min(start + share)).step_by(PAGE_BYTES) {
                    // SAFETY: the byte lies inside the map, which is new and all zeros, and in this thread's share.
                    unsafe { map.as_mut_ptr().add(offset).write_volatile(0) };
                }
            };
            // Without a thread, the driver does it.
            let _ = std::thread::Builder::new().spawn_scoped(scope, touch);
        }
    });
}

#[cfg(test)]
mod tests {
    use crate::device::DeviceInternals;
    use crate::test_support::on_both_devices;
    use crate::{DType, Device, ops};

    fn copies_and_kernels_reach_it_and_it_is_not_the_devices_memory(device: &Device) {
        let stream = device.stream();
        let before = device.memory().bytes;
        let host = device.host_tensor(12).unwrap();
        assert_eq!(device.memory().bytes, before);
        let floats = host.tensor().view().reinterpret(DType::F32).unwrap();
        let own = device.tensor(&[3.0f32], 1, 1).unwrap();
        stream.copy(own.view(), floats.slice(0..1).unwrap()).unwrap();
        stream.write(floats.slice(1..2).unwrap(), &[5.0f32]).unwrap();
        ops::scale(stream, floats, 2.0).unwrap();
        assert_eq!(stream.read::<f32>(floats).unwrap(), [6.0, 10.0, 0.0]);
        // SAFETY: the read has waited for the stream.
        assert_eq!(unsafe { host.bytes(4..8) }, 10f32.to_le_bytes());
    }

    on_both_devices!(copies_and_kernels_reach_it_and_it_is_not_the_devices_memory);
}
