//! Starting the user's own commands.

use std::os::unix::process::CommandExt;
use std::process::Command;

use flatshard_collectives::Launcher;

/// `sh -c command`, which is no rank of this job.
///
/// It has a process group of its own, so that it outlives the signal that asks the run to stop, and so that all of it
/// can be ended.
pub(crate) fn command(command: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", command]).process_group(0);
    for name in Launcher::VARIABLES {
        shell.env_remove(name);
    }
    shell
}
