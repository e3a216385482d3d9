//! The libraries that flatshard may load, and their files' names.

use std::fmt;

use crate::{Error, ErrorKind};

/// The major versions of CUDA that flatshard runs with, best first.
pub(super) const MAJORS: [u32; 2] = [13, 12];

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

    pub(super) fn file_name(self, major: u32) -> String {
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

pub(super) fn unusable(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Device, message)
}
