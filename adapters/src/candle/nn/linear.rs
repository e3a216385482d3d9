//! The linear layer with a fused weight gradient.

use candle_core::backend::BackendStorage;
use candle_core::{CpuStorage, CudaStorage, CustomOp2, DType, Layout, Module, Result, Shape, Tensor, bail};
use candle_nn::VarBuilder;

use super::ops::{matmul, widen};
use crate::candle::products;

/// `y = x · Wᵀ + b`. If `W` is a sharded parameter, its gradient is never a candle tensor: the engine's matmul adds it
/// to `main_grad`, in fp32.
#[derive(Clone, Debug)]
pub struct Linear(candle_nn::Linear);

impl Linear {
    /// From a weight of the shape `[out, in]`, such as an embedding's for a tied head.
    pub fn new(weight: Tensor, bias: Option<Tensor>) -> Self {
        Self(candle_nn::Linear::new(weight, bias))
    }

    /// The weight.
    pub fn weight(&self) -> &Tensor {
        self.0.weight()
    }

    /// The bias.
    pub fn bias(&self) -> Option<&Tensor> {
        self.0.bias()
    }
}

impl Module for Linear {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (outputs, inputs) = self.weight().dims2()?;
        let Some((_, leading)) = x.dims().split_last().filter(|(last, _)| **last == inputs) else {
            bail!("a linear layer with {inputs} inputs cannot take the shape {:?}", x.shape())
        };
        if x.dtype() != self.weight().dtype() {
            bail!("a linear layer in {:?} cannot take {:?}: convert with `to_dtype`", self.weight().dtype(), x.dtype())
        }
        let rows = x.reshape((leading.iter().product::<usize>(), inputs))?;
        // candle's kernels cannot take empty matrices, which only `Tensor::matmul` keeps from them.
        let y = match rows.elem_count() * outputs {
            0 => matmul(&rows, &self.weight().t()?)?,
            _ if x.device().is_metal() => return self.0.forward(x),
            _ => rows.apply_op2(self.weight(), Multiply)?,
        };
        let y = y.reshape([leading, &[outputs]].concat())?;
        match self.bias() {
            // candle sums a broadcast's gradient in its own type, and a 16-bit sum stops growing after a few hundred rows.
            Some(bias) => widen(&y)?.broadcast_add(&widen(bias)?)?.to_dtype(y.dtype()),
            None => Ok(y),
        }
    }
}

/// A layer with `weight` and `bias`, which start as candle's do.
pub fn linear(in_dim: usize, out_dim: usize, vb: VarBuilder<'_>) -> Result<Linear> {
    linear_b(in_dim, out_dim, true, vb)
}

/// A layer with only `weight`.
pub fn linear_no_bias(in_dim: usize, out_dim: usize, vb: VarBuilder<'_>) -> Result<Linear> {
    linear_b(in_dim, out_dim, false, vb)
}

/// A layer with or without a bias.
pub fn linear_b(in_dim: usize, out_dim: usize, bias: bool, vb: VarBuilder<'_>) -> Result<Linear> {
    candle_nn::linear_b(in_dim, out_dim, bias, vb).map(Linear)
}

/// `x · Wᵀ` of two matrices.
struct Multiply;

fn multiply<S: BackendStorage>(x: &S, x_layout: &Layout, w: &S, w_layout: &Layout) -> Result<(S, Shape)> {
    let (rows, inputs) = x_layout.shape().dims2()?;
    let outputs = w_layout.dim(0)?;
    let y = x.matmul(w, (1, rows, outputs, inputs), x_layout, &w_layout.transpose(0, 1)?)?;
    Ok((y, (rows, outputs).into()))
}

impl CustomOp2 for Multiply {
    fn name(&self) -> &'static str {
        "flatshard-linear"
    }

    fn cpu_fwd(&self, x: &CpuStorage, x_at: &Layout, w: &CpuStorage, w_at: &Layout) -> Result<(CpuStorage, Shape)> {
        if x.dtype() != DType::BF16 {
            return multiply(x, x_at, w, w_at);
        }
        // candle has no bf16 matmul on a CPU.
        let x = x.to_dtype(x_at, DType::F32)?;
        let w = w.to_dtype(w_at, DType::F32)?;
        let (y, shape) = multiply(&x, &Layout::contiguous(x_at.shape()), &w, &Layout::contiguous(w_at.shape()))?;
        Ok((y.to_dtype(&Layout::contiguous(&shape), DType::BF16)?, shape))
    }

    fn cuda_fwd(&self, x: &CudaStorage, x_at: &Layout, w: &CudaStorage, w_at: &Layout) -> Result<(CudaStorage, Shape)> {
        multiply(x, x_at, w, w_at)
    }

    fn bwd(&self, x: &Tensor, w: &Tensor, _: &Tensor, dy: &Tensor) -> Result<(Option<Tensor>, Option<Tensor>)> {
        let dy = dy.contiguous()?;
        let dx = x.track_op().then(|| matmul(&dy, &w.detach())).transpose()?;
        let wanted = w.track_op() && !products::offer(w, &dy, x);
        Ok((dx, wanted.then(|| matmul(&dy.t()?, &x.detach())).transpose()?))
    }
}
