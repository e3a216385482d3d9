//! Paths as checkpoints and caches record them.

use std::path::{Path, PathBuf};

/// A path from the root, as it is saved and compared. Links are not followed, so it is what the user named.
pub fn absolute(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    absolute.components().collect::<PathBuf>().to_string_lossy().into_owned()
}
