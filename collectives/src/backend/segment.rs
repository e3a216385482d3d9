//! The memory that a group's members share: a bell, and for each member a counter and two slots.
//!
//! Between processes it is a memfd, which has no name in any folder, so nothing is left behind however the job ends.
//! The others open it through `/proc`, which the kernel allows to the same user only.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::time::Duration;

use flatshard_kernels::{Error, Result};
use memmap2::{MmapOptions, MmapRaw};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::io::Errno;
use rustix::thread::futex;

use crate::control::Waiter;
use crate::control::message::{decode, encode};
use crate::error::system_error;
use crate::identity::random_token;

/// Small enough to stay in cache between its writer and its readers. Larger tensors pass in several rounds.
pub(super) const SLOT_BYTES: usize = 1 << 20;
pub(super) const FINGERPRINT_BYTES: usize = 256;
/// Two cache lines on x86 and one on some Arm cores: counters this far apart never share one.
const LINE: usize = 128;
const MEMBER_BYTES: usize = LINE + 2 * FINGERPRINT_BYTES;

pub(crate) struct Segment {
    map: MmapRaw,
    members: usize,
    _open_for_others: Option<File>,
}

impl Segment {
    fn bytes(members: usize) -> usize {
        LINE + members * (MEMBER_BYTES + 2 * SLOT_BYTES)
    }

    /// For threads. Pages that are never touched cost nothing.
    pub fn private(members: usize) -> Result<Self> {
        let map = MmapOptions::new().len(Self::bytes(members)).map_anon();
        let map = map.map_err(|error| system_error("map a group's memory", error))?;
        Ok(Self { map: map.into(), members, _open_for_others: None })
    }

    /// For processes, with the id that [`Self::open`] takes.
    pub fn shareable(members: usize) -> Result<(Self, Vec<u8>)> {
        let name = format!("flatshard-{}", random_token()?);
        let create = || {
            let file = File::from(memfd_create(&name, MemfdFlags::CLOEXEC)?);
            file.set_permissions(fs::Permissions::from_mode(0o600))?;
            file.set_len(Self::bytes(members) as u64)?;
            // Not `getpid`: `/proc` may be that of an outer PID namespace, where this process has another number.
            let pid = fs::read_link("/proc/self")?.display().to_string();
            let unique_id = encode(&(pid, file.as_raw_fd(), &name));
            Ok((Self { map: MmapRaw::map_raw(&file)?, members, _open_for_others: Some(file) }, unique_id))
        };
        create().map_err(|error| system_error("make shared memory", error))
    }

    pub fn open(unique_id: &[u8], members: usize) -> Result<Self> {
        let (pid, descriptor, name): (String, i32, String) = decode(unique_id).map_err(Error::invalid)?;
        let path = format!("/proc/{pid}/fd/{descriptor}");
        // In another container, the same numbers can name a stranger's file.
        let check_name = |link: &str| match fs::read_link(link)?.to_string_lossy().contains(&name) {
            true => Ok(()),
            false => Err(io::Error::from(io::ErrorKind::NotFound)),
        };
        let open = || {
            check_name(&path)?;
            let file = File::options().read(true).write(true).open(&path)?;
            // The numbers may have been reused in between.
            check_name(&format!("/proc/self/fd/{}", file.as_raw_fd()))?;
            let map = MmapRaw::map_raw(&file)?;
            if map.len() == Self::bytes(members) { Ok(map) } else { Err(io::ErrorKind::InvalidData.into()) }
        };
        let doing = format!("open the shared memory of process {pid} (CPU ranks need one user and one container)");
        Ok(Self { map: open().map_err(|error| system_error(doing, error))?, members, _open_for_others: None })
    }

    fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset < self.map.len());
        self.map.as_mut_ptr().wrapping_add(offset)
    }

    /// Changes whenever a sleeper should look again.
    pub fn bell(&self) -> &AtomicU32 {
        // SAFETY: the place is aligned, lives as long as `self`, and is only ever used as this atomic.
        unsafe { AtomicU32::from_ptr(self.at(0).cast()) }
    }

    /// How many rounds a member has arrived in.
    pub fn arrivals(&self, member: usize) -> &AtomicU64 {
        // SAFETY: as in `bell`.
        unsafe { AtomicU64::from_ptr(self.at(LINE + member * MEMBER_BYTES).cast()) }
    }

    /// Where a member says what it is doing in this round: `FINGERPRINT_BYTES`.
    pub fn fingerprint(&self, member: usize, round: u64) -> *mut u8 {
        self.at(2 * LINE + member * MEMBER_BYTES + (round % 2) as usize * FINGERPRINT_BYTES)
    }

    /// Where a member puts its data in this round: `SLOT_BYTES`, aligned for every type.
    pub fn slot(&self, member: usize, round: u64) -> *mut u8 {
        self.at(LINE + self.members * MEMBER_BYTES + (2 * member + (round % 2) as usize) * SLOT_BYTES)
    }

    /// Sleeps until the bell has changed from `seen`. Returns false if `time` passed first.
    pub fn sleep(&self, seen: u32, time: Duration) -> bool {
        let time = futex::Timespec { tv_sec: time.as_secs() as _, tv_nsec: time.subsec_nanos() as _ };
        // Not `PRIVATE`, since the bell may be another process's too.
        futex::wait(self.bell(), futex::Flags::empty(), seen, Some(&time)) != Err(Errno::TIMEDOUT)
    }
}

impl Waiter for Segment {
    fn wake(&self) {
        self.bell().fetch_add(1, Ordering::SeqCst);
        let _ = futex::wake(self.bell(), futex::Flags::empty(), i32::MAX as u32);
    }
}
