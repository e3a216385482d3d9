//! One live writer for each folder.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::error::{Error, ErrorKind, IoContext, Result};

const LOCK: &str = ".flatshard-lock";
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
        let start = Instant::now();
        while let Err(refusal) = file.try_lock() {
            match refusal {
                TryLockError::WouldBlock if start.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(20)),
                TryLockError::WouldBlock => {
                    let holder = fs::read_to_string(&path).unwrap_or_default();
                    let (folder, holder) = (folder.display(), holder.lines().next().unwrap_or("process unknown"));
                    let message = format!("another live run ({holder}) saves to {folder}; stop it, or save elsewhere");
                    return Err(Error::new(ErrorKind::Locked, message));
                }
                TryLockError::Error(cause) => {
                    let folder = folder.display();
                    warnings.push(format!("{folder} cannot be locked ({cause}); see that no other run saves there"));
                    break;
                }
            }
        }
        let host = fs::read_to_string("/proc/sys/kernel/hostname").map(|host| format!(" on {}", host.trim()));
        // Only for the message above, so a full disk need not stop a run here.
        let _ = file.set_len(0).and_then(|()| writeln!(file, "pid {}{}", std::process::id(), host.unwrap_or_default()));
        Ok(Self { _file: file })
    }
}
