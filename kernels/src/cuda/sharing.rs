//! GPU memory that other processes can map, and host memory that streams write and wait on.
//!
//! Memory is shared through the driver's virtual memory functions, and not its older IPC handles. A handle is 64 bytes
//! that any process can open, and its memory ends with its owner. A file descriptor must be handed over, and the memory
//! lives until the last process has unmapped it, so nobody can write into memory that was freed.

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::sync::Arc;

use super::driver::Handle;
use super::libraries::Library;
use super::{Context, CudaStream};
use crate::Result;

const PINNED: c_int = 1;
const FILE_DESCRIPTOR: c_int = 1;
const ON_DEVICE: c_int = 1;
const READ_AND_WRITE: c_int = 3;
const RECOMMENDED_GRANULARITY: c_int = 1;
const REGISTER_FOR_DEVICE: c_uint = 2;
const WAIT_UNTIL_AT_LEAST: c_uint = 0;
const WRITE_AFTER_FENCE: c_uint = 0;

/// `CUmemLocation`
#[repr(C)]
struct Location {
    kind: c_int,
    id: c_int,
}

/// `CUmemAllocationProp`
#[repr(C)]
struct Properties {
    kind: c_int,
    handle_types: c_int,
    location: Location,
    for_windows: u64,
    flags: [u8; 8],
}

/// `CUmemAccessDesc`
#[repr(C)]
struct Permission {
    location: Location,
    flags: c_int,
}

crate::library_functions! {
    #[checked_against(cudarc::driver::sys)]
    struct Functions {
        fn cuCtxSynchronize() -> c_int;
        fn cuMemGetAllocationGranularity(*mut usize, *const Properties, c_int) -> c_int;
        fn cuMemCreate(*mut u64, usize, *const Properties, u64) -> c_int;
        fn cuMemRelease(u64) -> c_int;
        fn cuMemExportToShareableHandle(*mut c_int, u64, c_int, u64) -> c_int;
        fn cuMemImportFromShareableHandle(*mut u64, usize, c_int) -> c_int;
        fn cuMemAddressReserve(*mut u64, usize, usize, u64, u64) -> c_int;
        fn cuMemAddressFree(u64, usize) -> c_int;
        fn cuMemMap(u64, usize, usize, u64, u64) -> c_int;
        fn cuMemUnmap(u64, usize) -> c_int;
        fn cuMemSetAccess(u64, usize, *const Permission, usize) -> c_int;
        fn cuMemHostRegister_v2(*mut c_void, usize, c_uint) -> c_int;
        fn cuMemHostUnregister(*mut c_void) -> c_int;
        fn cuMemHostGetDevicePointer_v2(*mut u64, *mut c_void, c_uint) -> c_int;
        fn cuStreamWriteValue32_v2(Handle, u64, u32, c_uint) -> c_int;
        fn cuStreamWaitValue32_v2(Handle, u64, u32, c_uint) -> c_int;
    }
}

/// Runs one of these functions in a context, and checks its result.
fn call(context: &Context, doing: &str, function: impl FnOnce(&Functions) -> c_int) -> Result<()> {
    let functions = Functions::loaded_from(Library::Driver)?;
    context.call(doing, |_| function(functions))
}

/// Unlike `cuMemFree`, unmapping does not wait for the work that still uses the memory.
fn wait_for_all_work(context: &Context) {
    // SAFETY: the call takes no pointer.
    let _ = call(context, "waiting for the GPU", |f| unsafe { (f.cuCtxSynchronize)() });
}

fn location(context: &Context) -> Location {
    Location { kind: ON_DEVICE, id: context.ordinal() as c_int }
}

fn properties(context: &Context) -> Properties {
    Properties {
        kind: PINNED,
        handle_types: FILE_DESCRIPTOR,
        location: location(context),
        for_windows: 0,
        flags: [0; 8],
    }
}

/// Shared GPU memory at an address of this process.
pub(crate) struct Mapping {
    context: Arc<Context>,
    /// The driver's handle on the physical memory.
    physical: u64,
    /// 0 until it is reserved.
    address: u64,
    bytes: usize,
}

impl Mapping {
    /// New, uninitialised memory, and the descriptor by which others map it.
    pub fn allocate(context: &Arc<Context>, bytes: usize) -> Result<(Self, OwnedFd)> {
        let bytes = whole_pages(context, bytes)?;
        let mut physical = 0;
        let doing = format!("allocating {bytes} shareable bytes on GPU {}", context.ordinal());
        // SAFETY: the pointers are to live values.
        call(context, &doing, |f| unsafe { (f.cuMemCreate)(&mut physical, bytes, &properties(context), 0) })?;
        let mapping = Self::map(context, physical, bytes)?;
        let mut descriptor = -1;
        // SAFETY: for this type of handle the driver writes one `int`, a new descriptor that is then ours.
        unsafe {
            call(context, "sharing GPU memory", |f| {
                (f.cuMemExportToShareableHandle)(&mut descriptor, physical, FILE_DESCRIPTOR, 0)
            })?;
            Ok((mapping, OwnedFd::from_raw_fd(descriptor)))
        }
    }

    /// The memory that [`Self::allocate`] made for as many bytes, on this GPU or one that it can reach.
    pub fn open(context: &Arc<Context>, descriptor: BorrowedFd, bytes: usize) -> Result<Self> {
        let bytes = whole_pages(context, bytes)?;
        let mut physical = 0;
        // SAFETY: the first pointer is to a live integer. For this type of handle, the second is the descriptor's number.
        call(context, "opening another GPU's memory", |f| unsafe {
            (f.cuMemImportFromShareableHandle)(&mut physical, descriptor.as_raw_fd() as usize, FILE_DESCRIPTOR)
        })?;
        Self::map(context, physical, bytes)
    }

    fn map(context: &Arc<Context>, physical: u64, bytes: usize) -> Result<Self> {
        let mut mapping = Self { context: context.clone(), physical, address: 0, bytes };
        let permission = Permission { location: location(context), flags: READ_AND_WRITE };
        let doing = "mapping shared GPU memory";
        // SAFETY: the pointers are to live values, and the driver checks the range against the physical memory.
        unsafe {
            call(context, doing, |f| (f.cuMemAddressReserve)(&mut mapping.address, bytes, 0, 0, 0))?;
            call(context, doing, |f| (f.cuMemMap)(mapping.address, bytes, 0, physical, 0))?;
            call(context, doing, |f| (f.cuMemSetAccess)(mapping.address, bytes, &permission, 1))?;
        }
        Ok(mapping)
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

fn whole_pages(context: &Context, bytes: usize) -> Result<usize> {
    let mut page = 0;
    // SAFETY: the pointers are to live values.
    call(context, "asking about shareable memory", |f| unsafe {
        (f.cuMemGetAllocationGranularity)(&mut page, &properties(context), RECOMMENDED_GRANULARITY)
    })?;
    Ok(bytes.max(1).next_multiple_of(page.max(1)))
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let Self { ref context, physical, address, bytes } = *self;
        let doing = "unmapping GPU memory";
        wait_for_all_work(context);
        // SAFETY: the range and the handle are ours, no work uses them, and the driver refuses what was never mapped.
        unsafe {
            if address != 0 {
                let _ = call(context, doing, |f| (f.cuMemUnmap)(address, bytes));
                let _ = call(context, doing, |f| (f.cuMemAddressFree)(address, bytes));
            }
            let _ = call(context, doing, |f| (f.cuMemRelease)(physical));
        }
    }
}

/// Pinned host memory that a GPU reaches by an address, and whose words its streams can write and wait on.
pub(crate) struct Registration {
    context: Arc<Context>,
    on_host: Handle,
    on_gpu: u64,
}

impl Registration {
    /// # Safety
    /// The bytes must stay mapped until the result is dropped.
    pub unsafe fn new(context: &Arc<Context>, pointer: *mut u8, bytes: usize) -> Result<Self> {
        let pointer = pointer.cast();
        let doing = &format!("pinning {bytes} bytes of host memory");
        // SAFETY: the caller vouches for the memory, and the other pointer is to a live integer.
        unsafe {
            call(context, doing, |f| (f.cuMemHostRegister_v2)(pointer, bytes, REGISTER_FOR_DEVICE))?;
            let mut registration = Self { context: context.clone(), on_host: Handle(pointer), on_gpu: 0 };
            call(context, doing, |f| (f.cuMemHostGetDevicePointer_v2)(&mut registration.on_gpu, pointer, 0))?;
            Ok(registration)
        }
    }

    /// Where the GPU finds it.
    pub fn address(&self) -> u64 {
        self.on_gpu
    }

    /// Queues a write. All that the stream wrote before is first visible in the whole system.
    ///
    /// # Safety
    /// `word` must lie inside the memory.
    pub unsafe fn write(&self, stream: &CudaStream, word: usize, value: u32) -> Result<()> {
        stream.note_uncapturable();
        // SAFETY: passed on to the caller.
        call(&self.context, "setting a flag", |f| unsafe {
            (f.cuStreamWriteValue32_v2)(Handle(stream.handle()), self.address_of(word), value, WRITE_AFTER_FENCE)
        })
    }

    /// Holds the stream back until a word is at least `value`, counted cyclically.
    ///
    /// # Safety
    /// As for [`Self::write`].
    pub unsafe fn wait(&self, stream: &CudaStream, word: usize, value: u32) -> Result<()> {
        stream.note_uncapturable();
        // SAFETY: passed on to the caller.
        call(&self.context, "awaiting a flag", |f| unsafe {
            (f.cuStreamWaitValue32_v2)(Handle(stream.handle()), self.address_of(word), value, WAIT_UNTIL_AT_LEAST)
        })
    }

    fn address_of(&self, word: usize) -> u64 {
        self.on_gpu + (word * size_of::<u32>()) as u64
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        wait_for_all_work(&self.context);
        // SAFETY: the memory was registered once, and no work uses it.
        let _ = call(&self.context, "unpinning host memory", |f| unsafe { (f.cuMemHostUnregister)(self.on_host.0) });
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::*;

    use super::*;

    #[test]
    fn constants_match_cudarc() {
        assert_eq!(PINNED, CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as c_int);
        assert_eq!(FILE_DESCRIPTOR, CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR as c_int);
        assert_eq!(ON_DEVICE, CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as c_int);
        assert_eq!(READ_AND_WRITE, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as c_int);
        let recommended = CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        assert_eq!(RECOMMENDED_GRANULARITY, recommended as c_int);
        assert_eq!(REGISTER_FOR_DEVICE, CU_MEMHOSTREGISTER_DEVICEMAP);
        assert_eq!(WAIT_UNTIL_AT_LEAST, CUstreamWaitValue_flags::CU_STREAM_WAIT_VALUE_GEQ as c_uint);
        assert_eq!(WRITE_AFTER_FENCE, CUstreamWriteValue_flags::CU_STREAM_WRITE_VALUE_DEFAULT as c_uint);
    }

    #[test]
    fn layouts_match_cudarc() {
        assert_eq!(offset_of!(Location, id), offset_of!(CUmemLocation, id));
        assert_eq!(offset_of!(Properties, handle_types), offset_of!(CUmemAllocationProp, requestedHandleTypes));
        assert_eq!(offset_of!(Properties, location), offset_of!(CUmemAllocationProp, location));
        assert_eq!(offset_of!(Properties, for_windows), offset_of!(CUmemAllocationProp, win32HandleMetaData));
        assert_eq!(offset_of!(Properties, flags), offset_of!(CUmemAllocationProp, allocFlags));
        assert_eq!(offset_of!(Permission, flags), offset_of!(CUmemAccessDesc, flags));
    }
}
