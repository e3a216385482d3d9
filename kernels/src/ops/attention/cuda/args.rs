//! The one argument that all attention kernels take.

use bytemuck::{Pod, Zeroable};

use crate::View;
use crate::ops::attention::problem::{Backward, Forward, Shape};
use crate::ops::dropout::DropoutParams;
use crate::ops::fp8::Fit;
use crate::ops::launch::Matrix;

/// The workspace holds whole tiles of per-query numbers, so that kernels read them without checks.
const PADDING: usize = 128;
/// A line of the cache, so that a warp's adds to `query_sums` touch the fewest.
const ALIGNMENT: usize = 128;

/// Mirrors `Args` in common.cuh, which says what the fields hold.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Args {
    pub(super) q: Matrix,
    pub(super) k: Matrix,
    pub(super) v: Matrix,
    out: Matrix,
    pub(super) d_out: Matrix,
    dq: Matrix,
    dk: Matrix,
    dv: Matrix,
    out_scale: u64,
    dq_scale: u64,
    dk_scale: u64,
    dv_scale: u64,
    lse: u64,
    starts: u64,
    lse2: u64,
    delta: u64,
    last_queries: u64,
    batch: u32,
    seq: u32,
    pub(super) padded_seq: u32,
    heads: u32,
    kv_heads: u32,
    window: u32,
    scale: f32,
    group: u32,
    ends: u64,
    first_queries: u64,
    dropout_keys: u64,
    seeds: u64,
    pub(super) query_sums: u64,
    dropout: DropoutParams,
}

/// Room for `lse2`, `delta`, `seeds`, `query_sums`, `last_queries` and `first_queries` of [`Args`], and to align them.
pub(in crate::ops::attention) fn workspace_len(shape: Shape) -> usize {
    let padded_seq = shape.seq.div_ceil(PADDING).saturating_mul(PADDING);
    let per_sequence =
        padded_seq.saturating_mul(shape.heads.saturating_add(1)).saturating_add(shape.seq).saturating_mul(2);
    let sums_per_head = if shape.suits_one_pass() { padded_seq.saturating_mul(shape.head_dim) } else { 0 };
    let per_sequence = per_sequence.saturating_add(sums_per_head.saturating_mul(shape.heads));
    per_sequence.saturating_mul(shape.batch).saturating_add(2 * ALIGNMENT / size_of::<f32>())
}

impl Args {
    pub(super) fn new(shape: Shape, views: &Forward<View>) -> Self {
        Self {
            q: Matrix::of(views.q),
            k: Matrix::of(views.k),
            v: Matrix::of(views.v),
            out: Matrix::of(views.out),
            lse: views.lse.address(),
            starts: views.starts.map_or(0, View::address),
            batch: shape.batch as u32,
            seq: shape.seq as u32,
            padded_seq: shape.seq.next_multiple_of(PADDING) as u32,
            heads: shape.heads as u32,
            kv_heads: shape.kv_heads as u32,
            window: shape.window as u32,
            scale: shape.scale(),
            group: shape.group() as u32,
            ends: views.ends.map_or(0, View::address),
            dropout_keys: views.dropout.map_or(0, |(_, keys)| keys.address()),
            dropout: views.dropout.map_or(DropoutParams::zeroed(), |(params, _)| params),
            ..Self::zeroed()
        }
    }

    pub(super) fn with_fit(self, fit: Fit) -> Self {
        Self { out_scale: fit.address(), ..self }
    }

    pub(super) fn with_backward(self, views: &Backward<View>, workspace: View, fits: [Fit; 3]) -> Self {
        let [dq_scale, dk_scale, dv_scale] = fits.map(|fit| fit.address());
        let [d_out, dq, dk, dv] = [views.d_out, views.dq, views.dk, views.dv].map(Matrix::of);
        let [batch, seq, padded_seq, heads] = [self.batch, self.seq, self.padded_seq, self.heads].map(u64::from);
        let lse2 = workspace.address().next_multiple_of(ALIGNMENT as u64);
        let delta = lse2 + 4 * batch * heads * padded_seq;
        let seeds = delta + 4 * batch * heads * padded_seq;
        let last_queries = seeds + 8 * batch * padded_seq;
        let first_queries = last_queries + 4 * batch * seq;
        Self {
            d_out,
            dq,
            dk,
            dv,
            dq_scale,
            dk_scale,
            dv_scale,
            lse2,
            delta,
            seeds,
            last_queries,
            first_queries,
            ..self
        }
    }

    /// Takes the rest of the workspace, which the shape must have made room for.
    pub(super) fn with_query_sums(self) -> Self {
        let end = self.first_queries + 4 * u64::from(self.batch) * u64::from(self.seq);
        Self { query_sums: end.next_multiple_of(ALIGNMENT as u64), ..self }
    }

    /// Whether every row of every matrix starts on a multiple of 16 bytes.
    pub(super) fn rows_are_aligned(&self, element_bytes: usize) -> bool {
        let matrices = [self.q, self.k, self.v, self.out, self.d_out, self.dq, self.dk, self.dv];
        matrices.iter().all(|matrix| (matrix.data | (matrix.stride * element_bytes) as u64).is_multiple_of(16))
    }
}
