//! The secret that lets a process join its job.
//!
//! Unless the user gives one, rank 0 makes one up, and leaves it in files that only its user can read until all have
//! joined. Its greeting names them. No rank asks for such a name before it exists, so no cache remembers it as missing.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use flatshard_kernels::{Error, ErrorKind, Result, explain_limit};

use crate::identity::{random_bytes, random_token};
use crate::signals::TemporaryPath;

/// Names the files of one secret.
pub(super) type SecretId = [u8; 16];

const GIVEN: SecretId = [0; 16];
pub(super) const REMEDY: &str = "set FLATSHARD_SECRET to the same random text on every node";

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Secret {
    Given(String),
    /// It is enough that the nodes share one of these.
    InFolders(Vec<PathBuf>),
}

/// Rank 0's secret. Dropping it removes its files.
pub(super) struct Published {
    pub id: SecretId,
    pub text: String,
    /// The newest first, so that a folder is empty when its turn comes.
    paths: Vec<TemporaryPath>,
}

impl Secret {
    pub(super) fn publish(&self) -> Result<Published> {
        let published = |id, text| Published { id, text, paths: Vec::new() };
        let folders = match self {
            Self::Given(text) => return Ok(published(GIVEN, text.clone())),
            Self::InFolders(folders) => folders,
        };
        let mut published = published(random_bytes()?, random_token()?);
        let mut failures = Vec::new();
        for folder in folders {
            if let Err(cause) = published.write_to(folder) {
                failures.push(format!("{}: {}", folder.display(), explain_limit(&cause)));
            }
        }
        if failures.len() < folders.len() {
            return Ok(published);
        }
        let message = format!("cannot leave a secret for the other ranks ({}); {REMEDY}", failures.join("; "));
        Err(Error::new(ErrorKind::Io, message))
    }

    /// The secret that rank 0 greets with, or why this process cannot know it.
    pub(super) fn find(&self, id: SecretId) -> Result<String, String> {
        match self {
            Self::Given(text) if id == GIVEN => Ok(text.clone()),
            Self::Given(_) => Err("FLATSHARD_SECRET is set here, but not there".into()),
            Self::InFolders(_) if id == GIVEN => Err("FLATSHARD_SECRET is set there, but not here".into()),
            Self::InFolders(folders) => {
                folders.iter().find_map(|folder| read_private(&file_in(folder, id))).ok_or_else(|| {
                    let folders: Vec<_> = folders.iter().map(|folder| folder.display().to_string()).collect();
                    format!(
                        "its secret is in no private file of {}, which the nodes may not share",
                        folders.join(" or ")
                    )
                })
            }
        }
    }
}

impl Published {
    fn write_to(&mut self, folder: &Path) -> io::Result<()> {
        let path = file_in(folder, self.id);
        let new_folders: Vec<_> = folder.ancestors().take_while(|above| !above.exists()).collect();
        for new in new_folders.into_iter().rev().chain([&*path]) {
            self.paths.insert(0, TemporaryPath::new(new)?);
        }
        fs::create_dir_all(folder)?;
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(&path)?;
        // The mount of an object store has modes of its own.
        if !is_private(&file) {
            return Err(io::Error::other("its files cannot be made private"));
        }
        file.write_all(self.text.as_bytes())?;
        file.sync_all()
    }
}

fn file_in(folder: &Path, id: SecretId) -> PathBuf {
    folder.join(format!(".flatshard-secret-{:032x}", u128::from_le_bytes(id)))
}

/// Another user's file would let that user pose as rank 0.
fn read_private(path: &Path) -> Option<String> {
    // Without blocking, since anyone can leave a pipe in `/tmp`.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok().filter(is_private)?;
    io::read_to_string(file).ok().filter(|text| !text.is_empty())
}

fn is_private(file: &File) -> bool {
    let own = rustix::process::geteuid().as_raw();
    file.metadata().is_ok_and(|found| found.uid() == own && found.mode() & 0o077 == 0)
}
