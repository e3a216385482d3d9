//! Cached attention on a CPU, one token at a time.

use super::{CachedAttention, Shape, TokenSpan};
use crate::ops::rows::{Rows, on_cpu};
use crate::ops::simd::{self, vectorised};
use crate::{Result, Stream, View, ensure};

struct Job {
    shape: Shape,
    head_dim: usize,
    q: Rows,
    /// Keys, and values.
    new: [Rows; 2],
    out: Rows,
    cache: Option<Rows>,
    lse: Option<Rows>,
}

pub(super) fn forward(stream: &Stream, attention: &CachedAttention, shape: Shape, views: [View; 4]) -> Result<()> {
    let [q, k, v, out] = Rows::all(views);
    let lse = attention.lse.map(|(lse, _)| lse.reshape(1, lse.len())).transpose()?;
    let job = Job {
        shape,
        head_dim: attention.head_dim,
        q,
        new: [k, v],
        out,
        cache: Rows::optional(attention.cache),
        lse: Rows::optional(lse),
    };
    let words = attention.spans.len();
    let spans = Rows::new(attention.spans.reshape(1, words)?);
    on_cpu(stream, move |pool| {
        let spans: &[TokenSpan] = bytemuck::cast_slice(spans.slice::<u32>(0, 0..words));
        for span in spans {
            let fits = span.fits(shape.rows as usize, shape.cache_rows as usize) && span.tokens <= shape.longest_span;
            ensure!(fits, "cached_attention: {span:?} does not fit its pass or the cache");
        }
        let kv_heads = shape.kv_heads as usize;
        pool.0.for_each(spans.len() * kv_heads, |task| job.attend(spans[task / kv_heads], task % kv_heads));
        Ok(())
    })
}

impl Job {
    fn attend(&self, span: TokenSpan, kv_head: usize) {
        let head_dim = self.head_dim;
        let Shape { heads, kv_heads, window, seq, scale, .. } = self.shape;
        let [heads, window, seq] = [heads, window, seq].map(|size| size as usize);
        let group = heads / kv_heads as usize;
        let first_seen = |position: usize| (position + 1).saturating_sub(window);
        let first = first_seen(span.position as usize);
        let [keys, values] = [0, 1].map(|kind| self.load_and_store(span, kv_head, kind, first));

        let mut query = vec![0.0; head_dim];
        let mut out = vec![0.0; head_dim];
        let mut scores = Vec::new();
        for token in 0..span.tokens as usize {
            let row = span.row as usize + token;
            let position = span.position as usize + token;
            let seen = (first_seen(position) - first) * head_dim..(position + 1 - first) * head_dim;
            scores.resize(seen.len() / head_dim, 0.0);
            for head in kv_head * group..(kv_head + 1) * group {
                self.q.load(row, head * head_dim, &mut query);
                let lse = attend_one(&query, &keys[seen.clone()], &values[seen.clone()], scale, &mut scores, &mut out);
                self.out.store(row, head * head_dim, &out);
                if let Some(all) = &self.lse {
                    all.store(0, (row / seq * heads + head) * seq + row % seq, &[lse]);
                }
            }
        }
    }

    /// One head's keys (`kind` 0) or values from position `first` to the span's end. The span's own go to the cache.
    fn load_and_store(&self, span: TokenSpan, kv_head: usize, kind: usize, first: usize) -> Vec<f32> {
        let head_dim = self.head_dim;
        let start = span.position as usize;
        let in_cache = (2 * kv_head + kind) * head_dim;
        let mut all = vec![0.0; (start + span.tokens as usize).saturating_sub(first) * head_dim];
        for (position, head) in (first..).zip(all.chunks_exact_mut(head_dim)) {
            match &self.cache {
                Some(cache) if position < span.cached as usize => cache.load(span.cache_row(position), in_cache, head),
                _ => self.new[kind].load(span.row as usize + position - start, kv_head * head_dim, head),
            }
            if let Some(cache) = self.cache.as_ref().filter(|_| span.stores != 0 && position >= start) {
                cache.store(span.cache_row(position), in_cache, head);
            }
        }
        all
    }
}

vectorised! {
    /// Returns the log of the softmax's denominator.
    fn attend_one(query: &[f32], keys: &[f32], values: &[f32], scale: f32, scores: &mut [f32], out: &mut [f32]) -> f32 {
        for (score, key) in scores.iter_mut().zip(keys.chunks_exact(query.len())) {
            *score = simd::dot(query, key) * scale;
        }
        let top = simd::max(scores);
        scores.iter_mut().for_each(|score| *score = simd::exp(*score - top));
        let sum = simd::sum(scores);
        out.fill(0.0);
        for (&weight, value) in scores.iter().zip(values.chunks_exact(query.len())) {
            out.iter_mut().zip(value).for_each(|(out, value)| *out = weight.mul_add(*value, *out));
        }
        out.iter_mut().for_each(|out| *out /= sum);
        top + sum.ln()
    }
}
