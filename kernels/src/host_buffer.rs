//! Host memory that a stream fills while the host goes on.

use std::sync::Arc;

use memmap2::MmapRaw;

use crate::cuda::Pinned;
use crate::device_state::DeviceState;
use crate::memory::map_zeros;
use crate::stream::StreamInternals;
use crate::tensor::ViewInternals;
use crate::{Event, Result, Stream, View, ensure};

enum Storage {
    Mapped(Arc<MmapRaw>),
    Pinned(Pinned),
}

/// Host memory for snapshots: pinned on a GPU, so that copies run at the bus's speed without the host waiting.
pub struct HostBuffer {
    storage: Storage,
    len: usize,
    /// After the last copy. Each copy waits for the one before, so this covers them all.
    filled: Event,
}

impl HostBuffer {
    pub(crate) fn new(state: &Arc<DeviceState>, len: usize) -> Result<Self> {
        let storage = match &state.cuda {
            Some(context) => Storage::Pinned(context.allocate_pinned(len.max(1))?),
            None => Storage::Mapped(Arc::new(map_zeros(len)?)),
        };
        Ok(Self { storage, len, filled: state.new_event(false)? })
    }

    /// Queues a copy of a contiguous view to this byte offset.
    pub fn copy_from(&mut self, stream: &Stream, from: View<'_>, offset: usize) -> Result<()> {
        stream.check_views("snapshot", &[from], &[])?;
        let fits = from.is_contiguous() && offset <= self.len && from.bytes() <= self.len - offset;
        ensure!(fits, "snapshot: {from:?} does not fit at byte {offset} of {}", self.len);
        stream.wait(&self.filled)?;
        match (&self.storage, stream.cuda()) {
            // SAFETY: the range was checked, `bytes` waits for the copy, and freeing pinned memory does too.
            (Storage::Pinned(pinned), Some(cuda)) => unsafe {
                cuda.download_async(from, pinned.pointer().add(offset))?
            },
            (Storage::Mapped(map), None) => {
                let map = map.clone();
                let from = from.host();
                stream.enqueue_host(move || {
                    // SAFETY: the range was checked, the stream's order keeps writers from the view, and nobody can
                    // borrow the buffer's bytes before `filled`.
                    unsafe {
                        let bytes = from.slice::<u8>();
                        map.as_mut_ptr().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                    }
                    Ok(())
                });
            }
            _ => return Err(crate::Error::invalid("snapshot: the buffer belongs to another device")),
        }
        stream.record(&self.filled)
    }

    /// Waits for the queued copies, and gives the bytes.
    pub fn bytes(&self) -> Result<&[u8]> {
        self.filled.synchronize()?;
        let pointer = match &self.storage {
            Storage::Mapped(map) => map.as_ptr(),
            Storage::Pinned(pinned) => pinned.pointer(),
        };
        // SAFETY: the storage holds `len` bytes, every copy has ended, and a new one needs `&mut self`.
        Ok(unsafe { std::slice::from_raw_parts(pointer, self.len) })
    }
}
