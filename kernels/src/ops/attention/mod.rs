//! Grouped-query attention that never forms the matrix of all scores.

mod cpu;
mod cuda;
mod problem;
#[cfg(test)]
mod tests;

use easy_ext::ext;

use self::problem::{Backward, Forward, Shape};
use super::Dropout;
use super::fp8::Fit;
use crate::stream::StreamInternals;
use crate::timeline::StreamSpans;
use crate::{Activity, DType, Result, Stream, View, ensure};

const MAX_HEAD_DIM: usize = 256;
/// GPU kernels count tokens, columns and work items in 32 bits.
const MAX_ROWS: usize = 1 << 30;
/// In shorter sequences, zeroing and rounding the sums of dq costs what the two products save.
const ONE_PASS_FROM: usize = 6144;

/// Scaled dot-product attention over `batch` sequences of `seq` tokens.
///
/// Matrices have one row for each token and their heads side by side, and may be column ranges of wider ones. Each key
/// and value head serves `heads / kv_heads` neighbouring query heads. Unless [`Attention::deterministic`] says otherwise,
/// every sum has one fixed order, so equal inputs give equal bits, on any number of threads.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    shape: Shape,
    starts: Option<View<'a>>,
    ends: Option<View<'a>>,
    dropout: Option<Dropout<'a>>,
}

impl<'a> Attention<'a> {
    /// Causal attention without dropout: each token sees itself and all before it. Heads have at most 256 elements.
    pub fn new(batch: usize, seq: usize, heads: usize, kv_heads: usize, head_dim: usize) -> Self {
        let shape = Shape {
            batch,
            seq,
            heads,
            kv_heads,
            head_dim,
            causal: true,
            window: seq,
            softmax_scale: None,
            portable: false,
            deterministic: true,
            one_pass_from: ONE_PASS_FROM,
        };
        Self { shape, starts: None, ends: None, dropout: None }
    }

    /// With `false`, tokens also see those after them.
    #[must_use]
    pub fn causal(mut self, causal: bool) -> Self {
        self.shape.causal = causal;
        self
    }

    /// Multiplies the scores by this positive number, in place of `1 / sqrt(head_dim)`.
    #[must_use]
    pub fn softmax_scale(mut self, scale: Option<f32>) -> Self {
        self.shape.softmax_scale = scale;
        self
    }

    /// Lets a query see only keys with `|query - key| < window`. If causal, those are the latest `window` positions.
    #[must_use]
    pub fn window(mut self, window: Option<usize>) -> Self {
        self.shape.window = window.unwrap_or(usize::MAX).min(self.shape.seq);
        self
    }

    /// Keeps packed samples apart. `starts` holds a `u32` for each token: the first position of its sequence that it may
    /// see. These never fall along a sequence, and never pass the token's own position. A CPU checks that; a GPU
    /// gives unspecified numbers otherwise.
    #[must_use]
    pub fn starts(self, starts: Option<View<'a>>) -> Self {
        Self { starts, ..self }
    }

    /// The counterpart of [`Attention::starts`]: for each token, one past the last position that it may see. These never
    /// fall along a sequence, lie past the token's own position, and are at most `seq`.
    ///
    /// Causal attention ignores them. Any other takes both starts and ends, or neither.
    #[must_use]
    pub fn ends(self, ends: Option<View<'a>>) -> Self {
        Self { ends, ..self }
    }

    /// Drops probabilities after the softmax, as `dropout_p` does in PyTorch's `scaled_dot_product_attention`. There is
    /// a key for each token, and both passes must be given the same dropout.
    ///
    /// The mask depends only on the query's key, the site, the head, and the query's position less the key's. So it does
    /// not matter where in a packed sequence a sample lies.
    #[must_use]
    pub fn dropout(self, dropout: Option<Dropout<'a>>) -> Self {
        Self { dropout, ..self }
    }

    /// With `false`, `dq` may be summed in any order where that is faster: for long sequences with heads of 64, on
    /// Hopper. Its last bits then differ from run to run, and the workspace holds an fp32 copy of it.
    #[must_use]
    pub fn deterministic(mut self, deterministic: bool) -> Self {
        self.shape.deterministic = deterministic;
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
        let forward = self.views([q, k, v, out, lse]);
        self.check(stream, &forward)?;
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
        let forward = self.views([q, k, v, out, lse]);
        let backward = Backward { d_out, dq, dk, dv };
        self.check(stream, &forward)?;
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

    fn views(&self, [q, k, v, out, lse]: [View<'a>; 5]) -> Forward<View<'a>> {
        let dropout = self.dropout.filter(|dropout| dropout.probability > 0.0);
        let dropout = dropout.map(|dropout| (dropout.params(), dropout.keys));
        Forward { q, k, v, out, lse, starts: self.starts, ends: self.used_ends(), dropout }
    }

    fn used_ends(&self) -> Option<View<'a>> {
        self.ends.filter(|_| !self.shape.causal)
    }

    fn check(&self, stream: &Stream, &Forward { q, k, v, out, lse, starts, ends, .. }: &Forward<View>) -> Result<()> {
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
        ensure!(
            self.shape.causal || starts.is_some() == ends.is_some(),
            "attention: when it is not causal, packed samples need both starts and ends; give both or neither"
        );
        if let Some(starts) = starts {
            flat("starts", starts, DType::U32, batch * seq)?;
        }
        if let Some(ends) = ends {
            flat("ends", ends, DType::U32, batch * seq)?;
        }
        self.dropout.map_or(Ok(()), |dropout| dropout.check("attention", stream, batch * seq))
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
        let per_token = [self.starts, self.used_ends(), self.dropout.map(|dropout| dropout.keys)];
        for view in per_token {
            stream.check_views("attention", view.as_slice(), &[])?;
        }
        for (index, output) in outputs.iter().enumerate() {
            for other in inputs.iter().chain(per_token.iter().flatten()).chain(&outputs[..index]) {
                ensure!(
                    !output.overlaps(*other),
                    "attention: the output {output:?} overlaps {other:?}; give it its own memory"
                );
            }
        }
        Ok(())
    }
}

/// For tests and benchmarks.
#[ext(AttentionInternals)]
pub impl Attention<'_> {
    /// Uses the kernels that run on every GPU, even where this one has faster ones.
    fn portable(mut self, portable: bool) -> Self {
        self.shape.portable = portable;
        self
    }

    /// Takes the backward pass in one pass however short the sequences are.
    fn one_pass(mut self, one_pass: bool) -> Self {
        if one_pass {
            self.shape.deterministic = false;
            self.shape.one_pass_from = 0;
        }
        self
    }
}
