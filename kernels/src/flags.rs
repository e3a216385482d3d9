//! Counters that the streams of several ranks set and wait on.
//!
//! They lie in host memory even for a GPU. So any rank's host can see who is late, and can end a wait with a plain store,
//! where a write from another stream might be queued behind the very wait that it is to end.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use memmap2::MmapRaw;
use rustix::thread::futex;

use crate::cuda::Registration;
use crate::sharing::{create_on_host, open_on_host};
use crate::stream::StreamInternals;
use crate::{Device, Result, Stream, ensure};

/// One rank's flags, as any rank sees them. All start at zero. Clones are the same flags.
#[derive(Clone)]
pub struct Flags(Arc<Words>);

struct Words {
    /// First, so that the GPU lets go of the memory before that is unmapped.
    registration: Option<Registration>,
    map: MmapRaw,
}

impl Flags {
    /// `count` new flags for the streams of `device`, and the descriptor by which others open them.
    pub fn new(device: &Device, count: usize) -> Result<(Self, OwnedFd)> {
        let (map, descriptor) = create_on_host(bytes_of(count))?;
        Ok((Self::of(device, map)?, descriptor))
    }

    /// Another rank's `count` flags.
    pub fn open(device: &Device, descriptor: BorrowedFd, count: usize) -> Result<Self> {
        Self::of(device, open_on_host(descriptor, bytes_of(count))?)
    }

    fn of(device: &Device, map: MmapRaw) -> Result<Self> {
        // SAFETY: `Words` drops the registration before the map.
        let register = |context| unsafe { Registration::new(context, map.as_mut_ptr(), map.len()) };
        let registration = device.state.cuda.as_ref().map(register).transpose()?;
        Ok(Self(Arc::new(Words { registration, map })))
    }

    fn words(&self) -> &[AtomicU32] {
        let map = &self.0.map;
        // SAFETY: the map is page-aligned, lives as long as `self`, and is only ever used as these atomics.
        unsafe { std::slice::from_raw_parts(map.as_ptr().cast(), map.len() / size_of::<u32>()) }
    }

    /// A flag's value now.
    pub fn load(&self, flag: usize) -> u32 {
        self.words()[flag].load(Ordering::Acquire)
    }

    /// Whether a flag has reached `value`. Values count cyclically, as they do on a GPU.
    pub fn has_reached(&self, flag: usize, value: u32) -> bool {
        is_at_least(self.load(flag), value)
    }

    /// Sets a flag at once, from the host.
    pub fn store(&self, flag: usize, value: u32) {
        let word = &self.words()[flag];
        word.store(value, Ordering::Release);
        let _ = futex::wake(word, futex::Flags::empty(), i32::MAX as u32);
    }

    /// Queues the setting of a flag. Whoever sees the value also sees all that the stream wrote before, in any memory.
    pub fn signal(&self, stream: &Stream, flag: usize, value: u32) -> Result<()> {
        self.check(stream, flag)?;
        if let Some(registration) = &self.0.registration
            && let Some(cuda) = stream.cuda()
        {
            // SAFETY: the flag was checked.
            return unsafe { registration.write(cuda, flag, value) };
        }
        let flags = self.clone();
        stream.enqueue_host(move || {
            flags.store(flag, value);
            Ok(())
        });
        Ok(())
    }

    /// Holds the stream back until a flag has reached `value`. Nothing else ends that wait: if its writer fails, the
    /// caller must fail the device and then [`store`](Self::store) the value.
    pub fn wait(&self, stream: &Stream, flag: usize, value: u32) -> Result<()> {
        self.check(stream, flag)?;
        if let Some(registration) = &self.0.registration
            && let Some(cuda) = stream.cuda()
        {
            // SAFETY: the flag was checked.
            return unsafe { registration.wait(cuda, flag, value) };
        }
        let flags = self.clone();
        stream.enqueue_host(move || {
            loop {
                let seen = flags.load(flag);
                if is_at_least(seen, value) {
                    return Ok(());
                }
                let _ = futex::wait(&flags.words()[flag], futex::Flags::empty(), seen, None);
            }
        });
        Ok(())
    }

    /// Runs `work` while this thread holds a flag as a lock. It gives up if `is_hopeless`, since a holder may be dead.
    pub(crate) fn while_locked(&self, flag: usize, is_hopeless: impl Fn() -> bool, work: impl FnOnce()) {
        let lock = &self.words()[flag];
        while lock.swap(1, Ordering::Acquire) != 0 {
            if is_hopeless() {
                return;
            }
            std::thread::yield_now();
        }
        work();
        lock.store(0, Ordering::Release);
    }

    fn check(&self, stream: &Stream, flag: usize) -> Result<()> {
        ensure!(flag < self.words().len(), "there is no flag {flag}");
        ensure!(stream.cuda().is_some() == self.0.registration.is_some(), "the flags are of another device");
        Ok(())
    }
}

/// A GPU registers whole pages, of at most this size.
fn bytes_of(count: usize) -> usize {
    (count.max(1) * size_of::<u32>()).next_multiple_of(64 << 10)
}

fn is_at_least(seen: u32, value: u32) -> bool {
    seen.wrapping_sub(value) as i32 >= 0
}
