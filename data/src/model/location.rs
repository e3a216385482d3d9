//! A folder on the disk or a repository on the hub.

use std::fs;
use std::path::{Path, PathBuf};

use flatshard_base::{IoContext, Result, ensure};

use super::hub::Repository;

#[derive(Debug)]
pub(super) enum Location {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Location {
    pub fn find(name: &str, revision: &str, probe: &str) -> Result<Self> {
        if !Path::new(name).exists() && is_hub_name(name) {
            return Ok(Self::Hub(Box::new(Repository::open(name, revision, probe)?)));
        }
        fs::read_dir(name).to("open", Path::new(name))?;
        Ok(Self::Folder(name.into()))
    }

    pub fn beside(file: &Path) -> Self {
        Self::Folder(file.parent().map(Path::to_owned).unwrap_or_default())
    }

    pub fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(match self {
            Self::Folder(folder) => {
                let path = folder.join(name);
                // A folder of the hub's cache holds only links, which a plain copy breaks.
                let remedy = "copy the model's folder again with `cp -RL`";
                ensure!(path.exists() || !path.is_symlink(), "{} is a link to nothing; {remedy}", path.display());
                path.exists().then_some(path)
            }
            Self::Hub(repository) => repository.fetch(name)?.then(|| repository.folder().join(name)),
        })
    }
}

/// Whether `name` has the form `model` or `owner/model`.
fn is_hub_name(name: &str) -> bool {
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(valid) && !name.ends_with(".json")
}
