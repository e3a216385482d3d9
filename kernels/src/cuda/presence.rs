//! Whether to use a GPU. One that is there but cannot be used is an error, never a silent run on the CPU.

use std::path::Path;
use std::{env, fs};

use super::gpu_count;
use super::libraries::{self, Library};
use crate::{Error, ErrorKind, Result};

/// How many GPUs can be used: 0 if the machine has none, or if `CUDA_VISIBLE_DEVICES` hides them all. If it has one,
/// and the driver, NVRTC or cuBLASLt is missing or broken, the error says what to install.
pub fn usable_gpus() -> Result<usize> {
    if are_hidden() {
        return Ok(0);
    }
    let on_the_cpu =
        |error: Error| Error::new(error.kind(), format_args!("{error}; to leave the GPU unused, pass --device cpu"));
    let count = match (gpu_count(), has_hardware(Path::new("/"))) {
        (Ok(count @ 1..), _) => count,
        (_, false) => return Ok(0),
        (outcome, true) => return Err(on_the_cpu(why_unseen(outcome.err()))),
    };
    for library in [Library::Nvrtc, Library::CublasLt] {
        libraries::load(library).map_err(on_the_cpu)?;
    }
    Ok(count)
}

/// As [`usable_gpus`], but having none is an error too.
pub fn require_gpus() -> Result<usize> {
    let why = match usable_gpus()? {
        0 if are_hidden() => "CUDA_VISIBLE_DEVICES hides every GPU; unset it",
        0 => "this machine has no NVIDIA GPU; run on one that has",
        count => return Ok(count),
    };
    Err(Error::new(ErrorKind::Device, format_args!("{why}, or pass --device cpu")))
}

fn are_hidden() -> bool {
    env::var("CUDA_VISIBLE_DEVICES").is_ok_and(|list| ["", "-1", "NoDevFiles"].contains(&list.trim()))
}

fn why_unseen(failure: Option<Error>) -> Error {
    let problem = match failure {
        Some(missing) if libraries::load(Library::Driver).is_err() => format!(
            "{missing}: run `sudo ubuntu-drivers install` (Debian: `sudo apt install nvidia-driver`), or start the \
             container with `--gpus all`"
        ),
        Some(broken) => format!("{broken}; if `nvidia-smi` fails too, reboot or reinstall the driver"),
        None => "the driver offers none to this process; check CUDA_VISIBLE_DEVICES, and that the job or container \
                 was given a GPU"
            .into(),
    };
    Error::new(ErrorKind::Device, format_args!("this machine has an NVIDIA GPU, but {problem}"))
}

/// Asks the PCI bus, which needs no driver, and the device files, which sandboxes without a bus have.
fn has_hardware(system: &Path) -> bool {
    let entries = |folder| fs::read_dir(system.join(folder)).into_iter().flatten().flatten();
    let starts = |file, prefix| fs::read_to_string(file).is_ok_and(|text| text.starts_with(prefix));
    // NVIDIA also makes bridges and sound devices; class 3 is for graphics and compute.
    let is_gpu = |device: &Path| starts(device.join("vendor"), "0x10de") && starts(device.join("class"), "0x03");
    entries("sys/bus/pci/devices").any(|device| is_gpu(&device.path())) || count_gpu_files(system) > 0
}

/// How many GPUs this machine or container has a device file for. Unlike the driver, this starts no thread.
pub fn gpu_files() -> usize {
    count_gpu_files(Path::new("/"))
}

fn count_gpu_files(system: &Path) -> usize {
    let is_gpu_file = |name: &str| name.strip_prefix("nvidia").is_some_and(|number| number.parse::<u32>().is_ok());
    let files = fs::read_dir(system.join("dev")).into_iter().flatten().flatten();
    files.filter(|file| is_gpu_file(&file.file_name().to_string_lossy())).count()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::has_hardware;

    #[test]
    fn a_gpu_is_seen_without_a_driver_and_other_devices_are_not() {
        let has = |vendor: &str, class: &str, device_file: &str| {
            let root = tempfile::tempdir().unwrap();
            let card = root.path().join("sys/bus/pci/devices/0000:01:00.0");
            fs::create_dir_all(&card).and_then(|()| fs::create_dir_all(root.path().join(device_file))).unwrap();
            fs::write(card.join("vendor"), vendor).and_then(|()| fs::write(card.join("class"), class)).unwrap();
            has_hardware(root.path())
        };
        assert!(has("0x10de\n", "0x030200\n", "dev/null"));
        assert!(has("0x8086\n", "0x030000\n", "dev/nvidia3"));
        assert!(!has("0x10de\n", "0x060400\n", "dev/nvidiactl"));
        assert!(!has("0x1002\n", "0x030000\n", "dev/null"));
    }
}
