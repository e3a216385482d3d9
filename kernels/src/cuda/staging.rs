//! A ring of pinned memory through which uploads pass. A copy from ordinary memory would make the host wait.

use std::sync::Arc;

use super::driver::Handle;
use super::{Context, CudaEvent, Pinned, poll};
use crate::Result;
use crate::first_error::FirstError;

const CHUNK_BYTES: usize = 1 << 20;
const CHUNKS: usize = 4;

pub(super) struct Staging {
    context: Arc<Context>,
    memory: Pinned,
    /// Recorded after the last copy out of each chunk.
    drained: Vec<CudaEvent>,
    chunk: usize,
    used: usize,
}

impl Staging {
    pub(super) fn new(context: &Arc<Context>) -> Result<Self> {
        let drained = (0..CHUNKS).map(|_| CudaEvent::new(context, false)).collect::<Result<_>>()?;
        Ok(Self {
            context: context.clone(),
            memory: context.allocate_pinned(CHUNKS * CHUNK_BYTES)?,
            drained,
            chunk: 0,
            used: 0,
        })
    }

    pub(super) fn upload(&mut self, failure: &FirstError, stream: Handle, mut to: u64, bytes: &[u8]) -> Result<()> {
        for part in bytes.chunks(CHUNK_BYTES) {
            if self.used + part.len() > CHUNK_BYTES {
                self.drained[self.chunk].record(&self.context, stream)?;
                self.chunk = (self.chunk + 1) % CHUNKS;
                self.used = 0;
                poll(failure, || self.drained[self.chunk].is_done())?;
            }
            // SAFETY: the part fits in the chunk, no queued copy reads that place, and `to` holds all the bytes.
            self.context.call("writing", |driver| unsafe {
                let staged = self.memory.pointer().add(self.chunk * CHUNK_BYTES + self.used);
                staged.copy_from_nonoverlapping(part.as_ptr(), part.len());
                (driver.cuMemcpyAsync)(to, staged as u64, part.len(), stream)
            })?;
            self.used += part.len().next_multiple_of(256);
            to += part.len() as u64;
        }
        Ok(())
    }
}
