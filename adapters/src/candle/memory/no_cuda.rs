//! Without the feature for it, a CUDA tensor is refused.

use candle_core::{CudaDevice, CudaStorage, Tensor};
use flatshard_kernels::{Device, Error, Result, View};

pub(super) type Shared<'v> = &'v std::convert::Infallible;

fn refusal() -> Error {
    Error::invalid("a candle model on a CUDA device needs flatshard's feature `candle-cuda`: turn it on")
}

pub(super) fn check_built() -> Result<()> {
    Err(refusal())
}

pub(super) fn engine_device(_: &CudaDevice) -> Result<Device> {
    Err(refusal())
}

pub(super) fn share<'v>(_: &'v Tensor, _: View<'v>) -> Result<Shared<'v>> {
    Err(refusal())
}

pub(super) fn vacate(_: &Tensor) -> candle_core::Result<()> {
    Err(candle_core::Error::wrap(refusal()))
}

pub(super) fn address(_: &CudaStorage) -> Option<u64> {
    None
}
