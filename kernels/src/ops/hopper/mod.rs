//! What Hopper's persistent kernels, attention and the matmul, need from the host.

use std::ffi::{c_int, c_uint};

use bytemuck::{Pod, Zeroable};

use crate::cuda::driver::Handle;
use crate::cuda::libraries::Library;
use crate::cuda::{Allocation, CudaStream};
use crate::{DType, Result};

/// All that a block can have, since each multiprocessor runs one.
pub(super) const SHARED_BYTES: usize = 227 << 10;
/// How much of what blocks stream can be counted on to stay in the L2 cache.
pub(super) const CACHED_BYTES: usize = 20 << 20;

/// The value of `TYPE`: PTX's name of a 16-bit type, as a string literal.
pub(super) fn ptx_type(dtype: DType) -> &'static str {
    if dtype == DType::F16 { "\"f16\"" } else { "\"bf16\"" }
}

/// So many accumulators `c` of a `wgmma`: as its text lists them, and as its operands. Inline assembly must name and
/// number each register, which C++ cannot do for any count.
pub(super) fn numbered_accumulators(count: usize) -> (String, String) {
    let numbers = Vec::from_iter((0..count).map(|number| format!("%{number}"))).join(", ");
    let operands = Vec::from_iter((0..count).step_by(4).map(|first| format!("FOUR({first})"))).join(", ");
    (format!("{{{numbers}}}"), operands)
}

/// Where blocks draw their work. Kernels leave it at zero, and those of one stream never run at once.
pub(super) fn item_counter(gpu: &CudaStream) -> Result<u64> {
    struct Counter(Allocation);
    let counter = gpu.attachment(|| {
        let counter = gpu.context().allocate(4)?;
        let stream = Handle(gpu.handle());
        // SAFETY: the four bytes were just allocated.
        gpu.context().call("zeroing", |driver| unsafe { (driver.cuMemsetD8Async)(counter.address(), 0, 4, stream) })?;
        Ok(Counter(counter))
    })?;
    Ok(counter.0.address())
}

const U8: c_int = 0;
const U16: c_int = 1;
const F32: c_int = 7;
const NOT_INTERLEAVED: c_int = 0;
const SWIZZLE_128_BYTES: c_int = 3;
const PROMOTE_256_BYTES: c_int = 3;
const FILL_WITH_ZEROS: c_int = 0;

/// A `CUtensorMap`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(super) struct TensorMap([u64; 16]);

crate::library_functions! {
    #[checked_against(cudarc::driver::sys)]
    struct TensorMaps {
        fn cuTensorMapEncodeTiled(
            *mut TensorMap, c_int, c_uint, u64, *const u64, *const u64, *const u32, *const u32, c_int, c_int, c_int, c_int
        ) -> c_int;
    }
}

/// One dimension of a tensor, beyond its columns.
#[derive(Clone, Copy)]
pub(super) struct Dimension {
    pub size: usize,
    /// In elements.
    pub stride: usize,
    /// How many of its indices one transfer covers.
    pub at_once: u32,
}

impl TensorMap {
    /// Describes `cols` columns, and further dimensions from the fastest to the slowest. The tensor moves in swizzled
    /// panels that are 128 bytes wide. What lies outside it reads as zeros, and is not written.
    ///
    /// Of `dtype` it matters only whether it is fp32 or has 8 or 16 bits.
    pub(super) fn new(gpu: &CudaStream, address: u64, dtype: DType, cols: usize, outer: &[Dimension]) -> Result<Self> {
        let encode = TensorMaps::loaded_from(Library::Driver)?.cuTensorMapEncodeTiled;

        let element = match dtype.size() {
            1 => U8,
            2 => U16,
            _ => F32,
        };
        let mut sizes = vec![cols as u64];
        let mut strides = Vec::new();
        let mut panel = vec![128 / dtype.size() as u32];
        for dimension in outer {
            sizes.push(dimension.size as u64);
            strides.push((dimension.stride * dtype.size()) as u64);
            panel.push(dimension.at_once);
        }
        let rank = sizes.len() as c_uint;
        let steps = vec![1; sizes.len()];
        let mut map = Self::zeroed();
        // SAFETY: the arrays have the lengths that the rank calls for, and the map is aligned.
        #[rustfmt::skip]
        gpu.context().call("describing a kernel's tiles", |_| unsafe {
            encode(
                &mut map, element, rank, address, sizes.as_ptr(), strides.as_ptr(), panel.as_ptr(), steps.as_ptr(),
                NOT_INTERLEAVED, SWIZZLE_128_BYTES, PROMOTE_256_BYTES, FILL_WITH_ZEROS,
            )
        })?;
        Ok(map)
    }
}

#[cfg(test)]
mod tests {
    use cudarc::driver::sys::*;

    use super::*;

    #[test]
    fn constants_match_cudarc() {
        assert_eq!(U8, CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT8 as c_int);
        assert_eq!(U16, CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_UINT16 as c_int);
        assert_eq!(F32, CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_FLOAT32 as c_int);
        assert_eq!(NOT_INTERLEAVED, CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE as c_int);
        assert_eq!(SWIZZLE_128_BYTES, CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B as c_int);
        assert_eq!(PROMOTE_256_BYTES, CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_256B as c_int);
        assert_eq!(FILL_WITH_ZEROS, CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE as c_int);
    }

    #[test]
    fn layouts_match_cudarc() {
        assert_eq!(size_of::<TensorMap>(), size_of::<CUtensorMap>());
        assert_eq!(align_of::<TensorMap>(), align_of::<CUtensorMap>());
    }
}
