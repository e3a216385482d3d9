//! The Rust types of elements.

use flatshard_base::DType;
use half::{bf16, f16};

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
