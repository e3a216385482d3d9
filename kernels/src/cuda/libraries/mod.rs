//! Finding and loading CUDA's libraries, all of one major version.

mod search;
#[cfg(test)]
mod tests;

use std::ffi::c_int;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::{env, fmt, fs};

use self::search::{OVERRIDE, Search, children};
use super::driver::Driver;
use crate::{Error, ErrorKind, Result};

/// The major versions of CUDA that flatshard runs with, best first.
const MAJORS: [u32; 2] = [13, 12];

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

impl Library {
    /// Every one.
    pub const ALL: [Self; 4] = [Self::Driver, Self::Nvrtc, Self::CublasLt, Self::Nccl];

    fn file_name(self, major: u32) -> String {
        match self {
            Self::Driver => "libcuda.so.1".into(),
            Self::Nvrtc => format!("libnvrtc.so.{major}"),
            Self::CublasLt => format!("libcublasLt.so.{major}"),
            Self::Nccl => "libnccl.so.2".into(),
        }
    }
}

impl fmt::Display for Library {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Driver => "driver",
            Self::Nvrtc => "NVRTC",
            Self::CublasLt => "cuBLASLt",
            Self::Nccl => "NCCL",
        })
    }
}

/// A loaded library. It is never unloaded.
pub struct Loaded {
    library: libloading::Library,
    /// The file that it came from.
    pub path: PathBuf,
}

impl Loaded {
    /// A bare name is left to the system's loader.
    fn open(path: &Path) -> Result<Self, String> {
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

/// Loads a library on first use.
pub fn load(library: Library) -> Result<&'static Loaded> {
    static LOADED: [OnceLock<Result<Loaded>>; 4] = [const { OnceLock::new() }; 4];
    LOADED[library as usize].get_or_init(|| find(library)).as_ref().map_err(Error::clone)
}

/// Loads a library and asks for its version. The driver's is the newest CUDA that it runs.
pub fn version(library: Library) -> Result<String> {
    let loaded = load(library)?;
    let mut code = 0;
    // SAFETY: the types follow the libraries' headers, and the pointer is to a live integer.
    let code = unsafe {
        match library {
            Library::Driver => return Driver::get()?.version().map(|v| format!("{}.{}", v / 1000, v % 1000 / 10)),
            Library::Nvrtc => return super::nvrtc::version().map(|(major, minor)| format!("{major}.{minor}")),
            Library::CublasLt => loaded.symbol::<unsafe extern "C" fn() -> usize>("cublasLtGetVersion")?(),
            Library::Nccl => {
                loaded.symbol::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")?(&mut code);
                code as usize
            }
        }
    };
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}

fn find(library: Library) -> Result<Loaded> {
    if library == Library::Driver {
        let missing = "no NVIDIA driver was found (libcuda.so.1)";
        return Loaded::open(library.file_name(0).as_ref()).map_err(|_| unusable(missing));
    }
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
        let mut search = Search::new(&|name| env::var_os(name), Path::new("/"));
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

fn missing(library: Library, major: u32, refusal: Option<String>) -> Error {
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

fn unusable(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Device, message)
}
