//! The limit on open files, which is usually a soft one of 1,024.

use flatshard_kernels::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::error::system_error;

/// Raises it well past `needed`, if the hard limit allows. `who` needs so many.
pub(crate) fn allow_open_files(who: &str, needed: usize) -> Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let needed = needed as u64;
    let ample = needed + 1024;
    if current.is_some_and(|current| current < ample) {
        let allowed = maximum.map_or(ample, |maximum| maximum.min(ample));
        ensure!(allowed >= needed, "{who} needs {needed} open files, and `ulimit -Hn` allows {allowed}");
        setrlimit(Resource::Nofile, Rlimit { current: Some(allowed), maximum })
            .map_err(|error| system_error("raise `ulimit -n`", error.into()))?;
    }
    Ok(())
}
