//! An opened library, and the one that needs no search: the driver.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use super::library::{Library, unusable};
use crate::{Error, Result};

/// A loaded library. It is never unloaded.
pub struct Loaded {
    library: libloading::Library,
    /// The file that it came from.
    pub path: PathBuf,
}

impl Loaded {
    /// A bare name is left to the system's loader.
    pub(super) fn open(path: &Path) -> Result<Self, String> {
        // SAFETY: NVIDIA's libraries have no initialisers that are unsafe to run.
        let library = unsafe { libloading::Library::new(path) };
        let library = library.map_err(|error| std::error::Error::source(&error).unwrap_or(&error).to_string())?;
        let mapped = || {
            let maps = fs::read_to_string("/proc/self/maps").ok()?;
            let stem = path.to_str()?.split_once(".so")?.0;
            let line = maps.lines().find(|line| line.contains(&format!("/{stem}.so")))?;
            Some(PathBuf::from(&line[line.find('/')?..]))
        };
        let found = if path.is_relative() { mapped() } else { None };
        Ok(Self { library, path: found.unwrap_or_else(|| path.into()) })
    }

    /// Looks a function up.
    ///
    /// # Safety
    /// `T` must be the function's pointer type.
    pub unsafe fn symbol<T: Copy>(&'static self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.library.get::<T>(name) }
            .map(|symbol| *symbol)
            .map_err(|_| unusable(format_args!("{} has no {name}: install a newer one", self.path.display())))
    }
}

pub(in crate::cuda) fn load_driver() -> Result<&'static Loaded> {
    static DRIVER: OnceLock<Result<Loaded>> = OnceLock::new();
    let open = || {
        let missing = "no NVIDIA driver was found (libcuda.so.1)";
        Loaded::open(Library::Driver.file_name(0).as_ref()).map_err(|_| unusable(missing))
    };
    DRIVER.get_or_init(open).as_ref().map_err(Error::clone)
}
