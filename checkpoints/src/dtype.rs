//! Element types, and conversions between the floating-point ones.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// The type of a tensor's elements, spelt in files as safetensors spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum DType {
    F64,
    F32,
    F16,
    BF16,
    #[serde(rename = "F8_E4M3")]
    F8E4M3,
    #[serde(rename = "F8_E5M2")]
    F8E5M2,
    #[serde(rename = "F8_E8M0")]
    F8E8M0,
    I64,
    I32,
    I16,
    I8,
    U64,
    U32,
    U16,
    U8,
    #[serde(rename = "BOOL")]
    Bool,
}

impl DType {
    /// The bytes of one element.
    pub fn size(self) -> u64 {
        match self {
            Self::F64 | Self::I64 | Self::U64 => 8,
            Self::F32 | Self::I32 | Self::U32 => 4,
            Self::F16 | Self::BF16 | Self::I16 | Self::U16 => 2,
            Self::F8E4M3 | Self::F8E5M2 | Self::F8E8M0 | Self::I8 | Self::U8 | Self::Bool => 1,
        }
    }

    /// Whether every value of this type is an `f32` too, so that it can be read as one.
    pub fn widens_to_f32(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// The elements of a shape, unless they overflow.
pub(crate) fn elements(shape: &[u64]) -> Option<u64> {
    shape.iter().try_fold(1u64, |product, &side| product.checked_mul(side))
}

/// How many 16-bit elements are widened at a time, which bounds the memory that a read needs.
const WIDEN_ELEMENTS: usize = 1 << 19;

/// Fills `out` from `read(first element, bytes)`, which gives elements of a `dtype` that widens to `f32`.
pub(crate) fn read_widened<E>(
    dtype: DType,
    out: &mut [f32],
    mut read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
) -> Result<(), E> {
    if dtype == DType::F32 {
        return read(0, bytemuck::cast_slice_mut(out));
    }
    let mut narrow = vec![0u16; out.len().min(WIDEN_ELEMENTS)];
    for (index, out) in out.chunks_mut(WIDEN_ELEMENTS).enumerate() {
        let narrow = &mut narrow[..out.len()];
        read((index * WIDEN_ELEMENTS) as u64, bytemuck::cast_slice_mut(narrow))?;
        match dtype {
            DType::F16 => bytemuck::cast_slice::<u16, f16>(narrow).convert_to_f32_slice(out),
            _ => bytemuck::cast_slice::<u16, bf16>(narrow).convert_to_f32_slice(out),
        }
    }
    Ok(())
}
