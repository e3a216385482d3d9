//! Functions of `candle_nn::ops`, with gradients. They take 16-bit inputs through fp32.

use candle_core::{D, DType, Result, Tensor, bail};

/// The softmax over the last dimension.
pub fn softmax_last_dim(xs: &Tensor) -> Result<Tensor> {
    let wide = widen(xs)?;
    // The shift changes neither the result nor its gradient.
    let powers = wide.broadcast_sub(&wide.detach().max_keepdim(D::Minus1)?)?.exp()?;
    powers.broadcast_div(&powers.sum_keepdim(D::Minus1)?)?.to_dtype(xs.dtype())
}

/// Root-mean-square normalisation over the last dimension, times `alpha`.
pub fn rms_norm(xs: &Tensor, alpha: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(xs, false, alpha, None, eps.into())
}

/// Layer normalisation over the last dimension, times `alpha`, plus `beta`.
pub fn layer_norm(xs: &Tensor, alpha: &Tensor, beta: &Tensor, eps: f32) -> Result<Tensor> {
    normalise(xs, true, alpha, Some(beta), eps.into())
}

/// Attention: `softmax(cap(scale · q · kᵀ) + mask) · v`. It keeps all scores in memory.
///
/// `q`, `k` and `v` are `[batch, heads, length, size]`, where `k` and `v` may have fewer heads, each shared by a run of
/// `q`'s. With `do_causal`, a query sees no later key, and the last query is at the last key's position. A
/// `softcapping` of 1 means none; any other `c` replaces each score `s` by `c · tanh(s / c)`.
pub fn sdpa(
    q: &Tensor,
    k: &Tensor,
    v: &Tensor,
    mask: Option<&Tensor>,
    do_causal: bool,
    scale: f32,
    softcapping: f32,
) -> Result<Tensor> {
    let (batch, heads, queries, size) = q.dims4()?;
    let (_, kv_heads, keys, value_size) = v.dims4()?;
    if kv_heads == 0 || heads % kv_heads != 0 || k.dims() != [batch, kv_heads, keys, size] {
        bail!("sdpa: q {:?}, k {:?} and v {:?} do not fit together", q.shape(), k.shape(), v.shape())
    }
    if do_causal && queries > keys {
        bail!("sdpa: with {queries} causal queries and {keys} keys, the first query would see nothing")
    }
    // Heads that share their keys become more rows of one matrix, so no key is repeated.
    let rows = heads / kv_heads * queries;
    let scores = matmul(&q.reshape((batch, kv_heads, rows, size))?, &k.contiguous()?.t()?)?;
    let mut scores = (widen(&scores)?.reshape((batch, heads, queries, keys))? * f64::from(scale))?;
    if softcapping != 1.0 {
        scores = ((scores / f64::from(softcapping))?.tanh()? * f64::from(softcapping))?;
    }
    if let Some(mask) = mask {
        scores = scores.broadcast_add(&mask.to_dtype(scores.dtype())?)?;
    }
    if do_causal {
        let positions = |first: usize| Tensor::arange(first as u32, keys as u32, q.device());
        let hidden = positions(0)?.unsqueeze(0)?.broadcast_gt(&positions(keys - queries)?.unsqueeze(1)?)?;
        let fill = |value: f32| Tensor::new(value, q.device())?.to_dtype(scores.dtype())?.broadcast_as(hidden.shape());
        scores = scores.broadcast_add(&hidden.where_cond(&fill(f32::NEG_INFINITY)?, &fill(0.0)?)?)?;
    }
    let weights = softmax_last_dim(&scores)?.to_dtype(v.dtype())?.reshape((batch, kv_heads, rows, keys))?;
    matmul(&weights, &v.contiguous()?)?.reshape((batch, heads, queries, value_size))
}

pub(super) fn normalise(x: &Tensor, centre: bool, weight: &Tensor, bias: Option<&Tensor>, eps: f64) -> Result<Tensor> {
    if weight.dims() != [x.dim(D::Minus1)?] {
        bail!("a norm with a weight of the shape {:?} cannot take the shape {:?}", weight.shape(), x.shape())
    }
    let mut y = widen(x)?;
    if centre {
        y = y.broadcast_sub(&y.mean_keepdim(D::Minus1)?)?;
    }
    y = y.broadcast_div(&(y.sqr()?.mean_keepdim(D::Minus1)? + eps)?.sqrt()?)?.broadcast_mul(&widen(weight)?)?;
    if let Some(bias) = bias {
        y = y.broadcast_add(&widen(bias)?)?;
    }
    y.to_dtype(x.dtype())
}

/// In fp32, unless it is at least as wide already.
pub(super) fn widen(x: &Tensor) -> Result<Tensor> {
    x.to_dtype(if matches!(x.dtype(), DType::BF16 | DType::F16) { DType::F32 } else { x.dtype() })
}

/// candle's matmul, which has no bf16 on a CPU, and goes through fp32 there.
pub(super) fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    if a.dtype() == DType::BF16 && a.device().is_cpu() {
        return widen(a)?.matmul(&widen(b)?)?.to_dtype(DType::BF16);
    }
    a.matmul(b)
}
