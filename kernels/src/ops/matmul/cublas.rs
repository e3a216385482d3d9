//! Matrix products through cuBLASLt.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::from_ref;

use parking_lot::Mutex;

use crate::cuda::driver::Handle;
use crate::cuda::libraries::Library;
use crate::cuda::{Allocation, CudaStream};
use crate::{DType, Error, ErrorKind, Operand, Result, View, Write};

/// The GPU memory that cuBLASLt is given for each stream that multiplies matrices. No device counts it.
const WORKSPACE_BYTES: usize = 32 << 20;

const COMPUTE_32F: c_int = 68;
const ALLOCATION_FAILED: c_int = 3;
const TRANSPOSE: [c_int; 2] = [3, 4];
const SCALE_POINTER: [c_int; 2] = [17, 18];
const MAX_WORKSPACE_BYTES: c_int = 1;
const REDUCTION_SCHEME_MASK: c_int = 3;
const MIN_ALIGNMENT: [c_int; 4] = [5, 6, 7, 8];
/// A split sum may be finished only in fp32 and in a fixed order, not in the output's type or by atomics.
const REDUCE_IN_COMPUTE_TYPE: u32 = 2;

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Default)]
struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    state: c_int,
    waves: f32,
    reserved: [c_int; 4],
}

crate::library_functions! {
    #[checked_against(cudarc::cublaslt::sys)]
    struct CublasLt {
        fn cublasLtCreate(*mut Handle) -> c_int;
        fn cublasLtDestroy(Handle) -> c_int;
        fn cublasLtGetStatusString(c_int) -> *const c_char;
        fn cublasLtMatmulDescCreate(*mut Handle, c_int, c_int) -> c_int;
        fn cublasLtMatmulDescDestroy(Handle) -> c_int;
        fn cublasLtMatmulDescSetAttribute(Handle, c_int, *const c_void, usize) -> c_int;
        fn cublasLtMatrixLayoutCreate(*mut Handle, c_int, u64, u64, i64) -> c_int;
        fn cublasLtMatrixLayoutDestroy(Handle) -> c_int;
        fn cublasLtMatmulPreferenceCreate(*mut Handle) -> c_int;
        fn cublasLtMatmulPreferenceDestroy(Handle) -> c_int;
        fn cublasLtMatmulPreferenceSetAttribute(Handle, c_int, *const c_void, usize) -> c_int;
        fn cublasLtMatmulAlgoGetHeuristic(
            Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int
        ) -> c_int;
        fn cublasLtMatmul(
            Handle, Handle, *const f32, u64, Handle, u64, Handle, *const f32, u64, Handle, u64, Handle,
            *const [u64; 8], u64, usize, *mut c_void
        ) -> c_int;
    }
}

type Setter = unsafe extern "C" fn(Handle, c_int, *const c_void, usize) -> c_int;

impl CublasLt {
    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it returns a static C string for any status.
        let text = unsafe { CStr::from_ptr((self.cublasLtGetStatusString)(status)) }.to_string_lossy();
        let kind = if status == ALLOCATION_FAILED { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Err(Error::new(kind, format_args!("cuBLASLt failed: {text} (status {status})")))
    }

    fn create(
        &self,
        make: impl FnOnce(*mut Handle) -> c_int,
        destroy: unsafe extern "C" fn(Handle) -> c_int,
    ) -> Result<Object> {
        let mut handle = Handle::NULL;
        self.check(make(&mut handle)).map(|()| Object { handle, destroy })
    }

    /// # Safety
    /// `setter` must be that of the object's kind.
    unsafe fn set<T: Copy>(&self, setter: Setter, object: &Object, attribute: c_int, value: T) -> Result<()> {
        // SAFETY: the library copies the value, and refuses one of the wrong size.
        self.check(unsafe { setter(object.handle, attribute, from_ref(&value).cast(), size_of::<T>()) })
    }
}

/// One of the library's objects, destroyed on drop.
struct Object {
    handle: Handle,
    destroy: unsafe extern "C" fn(Handle) -> c_int,
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: `destroy` is that of the object's kind, and queued products do not refer to the object.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// A row-major view, which cuBLASLt reads as its column-major transpose.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Layout {
    dtype: DType,
    rows: usize,
    cols: usize,
    stride: usize,
    /// Capped at what the fastest kernels need, so that a bucket's place in memory does not change the algorithm.
    alignment: u32,
}

impl Layout {
    fn of(view: View) -> Self {
        let alignment = 1 << view.address().trailing_zeros().min(4);
        Self { dtype: view.dtype(), rows: view.rows(), cols: view.cols(), stride: view.stride(), alignment }
    }

    fn describe(self, lt: &CublasLt) -> Result<Object> {
        let dtype = data_type(self.dtype);
        let rows = self.cols as u64;
        let cols = self.rows as u64;
        let stride = self.stride as i64;
        // SAFETY: the pointer is to a live handle.
        let make = |made| unsafe { (lt.cublasLtMatrixLayoutCreate)(made, dtype, rows, cols, stride) };
        lt.create(make, lt.cublasLtMatrixLayoutDestroy)
    }
}

/// A `cublasOperation_t`.
fn transposition(transposed: bool) -> c_int {
    c_int::from(transposed)
}

/// A `cudaDataType_t`.
fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => 2,
        DType::BF16 => 14,
        DType::F8E4M3 => 28,
        _ => 0,
    }
}

/// All that decides the algorithm, in cuBLASLt's order of operands.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Problem {
    layouts: [Layout; 3],
    transposed: [bool; 2],
}

struct Plan {
    operation: Object,
    layouts: [Object; 3],
    algorithm: [u64; 8],
}

impl Plan {
    /// Takes the heuristic's first choice. Timing the candidates would make the result's bits depend on chance.
    fn new(lt: &CublasLt, library: &Object, problem: Problem, scales: Scales) -> Result<Self> {
        let [a, b, out] = problem.layouts;
        let layouts = [a.describe(lt)?, b.describe(lt)?, out.describe(lt)?];
        let operation = describe_matmul(lt, problem.transposed)?;
        set_scales(lt, &operation, scales)?;
        let preference = preference_for(lt, problem.layouts)?;
        let [a, b, out] = layouts.each_ref().map(|layout| layout.handle);
        let mut best = Heuristic::default();
        let mut found = 0;
        let search = lt.cublasLtMatmulAlgoGetHeuristic;
        // SAFETY: each handle is of its own kind of object, and the pointers are to live values.
        lt.check(unsafe {
            search(library.handle, operation.handle, a, b, out, out, preference.handle, 1, &mut best, &mut found)
        })?;
        if found == 0 {
            return Err(Error::new(ErrorKind::Device, "cuBLASLt has no algorithm for it; try a newer cuBLAS"));
        }
        Ok(Self { operation, layouts, algorithm: best.algorithm })
    }
}

fn describe_matmul(lt: &CublasLt, transposed: [bool; 2]) -> Result<Object> {
    // SAFETY: the pointer is to a live handle.
    let make = |made| unsafe { (lt.cublasLtMatmulDescCreate)(made, COMPUTE_32F, data_type(DType::F32)) };
    let operation = lt.create(make, lt.cublasLtMatmulDescDestroy)?;
    for (attribute, transposed) in TRANSPOSE.into_iter().zip(transposed) {
        // SAFETY: the object describes a matmul.
        unsafe { lt.set(lt.cublasLtMatmulDescSetAttribute, &operation, attribute, transposition(transposed)) }?;
    }
    Ok(operation)
}

/// What the heuristic may choose from.
fn preference_for(lt: &CublasLt, [a, b, out]: [Layout; 3]) -> Result<Object> {
    // SAFETY: the pointer is to a live handle.
    let make = |made| unsafe { (lt.cublasLtMatmulPreferenceCreate)(made) };
    let preference = lt.create(make, lt.cublasLtMatmulPreferenceDestroy)?;
    let setter = lt.cublasLtMatmulPreferenceSetAttribute;
    // SAFETY: the object is a preference.
    unsafe {
        lt.set(setter, &preference, MAX_WORKSPACE_BYTES, WORKSPACE_BYTES as u64)?;
        lt.set(setter, &preference, REDUCTION_SCHEME_MASK, REDUCE_IN_COMPUTE_TYPE)?;
        for (attribute, layout) in MIN_ALIGNMENT.into_iter().zip([a, b, out, out]) {
            lt.set(setter, &preference, attribute, layout.alignment)?;
        }
    }
    Ok(preference)
}

/// The addresses of FP8 operands' scales.
type Scales = [Option<u64>; 2];

fn set_scales(lt: &CublasLt, operation: &Object, scales: Scales) -> Result<()> {
    for (attribute, scale) in SCALE_POINTER.into_iter().zip(scales) {
        if let Some(scale) = scale {
            // SAFETY: the object describes a matmul.
            unsafe { lt.set(lt.cublasLtMatmulDescSetAttribute, operation, attribute, scale) }?;
        }
    }
    Ok(())
}

/// Kept for each stream, since products on different streams run at once and cannot share a workspace.
struct State {
    plans: Mutex<HashMap<Problem, Plan>>,
    library: Object,
    workspace: Allocation,
}

pub(super) fn matmul(cuda: &CudaStream, a: Operand, b: Operand, out: View, write: Write) -> Result<()> {
    let lt = CublasLt::loaded_from(Library::CublasLt)?;
    if cuda.context().is_stand_in() {
        return Ok(());
    }
    cuda.context().enter()?;
    let state = cuda.attachment(|| {
        // SAFETY: the pointer is to a live handle.
        let library = lt.create(|made| unsafe { (lt.cublasLtCreate)(made) }, lt.cublasLtDestroy)?;
        Ok(State { plans: Mutex::default(), library, workspace: cuda.context().allocate(WORKSPACE_BYTES)? })
    })?;
    let in_context =
        |error: Error| error.context(format_args!("multiplying {:?} by {:?} into {out:?}", a.view, b.view));

    // In column-major terms this is outᵀ = bᵀ·aᵀ.
    let problem = Problem { layouts: [b.view, a.view, out].map(Layout::of), transposed: [b.transposed, a.transposed] };
    let scales = [b.scale, a.scale].map(|scale| scale.map(View::address));
    let mut plans = state.plans.lock();
    let plan = match plans.entry(problem) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => new.insert(Plan::new(lt, &state.library, problem, scales).map_err(in_context)?),
    };
    set_scales(lt, &plan.operation, scales)?;
    let [b_layout, a_layout, out_layout] = plan.layouts.each_ref().map(|layout| layout.handle);
    let beta = if write == Write::Add { 1.0 } else { 0.0 };
    // SAFETY: the layouts describe these views, which are on this stream's GPU, and the workspace has the stated size.
    #[rustfmt::skip]
    let status = unsafe {
        (lt.cublasLtMatmul)(
            state.library.handle, plan.operation.handle,
            &1.0, b.view.address(), b_layout, a.view.address(), a_layout,
            &beta, out.address(), out_layout, out.address(), out_layout,
            &plan.algorithm, state.workspace.address(), WORKSPACE_BYTES, cuda.handle(),
        )
    };
    lt.check(status).map_err(in_context)
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::cublas::sys::cublasOperation_t;
    use cudarc::cublaslt::sys::cublasLtMatmulDescAttributes_t::*;
    use cudarc::cublaslt::sys::cublasLtMatmulPreferenceAttributes_t::*;
    use cudarc::cublaslt::sys::*;

    use super::*;

    #[test]
    fn constants_match_cudarc() {
        assert_eq!(COMPUTE_32F, cublasComputeType_t::CUBLAS_COMPUTE_32F as c_int);
        assert_eq!(ALLOCATION_FAILED, cublasStatus_t::CUBLAS_STATUS_ALLOC_FAILED as c_int);
        assert_eq!(TRANSPOSE[0], CUBLASLT_MATMUL_DESC_TRANSA as c_int);
        assert_eq!(TRANSPOSE[1], CUBLASLT_MATMUL_DESC_TRANSB as c_int);
        assert_eq!(SCALE_POINTER[0], CUBLASLT_MATMUL_DESC_A_SCALE_POINTER as c_int);
        assert_eq!(SCALE_POINTER[1], CUBLASLT_MATMUL_DESC_B_SCALE_POINTER as c_int);
        assert_eq!(MAX_WORKSPACE_BYTES, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES as c_int);
        assert_eq!(REDUCTION_SCHEME_MASK, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK as c_int);
        assert_eq!(MIN_ALIGNMENT[0], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES as c_int);
        assert_eq!(MIN_ALIGNMENT[1], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES as c_int);
        assert_eq!(MIN_ALIGNMENT[2], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES as c_int);
        assert_eq!(MIN_ALIGNMENT[3], CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES as c_int);
        assert_eq!(REDUCE_IN_COMPUTE_TYPE, cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32);

        assert_eq!(transposition(false), cublasOperation_t::CUBLAS_OP_N as c_int);
        assert_eq!(transposition(true), cublasOperation_t::CUBLAS_OP_T as c_int);
        assert_eq!(data_type(DType::F32), cudaDataType_t::CUDA_R_32F as c_int);
        assert_eq!(data_type(DType::F16), cudaDataType_t::CUDA_R_16F as c_int);
        assert_eq!(data_type(DType::BF16), cudaDataType_t::CUDA_R_16BF as c_int);
        assert_eq!(data_type(DType::F8E4M3), cudaDataType_t::CUDA_R_8F_E4M3 as c_int);
    }

    #[test]
    fn layouts_match_cudarc() {
        type Theirs = cublasLtMatmulHeuristicResult_t;
        assert_eq!(size_of::<Heuristic>(), size_of::<Theirs>());
        assert_eq!(align_of::<Heuristic>(), align_of::<Theirs>());
        assert_eq!(offset_of!(Heuristic, algorithm), offset_of!(Theirs, algo));
        assert_eq!(offset_of!(Heuristic, workspace_bytes), offset_of!(Theirs, workspaceSize));
        assert_eq!(offset_of!(Heuristic, state), offset_of!(Theirs, state));
        assert_eq!(offset_of!(Heuristic, waves), offset_of!(Theirs, wavesCount));
        assert_eq!(offset_of!(Heuristic, reserved), offset_of!(Theirs, reserved));
    }
}
