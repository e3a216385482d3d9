//! Finding and loading CUDA's libraries, all of one major version.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fs};

use super::driver::Driver;
use crate::{Error, ErrorKind, Result};

/// A library that flatshard may load.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Library {
    /// `libcuda`, which comes with the NVIDIA driver.
    Driver,
    /// The run-time compiler.
    Nvrtc,
    /// Matrix multiplication.
    CublasLt,
    /// Collectives, needed only for several GPU ranks.
    Nccl,
}

/// A loaded library. It is never unloaded.
pub struct Loaded {
    library: libloading::Library,
    /// Where it was found, or its bare name if the system's loader found it.
    pub path: PathBuf,
}

impl Loaded {
    fn open(path: PathBuf) -> Option<Self> {
        // SAFETY: NVIDIA's libraries have no initialisers that are unsafe to run.
        unsafe { libloading::Library::new(&path) }.ok().map(|library| Self { library, path })
    }

    /// Looks a function up.
    ///
    /// # Safety
    /// `T` must be the function's pointer type.
    pub unsafe fn symbol<T: Copy>(&'static self, name: &str) -> Result<T> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        unsafe { self.library.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| {
            Error::new(ErrorKind::Device, format_args!("{} has no {name}: install a newer one", self.path.display()))
        })
    }
}

/// Loads a library on first use.
pub fn load(library: Library) -> Result<&'static Loaded> {
    static LOADED: [OnceLock<Result<Loaded>>; 4] = [const { OnceLock::new() }; 4];
    LOADED[library as usize].get_or_init(|| find(library)).as_ref().map_err(Error::clone)
}

fn find(library: Library) -> Result<Loaded> {
    let missing = |message: String| Error::new(ErrorKind::Device, message);
    if library == Library::Driver {
        let message = "no NVIDIA driver was found (libcuda.so.1): install one, or run on the CPU";
        return Loaded::open("libcuda.so.1".into()).ok_or_else(|| missing(message.into()));
    }
    // A driver runs its own major version of CUDA and older ones.
    let newest = Driver::get().and_then(Driver::version).map_or(13, |version| version / 1000).clamp(12, 13);
    let majors = match library {
        Library::Nvrtc => (12..=newest).rev().collect(),
        _ => vec![super::nvrtc::version()?.0 as u32],
    };
    for major in &majors {
        let name = match library {
            Library::Nvrtc => format!("libnvrtc.so.{major}"),
            Library::CublasLt => format!("libcublasLt.so.{major}"),
            _ => "libnccl.so.2".into(),
        };
        let paths = folders().into_iter().map(|folder| folder.join(&name)).filter(|path| path.exists());
        if let Some(loaded) = paths.chain([PathBuf::from(&name)]).find_map(Loaded::open) {
            // NVRTC opens its built-ins by bare name, which finds them only if they are loaded or on the system's path.
            let beside = loaded.path.parent().filter(|_| library == Library::Nvrtc);
            let builtins = beside.map(|folder| children(folder, "libnvrtc-builtins.so."));
            builtins.into_iter().flatten().filter_map(Loaded::open).for_each(std::mem::forget);
            return Ok(loaded);
        }
    }
    let packages = match majors[0] {
        12 => "nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 nvidia-nccl-cu12",
        _ => "nvidia-cuda-nvrtc nvidia-cublas nvidia-nccl-cu13",
    };
    Err(missing(format!(
        "{library:?} for CUDA {} was not found: run `pip install {packages}`, or set FLATSHARD_CUDA_PATH to its folder",
        majors[0]
    )))
}

/// Where libraries may lie, best first.
fn folders() -> Vec<PathBuf> {
    let listed = |name| env::var_os(name).map(|list| env::split_paths(&list).collect::<Vec<_>>()).unwrap_or_default();
    let pythons = listed("PATH").into_iter().filter(|folder| folder.join("python3").exists());
    let named = ["FLATSHARD_CUDA_PATH", "LD_LIBRARY_PATH", "CUDA_HOME", "VIRTUAL_ENV", "CONDA_PREFIX"].map(listed);
    let roots = named.into_iter().flatten().chain(pythons.filter_map(|bin| Some(bin.parent()?.to_owned())));
    let mut folders = Vec::new();
    for root in roots.chain(["/usr/local/cuda".into()]) {
        let sites = children(&root.join("lib"), "python3").into_iter().map(|python| python.join("site-packages"));
        let wheels = sites.chain([root.clone()]).flat_map(|site| children(&site.join("nvidia"), ""));
        folders.extend([root.clone(), root.join("lib64"), root.join("lib")]);
        folders.extend(wheels.map(|wheel| wheel.join("lib")));
    }
    folders
}

fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
