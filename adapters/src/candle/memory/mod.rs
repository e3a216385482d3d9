//! Memory that crosses between the engine and candle: weights lent to variables, and tensors read as views.
//!
//! Between visits a variable is vacant: it keeps its shape and type, and its storage is an empty one of a type that
//! candle cannot compute with. So a stray use is an error. With an empty storage of the right type it would be a read
//! out of bounds, since candle's kernels trust the shape.

mod cpu;
#[cfg(feature = "cuda")]
mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "no_cuda.rs"]
mod cuda;
mod error;

use candle_core::backend::BackendDevice;
use candle_core::op::BackpropOp;
use candle_core::{Shape, Storage, Tensor};
use flatshard_collectives::World;
use flatshard_fsdp::Unit;
use flatshard_kernels::{DType, Device, Error, Result, Stream, View, ensure};

use self::error::VACANT;
pub(super) use self::error::explain;
use super::param::Param;

pub(super) fn check_device(device: &candle_core::Device) -> Result<()> {
    ensure!(!device.is_metal(), "flatshard has no Metal backend: use candle's CPU device");
    if device.is_cuda() { cuda::check_built() } else { Ok(()) }
}

/// A variable of any size that takes no memory.
pub(super) fn vacant_variable(
    shape: Shape,
    dtype: candle_core::DType,
    device: &candle_core::Device,
) -> candle_core::Result<Tensor> {
    // The tensor takes its type from its first storage.
    let one = Shape::from(1);
    let storage = match device {
        candle_core::Device::Cpu => Storage::Cpu(candle_core::cpu_backend::CpuDevice.zeros_impl(&one, dtype)?),
        candle_core::Device::Cuda(gpu) => Storage::Cuda(gpu.zeros_impl(&one, dtype)?),
        candle_core::Device::Metal(_) => candle_core::bail!("flatshard has no Metal backend"),
    };
    let variable = Tensor::from_storage(storage, shape, BackpropOp::none(), true);
    if device.is_cuda() { cuda::vacate(&variable) } else { cpu::vacate(&variable) }?;
    Ok(variable)
}

/// One device, as candle and as the engine know it. On a GPU they share one stream, which orders all their work.
pub(super) struct DevicePair {
    candle: candle_core::Device,
    engine: Device,
}

impl DevicePair {
    pub(super) fn new(device: &candle_core::Device, world: &World) -> Result<Self> {
        let engine = match device {
            candle_core::Device::Cuda(gpu) => cuda::engine_device(gpu)?,
            _ => {
                let cores = std::thread::available_parallelism().map_or(1, usize::from);
                Device::cpu_with_threads(cores / world.local_size())
            }
        };
        Ok(Self { candle: device.clone(), engine })
    }

    pub(super) fn device(&self) -> &Device {
        &self.engine
    }

    /// Gives the variables their gathered weights until the result is dropped, which must be within the visit.
    pub(super) fn lend<'v>(
        &self,
        visit: &'v Unit<'_>,
        params: impl Iterator<Item = &'v Param>,
    ) -> Result<LentWeights<'v>> {
        self.check_stream(visit.stream())?;
        let mut lent = LentWeights { copies: Vec::new(), shares: Vec::new() };
        for Param { name, tensor, id, .. } in params {
            let weight = visit.weight(*id)?;
            let fits = weight.len() == tensor.elem_count() && weight.dtype() == engine_dtype(tensor)?;
            ensure!(
                fits,
                "the model has {name} as {:?} {:?}, and the engine as {weight:?}",
                tensor.dtype(),
                tensor.shape()
            );
            if self.engine.is_cuda() {
                lent.shares.push(cuda::share(tensor, weight)?);
            } else {
                lent.copies.push(cpu::copy(visit.stream(), tensor, weight)?);
            }
        }
        Ok(lent)
    }

    /// Lets `work` queue operations that read the tensors in place, as matrices whose columns are the last dimension.
    pub(super) fn with_views<const N: usize>(
        &self,
        stream: &Stream,
        tensors: [&Tensor; N],
        work: impl FnOnce([View<'_>; N]) -> Result<()>,
    ) -> Result<()> {
        self.check_stream(stream)?;
        let tensors = tensors.iter().map(|tensor| tensor.detach().contiguous().map_err(explain));
        let tensors = tensors.collect::<Result<Vec<_>>>()?;
        let locked: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
        let mut matrices = Vec::new();
        for (tensor, (storage, layout)) in tensors.iter().zip(&locked) {
            let dtype = engine_dtype(tensor)?;
            let place = tensor.device();
            ensure!(place.same_device(&self.candle), "a tensor is on {place:?}, and the model on {:?}", self.candle);
            let start = match &**storage {
                Storage::Cpu(storage) => cpu::address(storage),
                Storage::Cuda(storage) => cuda::address(storage),
                Storage::Metal(_) => None,
            };
            let start = start.ok_or_else(|| explain(candle_core::Error::msg(VACANT)))?;
            let (&cols, leading) = tensor.dims().split_last().unwrap_or((&1, &[]));
            let address = start + (layout.start_offset() * dtype.size()) as u64;
            // SAFETY: a contiguous tensor has that many elements there. On a CPU it stays locked until the wait below.
            // On a GPU candle writes and frees it only in the order of the same stream.
            matrices.push(unsafe { self.engine.borrow_tensor(address, dtype, leading.iter().product(), cols) });
        }
        let _wait = (!self.engine.is_cuda()).then(|| WaitOnDrop(stream));
        work(std::array::from_fn(|index| matrices[index].view().read_only()))
    }

    /// `engine_mut` lets safe code swap in an engine of another device, whose addresses would mean nothing to candle.
    fn check_stream(&self, stream: &Stream) -> Result<()> {
        ensure!(stream.cuda_handle() == self.engine.stream().cuda_handle(), "the engine is not this model's");
        Ok(())
    }
}

/// Weights that variables hold for the length of a visit.
pub(super) struct LentWeights<'v> {
    copies: Vec<cpu::Copied<'v>>,
    shares: Vec<cuda::Shared<'v>>,
}

struct WaitOnDrop<'a>(&'a Stream);

impl Drop for WaitOnDrop<'_> {
    fn drop(&mut self) {
        // A failure stays with the device, and the next wait returns it.
        let _ = self.0.synchronize();
    }
}

fn engine_dtype(tensor: &Tensor) -> Result<DType> {
    match tensor.dtype() {
        candle_core::DType::F32 => Ok(DType::F32),
        candle_core::DType::BF16 => Ok(DType::BF16),
        candle_core::DType::F16 => Ok(DType::F16),
        other => Err(Error::invalid(format_args!("flatshard computes in F32, BF16 and F16, not in {other:?}"))),
    }
}
