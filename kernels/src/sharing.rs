//! Device memory that other ranks can map. They get at it only through a file descriptor, which has no name anywhere.

use std::fs::File;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use easy_ext::ext;
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::MemfdFlags;

use crate::cuda::Mapping;
use crate::memory::{Memory, Owner};
use crate::{DType, Device, Error, ErrorKind, Result, Tensor, explain_limit};

/// Sharing a device's memory.
#[ext(DeviceSharing)]
pub impl Device {
    /// A row of zero bytes, and the descriptor by which others map it.
    fn shareable_zeros(&self, bytes: usize) -> Result<(Tensor, OwnedFd)> {
        let (address, owner, descriptor) = match &self.state.cuda {
            Some(context) if context.is_stand_in() => {
                return Ok((self.zeros(DType::U8, 1, bytes)?, create_on_host(0)?.1));
            }
            Some(context) => {
                let (mapping, descriptor) = Mapping::allocate(context, bytes)?;
                (mapping.address() as usize, Owner::SharedCuda(mapping), descriptor)
            }
            None => {
                let (map, descriptor) = create_on_host(bytes)?;
                (map.as_mut_ptr().expose_provenance(), Owner::Host(map), descriptor)
            }
        };
        let tensor = Tensor::new(Memory::counted(&self.state, address, bytes, owner), DType::U8, 1, bytes);
        Ok((self.zeroed(tensor)?, descriptor))
    }

    /// Another rank's [`shareable_zeros`](Self::shareable_zeros), of as many bytes. It does not count as this device's
    /// memory, and it stays valid even if that rank dies.
    ///
    /// # Safety
    /// Flags must order this rank's work on it against that of the others.
    unsafe fn map_shared(&self, descriptor: BorrowedFd, bytes: usize) -> Result<Tensor> {
        let (address, owner) = match &self.state.cuda {
            Some(context) => {
                let mapping = Mapping::open(context, descriptor, bytes)?;
                (mapping.address() as usize, Owner::SharedCuda(mapping))
            }
            None => {
                let map = open_on_host(descriptor, bytes)?;
                (map.as_mut_ptr().expose_provenance(), Owner::Host(map))
            }
        };
        Ok(Tensor::new(Memory::of(&self.state, address, 0, owner), DType::U8, 1, bytes))
    }
}

pub(crate) fn create_on_host(bytes: usize) -> Result<(MmapRaw, OwnedFd)> {
    let create = || {
        let file = File::from(rustix::fs::memfd_create("flatshard", MemfdFlags::CLOEXEC)?);
        file.set_len(bytes.max(1) as u64)?;
        Ok((MmapRaw::map_raw(&file)?, file.into()))
    };
    create().map_err(|cause| cannot_share(bytes, &cause))
}

pub(crate) fn open_on_host(descriptor: BorrowedFd, bytes: usize) -> Result<MmapRaw> {
    let map = MmapOptions::new().map_raw(&descriptor).map_err(|cause| cannot_share(bytes, &cause))?;
    crate::ensure!(map.len() == bytes.max(1), "another rank shares {} bytes, and this one expects {bytes}", map.len());
    Ok(map)
}

fn cannot_share(bytes: usize, cause: &io::Error) -> Error {
    let kind = if cause.kind() == io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Io };
    Error::new(kind, format_args!("cannot map {bytes} bytes of shared memory: {}", explain_limit(cause)))
}
