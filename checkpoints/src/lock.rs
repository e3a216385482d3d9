//! One live writer for each folder.

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::Path;
use std::time::{Duration, Instant};

use crate::error::{IoContext, Result, failure};

pub(crate) const LOCK: &str = ".flatshard-lock";
/// A run that was just killed may need a moment to let go.
const PATIENCE: Duration = Duration::from_secs(2);

/// Held until it is dropped or the process ends, however it ends: no lock is ever stale.
pub(crate) struct Lock {
    _file: File,
}

impl Lock {
    /// Takes the folder's lock. On a file system without locks, it adds a warning instead.
    pub fn take(folder: &Path, warnings: &mut Vec<String>) -> Result<Self> {
        let path = folder.join(LOCK);
        let mut file = File::options().append(true).create(true).open(&path).to("create", &path)?;
        if let Err(cause) = acquire(folder, || file.try_lock())? {
            let folder = folder.display();
            warnings
                .push(format!("{folder} cannot be locked ({cause}), so a second job is refused only when it saves"));
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").map(|host| format!(" on {}", host.trim()));
        // Only for the message of `acquire`, so a full disk need not stop a run here.
        let _ = file.set_len(0).and_then(|()| writeln!(file, "pid {}{}", std::process::id(), host.unwrap_or_default()));
        Ok(Self { _file: file })
    }
}

/// Refuses a folder that a live run saves to. It changes nothing, and keeps nobody out afterwards.
pub fn check_unlocked(folder: &Path) -> Result<()> {
    let Ok(file) = File::open(folder.join(LOCK)) else { return Ok(()) };
    acquire(folder, || file.try_lock_shared()).map(drop)
}

/// The inner error is that of a file system without locks.
fn acquire(folder: &Path, try_lock: impl Fn() -> Result<(), TryLockError>) -> Result<io::Result<()>> {
    let start = Instant::now();
    loop {
        match try_lock() {
            Ok(()) => return Ok(Ok(())),
            Err(TryLockError::Error(cause)) => return Ok(Err(cause)),
            Err(TryLockError::WouldBlock) if start.elapsed() < PATIENCE => {
                std::thread::sleep(Duration::from_millis(20))
            }
            Err(TryLockError::WouldBlock) => {
                let holder = fs::read_to_string(folder.join(LOCK)).unwrap_or_default();
                let holder = holder.lines().next().unwrap_or("process unknown");
                let message =
                    format!("another live run ({holder}) saves to {}; stop it, or save elsewhere", folder.display());
                return Err(failure(message));
            }
        }
    }
}
