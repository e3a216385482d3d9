//! Functions of `candle_nn::rotary_emb`, with gradients.
//!
//! `cos` and `sin` are `[positions, size / 2]` or `[batch, positions, size / 2]`, and their first positions are used.

use candle_core::{D, Result, Tensor, bail};

/// Rotates `[batch, heads, length, size]`, pairing each element of a head's first half with that of its second.
pub fn rope(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let cos = table(cos, xs)?;
    let sin = table(sin, xs)?;
    let half = xs.dim(3)? / 2;
    Tensor::cat(&rotate(&xs.narrow(3, 0, half)?, &xs.narrow(3, half, half)?, &cos, &sin)?, 3)?.contiguous()
}

/// Rotates `[batch, heads, length, size]`, pairing neighbours.
pub fn rope_i(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    let cos = table(cos, xs)?.unsqueeze(4)?;
    let sin = table(sin, xs)?.unsqueeze(4)?;
    let (batch, heads, length, size) = xs.dims4()?;
    let pairs = xs.reshape((batch, heads, length, size / 2, 2))?;
    Tensor::cat(&rotate(&pairs.narrow(4, 0, 1)?, &pairs.narrow(4, 1, 1)?, &cos, &sin)?, 4)?.reshape(xs.shape())
}

/// As [`rope`], for `[batch, length, heads, size]`.
pub fn rope_thd(xs: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<Tensor> {
    rope(&xs.transpose(1, 2)?, cos, sin)?.transpose(1, 2)?.contiguous()
}

fn rotate(a: &Tensor, b: &Tensor, cos: &Tensor, sin: &Tensor) -> Result<[Tensor; 2]> {
    Ok([(a.broadcast_mul(cos)? - b.broadcast_mul(sin)?)?, (a.broadcast_mul(sin)? + b.broadcast_mul(cos)?)?])
}

/// The table as `[batch or 1, 1, length, size / 2]`.
fn table(table: &Tensor, xs: &Tensor) -> Result<Tensor> {
    let (batch, _, length, size) = xs.dims4()?;
    let fits = |positions: usize, half: usize| positions >= length && 2 * half == size;
    let batched = match *table.dims() {
        [positions, half] if fits(positions, half) => table.unsqueeze(0)?,
        [rows, positions, half] if rows == batch && fits(positions, half) => table.clone(),
        _ => bail!("rope: a table of the shape {:?} does not fit {batch} × {length} heads of {size}", table.shape()),
    };
    batched.narrow(D::Minus2, 0, length)?.unsqueeze(1)
}
