//! Element types.

use std::fmt;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements. Files spell it as safetensors does.
///
/// Devices hold the types up to [`DType::U8`]. The others occur only in files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 16-bit float with the range of `f32`.
    BF16,
    /// IEEE 16-bit float.
    F16,
    /// 8-bit float with four bits of exponent. Its tensors have a scale, so only `matmul` and the FP8 operations take it.
    #[serde(rename = "F8_E4M3")]
    F8E4M3,
    /// Token ids and positions.
    U32,
    /// Counters and exact sums.
    I64,
    /// Raw bytes.
    U8,
    /// 64-bit float.
    F64,
    /// 8-bit float with five bits of exponent.
    #[serde(rename = "F8_E5M2")]
    F8E5M2,
    /// A power of two in 8 bits.
    #[serde(rename = "F8_E8M0")]
    F8E8M0,
    /// 32-bit integer.
    I32,
    /// 16-bit integer.
    I16,
    /// 8-bit integer.
    I8,
    /// 64-bit unsigned integer.
    U64,
    /// 16-bit unsigned integer.
    U16,
    /// One byte that is 0 or 1.
    #[serde(rename = "BOOL")]
    Bool,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 | Self::I8 | Self::U8 | Self::Bool => 1,
            Self::BF16 | Self::F16 | Self::I16 | Self::U16 => 2,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F64 | Self::I64 | Self::U64 => 8,
        }
    }

    /// Whether all the math operations take this type, which is not so with FP8. Each of its values is an `f32` too.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::BF16 | Self::F16)
    }

    /// Whether a device can hold it.
    pub fn is_for_devices(self) -> bool {
        self <= Self::U8
    }

    /// The nearest value that this type holds. Types that are not 16-bit floats leave it as it is.
    pub fn round(self, value: f32) -> f32 {
        match self {
            Self::BF16 => bf16::from_f32(value).to_f32(),
            Self::F16 => f16::from_f32(value).to_f32(),
            _ => value,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::F32 => "fp32",
            Self::BF16 => "bf16",
            Self::F16 => "fp16",
            Self::F8E4M3 => "fp8-e4m3",
            Self::U32 => "u32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::F64 => "fp64",
            Self::F8E5M2 => "fp8-e5m2",
            Self::F8E8M0 => "fp8-e8m0",
            Self::I32 => "i32",
            Self::I16 => "i16",
            Self::I8 => "i8",
            Self::U64 => "u64",
            Self::U16 => "u16",
            Self::Bool => "bool",
        })
    }
}
