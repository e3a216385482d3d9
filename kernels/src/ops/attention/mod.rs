//! Causal grouped-query attention that never forms the matrix of all scores.

mod cpu;
mod cuda;
mod problem;
#[cfg(test)]
mod tests;

use self::problem::{Backward, Forward, Shape};
use super::fp8::Fit;
use crate::stream::StreamInternals;
use crate::timeline::StreamSpans;
use crate::{Activity, DType, Result, Stream, View, ensure};

const MAX_HEAD_DIM: usize = 256;
/// GPU kernels count tokens, columns and work items in 32 bits.
const MAX_ROWS: usize = 1 << 30;

/// Causal attention over `batch` sequences of `seq` tokens, with scores scaled by `1 / sqrt(head_dim)` unless
/// [`Attention::softmax_scale`] says otherwise.
///
/// Matrices have one row for each token and their heads side by side, and may be column ranges of wider ones. Each key
/// and value head serves `heads / kv_heads` neighbouring query heads. Every sum has one fixed order, so equal inputs give
/// equal bits, on any number of threads.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    shape: Shape,
    starts: Option<View<'a>>,
}

impl Attention<'_> {
    /// Attention in which each token sees itself and all before it. Heads have at most 256 elements.
    pub fn new(batch: usize, seq: usize, heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let shape = Shape { batch, seq, heads, kv_heads, head_dim, window: seq, softmax_scale: None, portable: false };
        Self { shape, starts: None }
    }

    /// Multiplies the scores by this positive number, in place of `1 / sqrt(head_dim)`.
    #[must_use]
    pub fn softmax_scale(mut self, scale: Option<f32>) -> Self {
        self.shape.softmax_scale = scale;
        self
    }

    /// Lets each token see only the latest `window` positions, its own included.
    #[must_use]
    pub fn window(mut self, window: Option<usize>) -> Self {
        self.shape.window = window.unwrap_or(usize::MAX).min(self.shape.seq);
        self
    }

    /// Keeps packed samples apart. `starts` holds a `u32` for each token: the first position of its sequence that it may
    /// see. These never fall along a sequence, and never pass the token's own position. A CPU checks that; a GPU
    /// gives unspecified numbers otherwise.
    #[must_use]
    pub fn starts<'b>(self, starts: Option<View<'b>>) -> Attention<'b> {
        Attention { shape: self.shape, starts }
    }

    /// Uses the kernels that run on every GPU, even where this one has faster ones. For tests and benchmarks.
    #[must_use]
    pub fn portable(mut self, portable: bool) -> Self {
        self.shape.portable = portable;
        self
    }

    /// The `f32` elements of `lse`: the log of each softmax's denominator, as `[batch, heads, seq]`.
    pub fn lse_len(&self) -> usize {
        self.shape.batch.saturating_mul(self.shape.heads).saturating_mul(self.shape.seq)
    }

    /// The `f32` elements of the backward pass's workspace, whose contents do not matter before or after.
    pub fn workspace_len(&self) -> usize {
        cuda::workspace_len(self.shape)
    }

    /// Writes `out`, and `lse` for the backward pass.
    pub fn forward(&self, stream: &Stream, q: View, k: View, v: View, mut out: View, lse: View) -> Result<()> {
        let fit = Fit::take(stream, &mut out)?;
        let forward = Forward { q, k, v, out, lse, starts: self.starts };
        self.check(&forward)?;
        self.check_memory(stream, &[q, k, v], &[out, lse])?;
        let _span = stream.span(Activity::Kernel, || "attention".into());
        match stream.cuda() {
            _ if q.is_empty() => {}
            Some(gpu) => cuda::forward(gpu, self.shape, &forward, fit)?,
            None => {
                cpu::forward(stream, self.shape, &forward);
                fit.on_cpu(stream)?;
            }
        }
        Ok(())
    }

    /// Writes `dq`, `dk` and `dv`, given the forward pass's inputs and outputs and the gradient of `out`.
    #[expect(clippy::too_many_arguments, reason = "the forward pass's matrices, and a gradient for each")]
    pub fn backward(
        &self,
        stream: &Stream,
        q: View,
        k: View,
        v: View,
        out: View,
        lse: View,
        d_out: View,
        mut dq: View,
        mut dk: View,
        mut dv: View,
        workspace: View,
    ) -> Result<()> {
        let fits = [Fit::take(stream, &mut dq)?, Fit::take(stream, &mut dk)?, Fit::take(stream, &mut dv)?];
        let forward = Forward { q, k, v, out, lse, starts: self.starts };
        let backward = Backward { d_out, dq, dk, dv };
        self.check(&forward)?;
        let Shape { heads, kv_heads, .. } = self.shape;
        for (name, view, heads) in
            [("d_out", d_out, heads), ("dq", dq, heads), ("dk", dk, kv_heads), ("dv", dv, kv_heads)]
        {
            self.check_matrix(name, view, q.dtype(), heads)?;
        }
        let needed = self.workspace_len();
        ensure!(
            workspace.dtype() == DType::F32 && workspace.is_contiguous() && workspace.len() >= needed,
            "attention: the workspace is {workspace:?}, but must be at least {needed} contiguous fp32 elements"
        );
        self.check_memory(stream, &[q, k, v, out, lse, d_out], &[dq, dk, dv, workspace])?;
        let _span = stream.span(Activity::Kernel, || "attention_backward".into());
        match stream.cuda() {
            _ if q.is_empty() => {}
            Some(gpu) => cuda::backward(gpu, self.shape, &forward, &backward, workspace, fits)?,
            None => {
                cpu::backward(stream, self.shape, &forward, &backward);
                fits.into_iter().try_for_each(|fit| fit.on_cpu(stream))?;
            }
        }
        Ok(())
    }

    fn check(&self, &Forward { q, k, v, out, lse, starts }: &Forward<View>) -> Result<()> {
        let Shape { batch, seq, heads, kv_heads, head_dim, window, .. } = self.shape;
        ensure!(
            (1..=MAX_HEAD_DIM).contains(&head_dim),
            "attention: the head size is {head_dim}, but must be from 1 to {MAX_HEAD_DIM}"
        );
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "attention: {heads} query heads must be a positive multiple of the {kv_heads} key and value heads"
        );
        let scale = self.shape.scale();
        ensure!(scale > 0.0 && scale.is_finite(), "attention: the softmax scale must be positive, not {scale}");
        ensure!(window > 0 || seq == 0, "attention: the window must hold at least one token");
        ensure!(
            self.lse_len().max(heads.saturating_mul(head_dim)).max(batch).max(seq) < MAX_ROWS,
            "attention: {batch} × {seq} tokens with {heads} heads pass the limit of 2³⁰; use a smaller micro-batch"
        );
        ensure!(q.dtype().is_float(), "attention: q is {q:?}, but must hold floats");
        for (name, view, heads) in [("q", q, heads), ("k", k, kv_heads), ("v", v, kv_heads), ("out", out, heads)] {
            self.check_matrix(name, view, q.dtype(), heads)?;
        }
        let flat = |name: &str, view: View, dtype: DType, len: usize| {
            let fits = view.dtype() == dtype && view.is_contiguous() && view.len() == len;
            ensure!(fits, "attention: {name} is {view:?}, but must be {len} contiguous {dtype} elements");
            Ok(())
        };
        flat("lse", lse, DType::F32, self.lse_len())?;
        starts.map_or(Ok(()), |starts| flat("starts", starts, DType::U32, batch * seq))
    }

    fn check_matrix(&self, name: &str, view: View, dtype: DType, heads: usize) -> Result<()> {
        let rows = self.shape.batch * self.shape.seq;
        let cols = heads * self.shape.head_dim;
        let fits = (view.dtype(), view.rows(), view.cols()) == (dtype, rows, cols);
        ensure!(fits, "attention: {name} is {view:?}, but must be {dtype}[{rows}, {cols}]");
        Ok(())
    }

    fn check_memory(&self, stream: &Stream, inputs: &[View], outputs: &[View]) -> Result<()> {
        stream.check_views("attention", inputs, outputs)?;
        stream.check_views("attention", self.starts.as_slice(), &[])?;
        for (index, output) in outputs.iter().enumerate() {
            for other in inputs.iter().chain(&self.starts).chain(&outputs[..index]) {
                ensure!(
                    !output.overlaps(*other),
                    "attention: the output {output:?} overlaps {other:?}; give it its own memory"
                );
            }
        }
        Ok(())
    }
}
