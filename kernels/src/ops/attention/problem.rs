//! The sizes and matrices that attention's CPU code and CUDA code are given.

use crate::ops::dropout::DropoutParams;

#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub batch: usize,
    pub seq: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub causal: bool,
    /// At most `seq`.
    pub window: usize,
    pub softmax_scale: Option<f32>,
    pub portable: bool,
    pub deterministic: bool,
    /// The fewest keys in a query's window with which the backward pass takes one pass.
    pub one_pass_from: usize,
}

impl Shape {
    pub fn group(self) -> usize {
        self.heads / self.kv_heads
    }

    /// Whether a Hopper is to sum dq in memory: see Note [The backward pass in one pass].
    pub fn suits_one_pass(self) -> bool {
        !self.deterministic && self.head_dim == 64 && self.window >= self.one_pass_from
    }

    pub fn scale(self) -> f32 {
        self.softmax_scale.unwrap_or((self.head_dim as f64).sqrt().recip() as f32)
    }
}

/// The forward pass's matrices.
#[derive(Clone, Copy)]
pub(super) struct Forward<V> {
    pub q: V,
    pub k: V,
    pub v: V,
    pub out: V,
    pub lse: V,
    pub starts: Option<V>,
    /// Absent if attention is causal.
    pub ends: Option<V>,
    /// With each token's key. Absent if nothing is dropped.
    pub dropout: Option<(DropoutParams, V)>,
}

/// What the backward pass has besides.
#[derive(Clone, Copy)]
pub(super) struct Backward<V> {
    pub d_out: V,
    pub dq: V,
    pub dk: V,
    pub dv: V,
}
