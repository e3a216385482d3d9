//! On a CPU candle's storage is a `Vec`, which cannot borrow. So a visit copies its unit's weights.

use std::cell::Cell;

use candle_core::{CpuStorage, InplaceOp1, Layout, Tensor};
use flatshard_kernels::{DType, Result, Stream, View};

use super::error::explain;

/// A variable that holds a copy of its weights, until this is dropped.
pub(super) struct Copied<'v>(&'v Tensor);

pub(super) fn copy<'v>(stream: &Stream, variable: &'v Tensor, weight: View<'_>) -> Result<Copied<'v>> {
    let values = match weight.dtype() {
        DType::BF16 => CpuStorage::BF16(stream.read(weight)?),
        DType::F16 => CpuStorage::F16(stream.read(weight)?),
        _ => CpuStorage::F32(stream.read(weight)?),
    };
    variable.inplace_op1(&Swap(Cell::new(values))).map_err(explain)?;
    Ok(Copied(variable))
}

impl Drop for Copied<'_> {
    fn drop(&mut self) {
        // It cannot fail on a CPU tensor.
        let _ = vacate(self.0);
    }
}

pub(super) fn vacate(variable: &Tensor) -> candle_core::Result<()> {
    variable.inplace_op1(&Swap(Cell::new(vacancy())))
}

/// Where the elements start, if they are floats that the engine knows.
pub(super) fn address(storage: &CpuStorage) -> Option<u64> {
    let start: *const u8 = match storage {
        CpuStorage::F32(values) => values.as_ptr().cast(),
        CpuStorage::BF16(values) => values.as_ptr().cast(),
        CpuStorage::F16(values) => values.as_ptr().cast(),
        _ => return None,
    };
    Some(start.expose_provenance() as u64)
}

fn vacancy() -> CpuStorage {
    CpuStorage::F6E3M2(Vec::new())
}

/// Replaces a tensor's storage, for all views of it at once.
struct Swap(Cell<CpuStorage>);

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "flatshard-swap"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        *storage = self.0.replace(vacancy());
        Ok(())
    }
}
