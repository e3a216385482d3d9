//! Where CUDA's libraries may lie, and which of them belong together. Nothing is loaded here.

use std::env;
use std::env::consts::ARCH;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use super::library::{Library, MAJORS, unusable};
use crate::Result;

/// Folders, separated by colons, that come before all others.
pub(super) const OVERRIDE: &str = "FLATSHARD_CUDA_PATH";

/// One toolkit, environment or folder of wheels. Its libraries were installed to work together.
#[derive(Clone)]
struct Installation {
    folders: Vec<PathBuf>,
    is_override: bool,
}

#[derive(Clone)]
pub(super) struct Search {
    /// Best first.
    installations: Vec<Installation>,
    overrides: Vec<PathBuf>,
}

impl Search {
    /// `system` is `/` outside tests, and `program` the file that runs.
    pub fn new(variable: &dyn Fn(&str) -> Option<OsString>, system: &Path, program: &Path) -> Self {
        let listed = |name: &str| -> Vec<PathBuf> {
            // An empty entry would mean the working directory, which is no place to take code from.
            variable(name).iter().flat_map(env::split_paths).filter(|path| !path.as_os_str().is_empty()).collect()
        };
        let overrides: Vec<_> = listed(OVERRIDE).iter().filter_map(|path| std::path::absolute(path).ok()).collect();
        let mut search = Self { installations: Vec::new(), overrides: overrides.clone() };
        search.add(&overrides, true);
        // Entries of these lists are single folders, which only together make an installation.
        search.add(&listed("LD_LIBRARY_PATH"), false);
        // The environment that a wheel was installed in, which need not be active.
        let own = program
            .ancestors()
            .nth(2)
            .filter(|root| root.join("pyvenv.cfg").exists() || root.join("conda-meta").exists());
        let named =
            ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "PYTHONPATH"].into_iter().flat_map(listed);
        let has_tool = |bin: &PathBuf| ["python3", "nvcc"].iter().any(|tool| bin.join(tool).exists());
        let of_tools = listed("PATH").into_iter().filter(has_tool).filter_map(|bin| Some(bin.parent()?.to_owned()));
        let user = listed("HOME").into_iter().map(|home| home.join(".local"));
        let versioned = children(&system.join("usr/local"), "cuda-").into_iter().rev();
        let toolkits = ["usr/local/cuda", "opt/cuda"].map(|path| system.join(path)).into_iter().chain(versioned);
        for root in own.map(Path::to_owned).into_iter().chain(named).chain(of_tools).chain(user).chain(toolkits) {
            search.add(&[root], false);
        }
        search
    }

    /// Also the folders that `python3` imports from. Behind a shim or a wrapper script, only it knows them.
    pub fn with_pythons_paths(mut self) -> Self {
        let mut python = Command::new("python3");
        // Isolated, so that it runs no code from the working directory.
        python.args(["-I", "-c", "import sys; print(*sys.path, sep='\\n')"]).stdin(Stdio::null());
        let printed = python.output().map(|output| output.stdout).unwrap_or_default();
        let paths: Vec<_> = String::from_utf8_lossy(&printed).lines().map(PathBuf::from).collect();
        self.add(&paths, false);
        self
    }

    fn add(&mut self, roots: &[PathBuf], is_override: bool) {
        let folders = roots.iter().filter(|root| root.is_absolute()).flat_map(|root| library_folders(root));
        self.installations
            .push(Installation { folders: folders.filter(|folder| folder.is_dir()).collect(), is_override });
    }

    /// The newest version that the driver runs and that has both NVRTC and cuBLASLt; failing that, the one to mend.
    /// `loader_has` says whether the system's loader finds a version by itself.
    pub fn choose_major(&self, driver_major: u32, loader_has: impl Fn(u32) -> bool) -> Result<u32> {
        let usable: Vec<_> = MAJORS.into_iter().filter(|major| *major <= driver_major).collect();
        let Some(&newest) = usable.first() else {
            return Err(unusable(format_args!(
                "the NVIDIA driver runs only CUDA {driver_major}, and flatshard needs 12: install driver 525 or newer"
            )));
        };
        let named = &self.installations[0];
        let has_any = |place: &Installation, major| {
            [Library::Nvrtc, Library::CublasLt].iter().any(|l| place.file(*l, major).is_some())
        };
        if !self.overrides.is_empty() {
            let shown = env::join_paths(&self.overrides).unwrap_or_default();
            let complete = usable.iter().find(|major| named.is_complete(**major));
            if let Some(major) = complete.or(usable.iter().find(|major| has_any(named, **major))) {
                return Ok(*major);
            } else if let Some(major) = MAJORS.into_iter().find(|major| has_any(named, *major)) {
                return Err(unusable(format_args!(
                    "{OVERRIDE}={} holds CUDA {major}, but the NVIDIA driver runs only CUDA {driver_major}: update the \
                     driver, or name a folder with CUDA {newest}",
                    shown.display()
                )));
            } else if named.file(Library::Nccl, newest).is_none() {
                return Err(unusable(format_args!(
                    "{OVERRIDE}={} holds no library of CUDA 12 or 13: name the folder of a toolkit or of pip's wheels, or \
                     unset it",
                    shown.display()
                )));
            }
        }
        // What the user has activated comes first, even if a newer toolkit lies elsewhere.
        let whole = self.installations.iter().find_map(|place| usable.iter().find(|major| place.is_complete(**major)));
        let pieced_together = || usable.iter().find(|major| self.is_complete(**major));
        let begun = || usable.iter().find(|major| self.installations.iter().any(|place| has_any(place, **major)));
        let of_loader = || usable.iter().find(|major| loader_has(**major));
        Ok(whole.or_else(pieced_together).or_else(of_loader).or_else(begun).copied().unwrap_or(newest))
    }

    pub fn is_complete(&self, major: u32) -> bool {
        [Library::Nvrtc, Library::CublasLt].iter().all(|library| !self.files(*library, major).is_empty())
    }

    /// Best first: the override, then installations that are whole, then stray files. NCCL belongs to no toolkit, and a
    /// site's own build has its network plugins, so for that one the order of the places alone decides.
    pub fn files(&self, library: Library, major: u32) -> Vec<PathBuf> {
        let mut places: Vec<_> = self.installations.iter().collect();
        places.sort_by_cached_key(|place| (!place.is_override, library != Library::Nccl && !place.is_complete(major)));
        places.iter().filter_map(|place| place.file(library, major)).collect()
    }

    pub fn is_overridden(&self, file: &Path) -> bool {
        self.installations[0].folders.iter().any(|folder| file.parent() == Some(folder))
    }
}

impl Installation {
    fn file(&self, library: Library, major: u32) -> Option<PathBuf> {
        let files = self.folders.iter().map(|folder| folder.join(library.file_name(major)));
        files.filter(|file| file.is_file()).find(|file| library != Library::Nccl || !is_newer_nccl_wheel(file, major))
    }

    fn is_complete(&self, major: u32) -> bool {
        self.file(Library::Nvrtc, major).is_some() && self.file(Library::CublasLt, major).is_some()
    }
}

/// NCCL has one file name under every CUDA, and a build for a newer one needs a newer driver. pip's records tell.
fn is_newer_nccl_wheel(file: &Path, major: u32) -> bool {
    if !file.parent().is_some_and(|folder| folder.ends_with("nvidia/nccl/lib")) {
        return false;
    }
    let Some(site) = file.ancestors().nth(4) else { return false };
    let has_wheel = |major: u32| !children(site, &format!("nvidia_nccl_cu{major}-")).is_empty();
    MAJORS.into_iter().any(|newer| newer > major && has_wheel(newer))
}

/// The folders of a toolkit, a conda or Python environment, a `site-packages`, or pip's `nvidia` folder.
fn library_folders(root: &Path) -> Vec<PathBuf> {
    let mut folders =
        vec![root.into(), root.join("lib64"), root.join("lib"), root.join(format!("lib/{ARCH}-linux-gnu"))];
    // Arm servers' toolkits call their target `sbsa`.
    let targets: &[&str] = if ARCH == "aarch64" { &["sbsa", ARCH] } else { &[ARCH] };
    folders.extend(targets.iter().map(|target| root.join(format!("targets/{target}-linux/lib"))));
    let pythons = ["lib", "lib64"].into_iter().flat_map(|lib| children(&root.join(lib), "python3"));
    let sites = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|site| python.join(site)));
    let vendors = sites.chain([root.into()]).map(|site| site.join("nvidia"));
    // CUDA 12's wheels each have a folder, `nvidia/cublas/lib`; CUDA 13's share `nvidia/cu13/lib`.
    let wheels = vendors.chain(root.ends_with("nvidia").then(|| root.into())).flat_map(|vendor| children(&vendor, ""));
    folders.extend(wheels.map(|wheel| wheel.join("lib")));
    folders
}

pub(super) fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<_> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
