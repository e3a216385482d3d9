//! Launching this folder's CUDA kernels.

use crate::cuda::{CudaStream, KernelArg, Launch, Program};
use crate::{DType, Result, View, Write};

/// The `kernel.cu` of one folder, with `common.cuh` in front. Each of its kernels begins with `await_previous_kernel`.
pub(super) struct Source(pub(super) Program);

/// The [`Source`] beside the file that calls this, after any further headers.
macro_rules! source {
    ($name:literal $(, $header:literal)*) => {
        $crate::ops::launch::Source($crate::cuda::Program::new(
            $name,
            concat!(include_str!("../common.cuh"), $(include_str!($header),)* "#line 1\n", include_str!("kernel.cu")),
        ).starts_early())
    };
}
pub(super) use source;

impl Source {
    /// The kernel `entry`, with `T` standing for `dtype`.
    pub(super) fn kernel(&self, entry: &'static str, dtype: DType) -> Kernel {
        Kernel { program: self.0.clone().define_type("T", dtype), entry, shared_bytes: 0 }
    }
}

pub(super) struct Kernel {
    pub(super) program: Program,
    entry: &'static str,
    shared_bytes: usize,
}

impl Kernel {
    /// Lets `U` stand for `dtype`.
    pub(super) fn second_type(self, dtype: DType) -> Self {
        Self { program: self.program.define_type("U", dtype), ..self }
    }

    pub(super) fn define(self, name: &str, value: impl std::fmt::Display) -> Self {
        Self { program: self.program.define(name, value), ..self }
    }

    /// Leaves out the code for ragged and unaligned packs, if groups of `width` columns in these views have none. It
    /// must be given every view that the kernel loads or stores in packs.
    pub(super) fn whole_packs<'a>(self, width: usize, views: impl IntoIterator<Item = Option<View<'a>>>) -> Self {
        let aligned = |view: View| (view.address() as usize | (view.stride() * view.dtype().size())).is_multiple_of(16);
        let whole = width.is_multiple_of(8) && views.into_iter().flatten().all(aligned);
        self.define("WHOLE_PACKS", u8::from(whole))
    }

    pub(super) fn shared_bytes(self, shared_bytes: usize) -> Self {
        Self { shared_bytes, ..self }
    }

    /// Launches one thread for each `pack` elements of `view`, as `ThreadCoord` in common.cuh expects.
    pub(super) fn over(&self, cuda: &CudaStream, view: View, pack: usize, args: &[&dyn KernelArg]) -> Result<()> {
        self.launch(cuda, [(view.rows() * view.cols().div_ceil(pack)).div_ceil(256), 1], 256, args)
    }

    /// Launches one block of whole warps for each row of `view`.
    pub(super) fn for_each_row(&self, cuda: &CudaStream, view: View, args: &[&dyn KernelArg]) -> Result<()> {
        let threads = view.cols().div_ceil(16).next_multiple_of(32).clamp(32, 512);
        self.launch(cuda, [view.rows(), 1], threads, args)
    }

    /// The arguments must be the kernel's, and come from views that have passed the operation's checks.
    pub(super) fn launch(
        &self,
        cuda: &CudaStream,
        [x, y]: [usize; 2],
        threads: usize,
        args: &[&dyn KernelArg],
    ) -> Result<()> {
        let launch = Launch { grid: [x, y, 1], shared_bytes: self.shared_bytes, ..Launch::new(x, threads as u32) };
        // SAFETY: only the operations of this folder call this, after checking that each view has the device, type and
        // shape that the kernel is told. The kernels check indices that they read from memory.
        unsafe { cuda.launch(&self.program, self.entry, launch, args) }
    }
}

/// The same as `Matrix` in common.cuh.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
pub(super) struct Matrix {
    pub(super) data: u64,
    pub(super) stride: usize,
}

impl Matrix {
    pub(super) fn of<'a>(view: impl Into<Option<View<'a>>>) -> Self {
        let view = view.into();
        Self { data: address(view), stride: view.map_or(0, View::stride) }
    }
}

/// A pointer argument, null if there is no view.
pub(super) fn address<'a>(view: impl Into<Option<View<'a>>>) -> u64 {
    view.into().map_or(0, View::address)
}

/// A [`Write`] as a kernel's `add` argument.
pub(super) fn adds(write: Write) -> u32 {
    u32::from(write == Write::Add)
}

#[cfg(test)]
mod tests {
    use super::super::norm::cuda::Block;
    use super::super::*;
    use crate::DType::{BF16, F16, F32};

    #[test]
    fn every_kernel_first_awaits_the_one_before_it() {
        let folders = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/src/ops")).unwrap();
        let sources =
            folders.filter_map(|folder| std::fs::read_to_string(folder.unwrap().path().join("kernel.cu")).ok());
        let sources = Vec::from_iter(sources);
        assert!(sources.len() > 10);
        for kernel in sources.iter().flat_map(|source| source.split("__global__").skip(1)) {
            let (signature, body) = kernel.split_once('{').unwrap();
            assert!(body.trim_start().starts_with("await_previous_kernel();"), "{signature}");
        }
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_every_kernel() {
        let plain = [
            &arithmetic::SOURCE,
            &cross_entropy::SOURCE,
            &dropout::SOURCE,
            &fill::SOURCE,
            &fp8::SOURCE,
            &permute::SOURCE,
            &pooling::SOURCE,
            &rope::SOURCE,
            &routing::SOURCE,
            &sample::SOURCE,
            &sharded::SOURCE,
            &squared_error::SOURCE,
            &sum::SOURCE,
            &vocab_shard::SOURCE,
        ];
        let mixed = [
            &bias::SOURCE,
            &blocks::SOURCE,
            &convert::SOURCE,
            &embedding::SOURCE,
            &optimizer::SOURCE,
            &softmax::SOURCE,
        ];
        // These are only ever launched with one type.
        let mut kernels = vec![
            exact_sum::SOURCE.kernel("", F32),
            linear_cross_entropy::SOURCE.kernel("", BF16),
            newton_schulz::SOURCE.kernel("", BF16),
            pad::SOURCE.kernel("", F32),
        ];
        let types = [(BF16, BF16), (F32, F16), (F16, F32)];
        for (dtype, other) in types {
            kernels.extend(plain.map(|source| source.kernel("", dtype)));
            kernels.extend(mixed.map(|source| source.kernel("", dtype).second_type(other)));
        }
        // The widths choose how threads share a row, which is the same code for every type.
        let norms = [(768, true), (128, false), (1, true), (8200, false)];
        for ((width, is_layer_norm), (dtype, other)) in norms.into_iter().zip(types.into_iter().cycle()) {
            let norm = Block::new(width).kernel("", dtype, other, is_layer_norm);
            kernels.push(norm.define("WHOLE_ROWS", u8::from(is_layer_norm)).define("HEADS", 1).whole_packs(width, []));
        }
        let with_rope = Block::new(128).kernel("", BF16, BF16, false).define("WHOLE_ROWS", 0).define("ROPE", 1);
        kernels.push(with_rope.define("ZERO_CENTERED", 1).define("HEADS", 4).whole_packs(128, []));
        kernels.push(cached_attention::plain(F32, 19));
        kernels.extend(
            [(BF16, 64, 1), (F16, 200, 4)]
                .map(|(dtype, size, warps)| cached_attention::on_tensor_cores(dtype, size, warps)),
        );
        for (kind, dtype) in Activation::ALL.into_iter().zip([BF16, F32, F16].into_iter().cycle()) {
            kernels.push(kind.kernel("", dtype));
        }
        crate::test_support::assert_compile(kernels.into_iter().map(|kernel| kernel.program));
    }
}
