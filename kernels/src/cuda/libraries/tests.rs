use std::fs;
use std::path::PathBuf;

use super::Library;
use super::find::missing;
use super::search::Search;

const SITE: &str = "venv/lib/python3.12/site-packages";

/// A file system of empty files, and variables whose values are paths in it.
struct Machine(tempfile::TempDir);

impl Machine {
    fn with(files: &[&str]) -> Self {
        let root = tempfile::tempdir().unwrap();
        for file in files.iter().map(|file| root.path().join(file.replace("SITE", SITE))) {
            fs::create_dir_all(file.parent().unwrap()).and_then(|()| fs::write(file, "")).unwrap();
        }
        Self(root)
    }

    fn search(&self, variables: &[(&str, &str)]) -> Search {
        let value = |name: &str| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, path)| self.0.path().join(path).into())
        };
        Search::new(&value, self.0.path(), &self.0.path().join("venv/bin/flatshard"))
    }

    /// The chosen version, and the folders of NVRTC, cuBLASLt and NCCL.
    fn found(&self, variables: &[(&str, &str)], driver: u32) -> (u32, [String; 3]) {
        let search = self.search(variables);
        let major = search.choose_major(driver, |_| false).unwrap();
        let folder = |file: &PathBuf| file.parent().unwrap().strip_prefix(self.0.path()).unwrap().display().to_string();
        let first =
            |library| search.files(library, major).first().map(folder).unwrap_or_default().replace(SITE, "SITE");
        (major, [Library::Nvrtc, Library::CublasLt, Library::Nccl].map(first))
    }
}

const PIP_12: [&str; 3] = [
    "SITE/nvidia/cuda_nvrtc/lib/libnvrtc.so.12",
    "SITE/nvidia/cublas/lib/libcublasLt.so.12",
    "SITE/nvidia/nccl/lib/libnccl.so.2",
];
const PIP_13: [&str; 2] = ["SITE/nvidia/cu13/lib/libnvrtc.so.13", "SITE/nvidia/cu13/lib/libcublasLt.so.13"];
const TOOLKIT_13: [&str; 2] = ["usr/local/cuda/lib64/libnvrtc.so.13", "usr/local/cuda/lib64/libcublasLt.so.13"];

#[test]
fn a_wheel_finds_the_libraries_beside_it_without_any_variable() {
    let machine = Machine::with(&[&PIP_12[..], &TOOLKIT_13, &["venv/pyvenv.cfg"]].concat());
    assert_eq!(machine.found(&[], 13).0, 12);
}

fn folders(folders: [&str; 3]) -> [String; 3] {
    folders.map(String::from)
}

#[test]
fn the_driver_decides_between_both_pip_layouts_in_one_environment() {
    let machine = Machine::with(&[&PIP_12[..], &PIP_13, &["venv/bin/python3"]].concat());
    for variable in [("VIRTUAL_ENV", "venv"), ("PATH", "venv/bin"), ("PYTHONPATH", SITE), ("FLATSHARD_CUDA_PATH", SITE)]
    {
        let cuda_13 = (13, folders(["SITE/nvidia/cu13/lib", "SITE/nvidia/cu13/lib", "SITE/nvidia/nccl/lib"]));
        assert_eq!([machine.found(&[variable], 13), machine.found(&[variable], 14)], [cuda_13.clone(), cuda_13]);
        let cuda_12 = folders(["SITE/nvidia/cuda_nvrtc/lib", "SITE/nvidia/cublas/lib", "SITE/nvidia/nccl/lib"]);
        assert_eq!(machine.found(&[variable], 12), (12, cuda_12));
    }
}

#[test]
fn half_of_a_newer_version_is_never_mixed_with_an_older() {
    let machine = Machine::with(&[&PIP_12[..], &PIP_13[..1]].concat());
    assert_eq!(machine.found(&[("VIRTUAL_ENV", "venv")], 13).0, 12);
}

#[test]
fn an_active_environment_comes_before_the_systems_toolkit() {
    let machine = Machine::with(&[&PIP_12[..], &TOOLKIT_13].concat());
    assert_eq!(machine.found(&[("VIRTUAL_ENV", "venv")], 13).0, 12);
    assert_eq!(machine.found(&[], 13), (13, folders(["usr/local/cuda/lib64", "usr/local/cuda/lib64", ""])));
}

#[test]
fn a_whole_installation_comes_before_a_stray_file_but_not_before_a_sites_own_nccl() {
    let machine = Machine::with(&[
        "stray/libnvrtc.so.13",
        "conda/lib/libnvrtc.so.13",
        "conda/lib/libcublasLt.so.13",
        "conda/lib/libnccl.so.2",
        "stray/libnccl.so.2",
    ]);
    let found = machine.found(&[("LD_LIBRARY_PATH", "stray"), ("CONDA_PREFIX", "conda")], 13);
    assert_eq!(found, (13, folders(["conda/lib", "conda/lib", "stray"])));
}

#[test]
fn what_no_named_place_holds_is_left_to_the_loader() {
    let machine = Machine::with(&["sdk/lib64/libnvrtc.so.12"]);
    assert_eq!(machine.found(&[("CUDA_HOME", "sdk")], 13), (12, folders(["sdk/lib64", "", ""])));
    assert_eq!(machine.search(&[]).choose_major(13, |major| major == 12), Ok(12));
}

#[test]
fn nccl_for_cuda_13_is_not_used_with_cuda_12() {
    let machine = Machine::with(&[&PIP_12[..], &["SITE/nvidia_nccl_cu13-2.28.9.dist-info/RECORD"]].concat());
    assert_eq!(machine.found(&[("VIRTUAL_ENV", "venv")], 12).1[2], "");
}

#[test]
fn the_override_wins_or_is_refused_but_is_never_ignored() {
    let machine = Machine::with(&[&PIP_12[..], &TOOLKIT_13, &["mine/libnccl.so.2"]].concat());
    assert_eq!(
        machine.found(&[("FLATSHARD_CUDA_PATH", &format!("{SITE}/nvidia")), ("CUDA_HOME", "usr/local/cuda")], 13).0,
        12
    );
    assert_eq!(machine.found(&[("FLATSHARD_CUDA_PATH", "mine"), ("VIRTUAL_ENV", "venv")], 13).1[2], "mine");
    let refusal = |path, driver| {
        machine.search(&[("FLATSHARD_CUDA_PATH", path)]).choose_major(driver, |_| false).unwrap_err().to_string()
    };
    assert!(refusal("mistyped", 13).contains("mistyped holds no library"));
    assert!(refusal("usr/local/cuda", 12).contains("holds CUDA 13, but the NVIDIA driver runs only CUDA 12"));
    assert!(refusal("mine", 11).contains("install driver 525"));
}

#[test]
fn the_install_command_fits_the_driver() {
    let command = |driver| {
        missing(Library::Nvrtc, Machine::with(&[]).search(&[]).choose_major(driver, |_| false).unwrap(), None)
            .to_string()
    };
    assert!(command(12).contains("`pip install nvidia-cuda-nvrtc-cu12 nvidia-cublas-cu12 nvidia-nccl-cu12`"));
    assert!(command(13).contains("`pip install 'nvidia-cuda-nvrtc==13.*' 'nvidia-cublas==13.*' nvidia-nccl-cu13`"));
}
