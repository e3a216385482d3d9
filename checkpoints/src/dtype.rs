//! Counting elements, and widening them to `f32`.

pub(crate) use flatshard_base::DType;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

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
