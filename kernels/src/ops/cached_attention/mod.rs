//! Causal attention for generation: a pass has only a sample's newest tokens, and the others lie in a key-value cache.
//!
//! Note [Batch invariance]
//! A token's log-probability is to have the same bits when it is generated, alone or beside any others, and when it is
//! trained on in a packed micro-batch. So no sum may be cut or ordered by anything but the token's own sample:
//!
//! | operation | how |
//! |---|---|
//! | attention | this one serves both. Its tiles of keys start at the sample's own first token |
//! | matmul | each sum is taken in order, and never split: `matmul/hopper/in_order.rs`. A CPU always does that |
//! | all others | they work on one row at a time |

mod cpu;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

use super::check::Check;
use super::hopper::ptx_type;
use super::launch::{Kernel, Matrix, Source, address, source};
use crate::cuda::{CudaStream, Program};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

static PLAIN: Source = source!("cached_attention", "span.cuh");
static TENSOR_CORES: Source = Source(
    Program::new(
        "cached_attention_mma",
        concat!(
            include_str!("../common.cuh"),
            include_str!("../mma.cuh"),
            include_str!("span.cuh"),
            include_str!("tensor_cores.cu")
        ),
    )
    .starts_early(),
);

const MAX_HEAD_DIM: usize = 256;
/// The pairs of a token and a query head that a warp takes on tensor cores. Without them it takes one.
const WARP_PAIRS: usize = 16;
/// The same in every pass, since it decides the roundings.
const TILE_KEYS: usize = 32;
/// From so many blocks on, the GPU hides latency better with many small ones than with deep pipelines.
const MANY_BLOCKS: usize = 1024;

/// Neighbouring tokens of one sample, in neighbouring rows of a pass. It mirrors `Span` in span.cuh.
///
/// The cache holds the sample in two runs of rows: first a prompt that it may share with others, and then its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct TokenSpan {
    /// The row of its first token.
    pub row: u32,
    /// How many it has.
    pub tokens: u32,
    /// That token's place in the sample.
    pub position: u32,
    /// How many of the sample's tokens came in earlier passes. The rest lie in the rows just before `row`.
    pub cached: u32,
    /// Where the shared run starts in the cache.
    pub shared_start: u32,
    /// Its tokens, all of which came in earlier passes.
    pub shared_tokens: u32,
    /// Where its own run starts.
    pub own_start: u32,
    /// Whether its keys and values are written there: 0 or 1.
    pub stores: u32,
}

impl TokenSpan {
    /// Its `u32` elements.
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();

    fn cache_row(self, position: usize) -> usize {
        match position.checked_sub(self.shared_tokens as usize) {
            None => self.shared_start as usize + position,
            Some(own) => self.own_start as usize + own,
        }
    }

    /// Whether all that it names lies within so many rows of a pass and of a cache.
    fn fits(self, rows: usize, cache_rows: usize) -> bool {
        let [row, tokens, position, cached, shared_start, shared_tokens, own_start] =
            [self.row, self.tokens, self.position, self.cached, self.shared_start, self.shared_tokens, self.own_start]
                .map(|word| word as usize);
        let end = if self.stores == 0 { cached } else { position + tokens };
        row + tokens <= rows
            && (shared_tokens..=position).contains(&cached)
            && position - cached <= row
            && shared_start + shared_tokens <= cache_rows
            && own_start + end - shared_tokens <= cache_rows
    }
}

/// Grouped-query attention of each span's tokens to themselves and to all before them in their sample.
#[derive(Clone, Copy, Debug)]
pub struct CachedAttention<'a> {
    /// The elements of a head, at most 256.
    pub head_dim: usize,
    /// A token sees only so many of the latest, itself included.
    pub window: Option<usize>,
    /// What scores are multiplied by, if not `1 / sqrt(head_dim)`.
    pub softmax_scale: Option<f32>,
    /// A row for each [`TokenSpan`]. One that does not fit is an error on a CPU, and is left out on a GPU.
    pub spans: View<'a>,
    /// The most tokens that a span has.
    pub longest_span: usize,
    /// `[rows, each head's key and value]`. No span may store where another of the pass stores or reads.
    pub cache: Option<View<'a>>,
    /// For [`Attention::backward`](super::Attention::backward): its `lse`, and the length of its sequences.
    pub lse: Option<(View<'a>, usize)>,
}

#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Shape {
    rows: u32,
    cache_rows: u32,
    heads: u32,
    kv_heads: u32,
    window: u32,
    seq: u32,
    scale: f32,
    longest_span: u32,
}

/// Mirrors `Args` in span.cuh.
#[derive(Clone, Copy, bytemuck::NoUninit)]
#[repr(C)]
struct Args {
    q_k_v_out: [Matrix; 4],
    cache: Matrix,
    lse: u64,
    spans: u64,
    shape: Shape,
}

impl CachedAttention<'_> {
    /// Writes the spans' rows of `out`. Matrices have a row for each token, and their heads side by side.
    pub fn forward(&self, stream: &Stream, q: View, k: View, v: View, out: View) -> Result<()> {
        let check = &Check::new("cached_attention", stream);
        let shape = self.shape(check, [q, k, v, out])?;
        match stream.cuda() {
            Some(cuda) => self.launch(cuda, shape, [q, k, v, out]),
            None => cpu::forward(stream, self, shape, [q, k, v, out]),
        }
    }

    fn shape(&self, check: &Check, [q, k, v, out]: [View; 4]) -> Result<Shape> {
        let head_dim = self.head_dim;
        ensure!(
            (1..=MAX_HEAD_DIM).contains(&head_dim),
            "cached_attention: heads of {head_dim}, not 1 to {MAX_HEAD_DIM}"
        );
        let heads = q.cols() / head_dim;
        let kv_heads = k.cols() / head_dim;
        let rows = q.rows();
        ensure!(
            heads > 0 && heads.is_multiple_of(kv_heads),
            "cached_attention: {heads} heads for {kv_heads} key heads"
        );
        ensure!(self.window != Some(0), "cached_attention: the window must hold at least one token");
        check.float("q", q)?;
        for (name, view, heads) in [("q", q, heads), ("k", k, kv_heads), ("v", v, kv_heads), ("out", out, heads)] {
            check.matrix(name, view, q.dtype(), [rows, heads * head_dim])?;
        }
        check.flat("spans", self.spans, DType::U32, self.spans.rows() * TokenSpan::WORDS)?;
        if let Some(cache) = self.cache {
            check.matrix("the cache", cache, q.dtype(), [cache.rows(), 2 * k.cols()])?;
        }
        let seq = self.lse.map_or(1, |(_, seq)| seq);
        if let Some((lse, _)) = self.lse {
            ensure!(seq > 0 && rows.is_multiple_of(seq), "cached_attention: {rows} rows are no sequences of {seq}");
            check.flat("lse", lse, DType::F32, rows * heads)?;
        }
        let written = [("out", Some(out)), ("the cache", self.cache), ("lse", self.lse.map(|(lse, _)| lse))];
        let written = Vec::from_iter(written.into_iter().filter_map(|(name, view)| Some((name, view?))));
        written.iter().try_for_each(|&(name, view)| check.output(name, view))?;
        for read in [("q", q), ("k", k), ("v", v), ("spans", self.spans)] {
            check.apart(&[&written[..], &[read]].concat())?;
        }
        let cache_rows = self.cache.map_or(0, View::rows);
        ensure!(cache_rows.max(rows * heads) < 1 << 30, "cached_attention: the rows pass the limit of 2³⁰");
        Ok(Shape {
            rows: rows as u32,
            cache_rows: cache_rows as u32,
            heads: heads as u32,
            kv_heads: kv_heads as u32,
            window: self.window.unwrap_or(usize::MAX).min(1 << 30) as u32,
            seq: seq as u32,
            scale: self.softmax_scale.unwrap_or((head_dim as f64).sqrt().recip() as f32),
            longest_span: self.longest_span.min(rows) as u32,
        })
    }

    fn launch(&self, cuda: &CudaStream, shape: Shape, views: [View; 4]) -> Result<()> {
        let dtype = views[0].dtype();
        let is_aligned = |view: View| (view.address() as usize | (2 * view.stride())).is_multiple_of(16);
        let is_fast =
            dtype.size() == 2 && self.head_dim.is_multiple_of(8) && views.into_iter().chain(self.cache).all(is_aligned);
        let pairs = (shape.longest_span * (shape.heads / shape.kv_heads)) as usize;
        let blocks = self.spans.rows() * shape.kv_heads as usize;
        let warps = if is_fast && pairs <= WARP_PAIRS && blocks >= MANY_BLOCKS { 1 } else { 4 };
        let (kernel, block_pairs) = match is_fast {
            true => (on_tensor_cores(dtype, self.head_dim, warps), warps * WARP_PAIRS),
            false => (plain(dtype, self.head_dim), warps),
        };
        let args = Args {
            q_k_v_out: views.map(Matrix::of),
            cache: Matrix::of(self.cache),
            lse: address(self.lse.map(|(lse, _)| lse)),
            spans: address(self.spans),
            shape,
        };
        kernel.launch(cuda, [blocks, pairs.div_ceil(block_pairs)], 32 * warps, &[&args])
    }
}

pub(super) fn plain(dtype: DType, head_dim: usize) -> Kernel {
    PLAIN.kernel("cached_attention", dtype).define("D", head_dim)
}

pub(super) fn on_tensor_cores(dtype: DType, head_dim: usize, warps: usize) -> Kernel {
    let stages = if head_dim <= 128 { 3 } else { 2 };
    let row_bytes = 2 * (head_dim.next_multiple_of(16) + 8);
    let kernel = TENSOR_CORES.kernel("cached_attention", dtype).define("TYPE", ptx_type(dtype)).define("D", head_dim);
    kernel
        .define("WARPS", warps)
        .define("KEYS", TILE_KEYS)
        .define("STAGES", stages)
        .shared_bytes(stages * 2 * TILE_KEYS * row_bytes)
}
