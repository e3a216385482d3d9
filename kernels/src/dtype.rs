//! Element types.

use std::fmt;

use half::{bf16, f16};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum DType {
    /// 32-bit float.
    F32,
    /// 16-bit float with the range of `f32`.
    BF16,
    /// IEEE 16-bit float.
    F16,
    /// 8-bit float with four bits of exponent. Its tensors have a scale, so only `matmul` and the FP8 operations take it.
    F8E4M3,
    /// Token ids and positions.
    U32,
    /// Counters and exact sums.
    I64,
    /// Raw bytes.
    U8,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::F8E4M3 => 1,
            Self::BF16 | Self::F16 => 2,
            Self::F32 | Self::U32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether all the math operations take this type, which is not so with FP8.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::BF16 | Self::F16)
    }

    /// The nearest value that this type holds. Types that are not 16-bit floats leave it as it is. For tests; not stable.
    #[doc(hidden)]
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
        })
    }
}

/// A Rust type that can be copied to and from a tensor: `f32`, `bf16`, `f16`, `u32`, `i64` or `u8`.
pub trait Scalar: Copy + Send + Sync + sealed::Sealed {
    /// The matching element type.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

macro_rules! scalars {
    ($($rust:ty => $dtype:ident),+) => {$(
        impl sealed::Sealed for $rust {}
        impl Scalar for $rust {
            const DTYPE: DType = DType::$dtype;
        }
    )+};
}

scalars!(f32 => F32, bf16 => BF16, f16 => F16, u32 => U32, i64 => I64, u8 => U8);
