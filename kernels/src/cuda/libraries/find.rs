//! Choosing CUDA's major version, and loading the best file of each library.

use std::env;
use std::path::Path;
use std::sync::OnceLock;

use super::library::{Library, MAJORS, unusable};
use super::loaded::{Loaded, load_driver};
use super::search::{OVERRIDE, Search, children};
use crate::cuda::driver::Driver;
use crate::{Error, Result};

/// Loads a library on first use.
pub fn load(library: Library) -> Result<&'static Loaded> {
    static LOADED: [OnceLock<Result<Loaded>>; 4] = [const { OnceLock::new() }; 4];
    if library == Library::Driver {
        return load_driver();
    }
    LOADED[library as usize].get_or_init(|| find(library)).as_ref().map_err(Error::clone)
}

fn find(library: Library) -> Result<Loaded> {
    let (search, major) = choice()?;
    let mut files = search.files(library, *major);
    if files.is_empty() {
        files = search.clone().with_pythons_paths().files(library, *major);
    }
    let mut refusal = None;
    for file in &files {
        match Loaded::open(file) {
            Ok(loaded) => return Ok(with_companions(library, loaded)),
            // A damaged file in the folder that the user named is not passed over.
            Err(why) if search.is_overridden(file) => return Err(missing(library, *major, Some(why))),
            Err(why) => refusal = refusal.or(Some(why)),
        }
    }
    let by_name = Loaded::open(library.file_name(*major).as_ref());
    by_name.map(|loaded| with_companions(library, loaded)).map_err(|_| missing(library, *major, refusal))
}

/// Where to look, and the major version of CUDA that all libraries of this process have.
fn choice() -> Result<&'static (Search, u32)> {
    static CHOICE: OnceLock<Result<(Search, u32)>> = OnceLock::new();
    let choose = || {
        // Without a driver, kernels can still be compiled.
        let newest = Driver::get().and_then(Driver::version).map_or(MAJORS[0], |version| version / 1000);
        let mut search =
            Search::new(&|name| env::var_os(name), Path::new("/"), &env::current_exe().unwrap_or_default());
        if !search.is_complete(search.choose_major(newest, |_| false)?) {
            search = search.with_pythons_paths();
        }
        let loader_has = |major| Loaded::open(Library::Nvrtc.file_name(major).as_ref()).is_ok();
        search.choose_major(newest, loader_has).map(|major| (search, major))
    };
    CHOICE.get_or_init(choose).as_ref().map_err(Error::clone)
}

/// NVRTC opens its built-ins by bare name, which finds them only if they are loaded or on the system's path.
fn with_companions(library: Library, loaded: Loaded) -> Loaded {
    if library == Library::Nvrtc
        && let Some(folder) = loaded.path.parent()
    {
        for file in children(folder, "libnvrtc-builtins.so.") {
            if let Ok(builtins) = Loaded::open(&file) {
                std::mem::forget(builtins);
            }
        }
    }
    loaded
}

pub(super) fn missing(library: Library, major: u32, refusal: Option<String>) -> Error {
    let packages = match (library, major) {
        (Library::Nccl, _) => format!("nvidia-nccl-cu{major}"),
        (_, 12) => "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 nvidia-nccl-cu12".into(),
        _ => format!("'nvidia-cuda-nvrtc=={major}.*' 'nvidia-cublas=={major}.*' nvidia-nccl-cu{major}"),
    };
    let problem = refusal.map_or_else(|| "was not found".into(), |why| format!("cannot be loaded ({why})"));
    unusable(format_args!(
        "{library} for CUDA {major} {problem}: run `pip install {packages}`, or set {OVERRIDE} to the folder that \
         holds {}",
        library.file_name(major)
    ))
}
