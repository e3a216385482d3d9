//! Attention on a CPU, in fp32 whatever the matrices hold.
//!
//! A tile of queries lies across the SIMD lanes, so the softmax needs no sum across lanes, and keys and values are used
//! as they lie. Names that end in `_t` are such transposed tiles.

mod head;
mod panel;
mod softmax;

use std::array;
use std::sync::OnceLock;

use self::head::{Head, padded_width};
use self::panel::{Panel, ROWS, multiply};
use self::softmax::{Lanes, Mask, QUERIES, Softmax, TileDropout};
use super::problem::{Backward, Forward, Shape};
use crate::ops::simd;
use crate::stream::StreamInternals;
use crate::tensor::ViewInternals;
use crate::{HostView, Result, Stream, View, ensure};

/// Keys whose scores are held at once.
const KEYS: usize = 96;

pub(super) fn forward(stream: &Stream, shape: Shape, forward: &Forward<View>) {
    let job = Job::new(shape, forward);
    let threads = stream.threads();
    stream.enqueue_host(move || {
        job.check_bounds()?;
        // With few heads, several tasks share one. No tile's result depends on that.
        let heads = shape.batch * shape.heads;
        let parts = if threads.count() == 1 { 1 } else { (4 * threads.count()).div_ceil(heads) };
        let parts = parts.min(shape.seq.div_ceil(4 * QUERIES));
        threads.for_each(heads * parts, |task| {
            let head = task / parts;
            let part = task % parts;
            job.forward(head / shape.heads, head % shape.heads, (part * QUERIES..shape.seq).step_by(parts * QUERIES));
        });
        Ok(())
    });
}

pub(super) fn backward(stream: &Stream, shape: Shape, forward: &Forward<View>, backward: &Backward<View>) {
    let job = Job::new(shape, forward);
    let threads = stream.threads();
    let [d_out, dq, dk, dv] = [backward.d_out, backward.dq, backward.dk, backward.dv].map(View::host);
    let views = Backward { d_out, dq, dk, dv };
    stream.enqueue_host(move || {
        job.check_bounds()?;
        threads.for_each(shape.batch * shape.kv_heads, |task| {
            let batch = task / shape.kv_heads;
            let kv_head = task % shape.kv_heads;
            let keys_and_values = job.keys_and_values(batch, kv_head);
            // The heads of a group run side by side, and their shares of dk and dv are added in their order.
            let shares: Vec<_> = (0..shape.group()).map(|_| OnceLock::new()).collect();
            threads.for_each(shape.group(), |member| {
                let head = kv_head * shape.group() + member;
                shares[member].get_or_init(|| job.backward(&views, batch, head, &keys_and_values));
            });
            let sums = shares.into_iter().filter_map(OnceLock::into_inner).reduce(|mut sums, share| {
                for (sum, share) in sums.iter_mut().zip(&share) {
                    simd::add_to(sum, share);
                }
                sums
            });
            for (view, sum) in [&views.dk, &views.dv].into_iter().zip(sums.iter().flatten()) {
                // SAFETY: the stream's order keeps other work away, and this head is this task's alone.
                unsafe { Head::new(view, shape, batch, kv_head) }.store(0, sum);
            }
        });
        Ok(())
    });
}

/// A pass that is running on its stream. Its outputs overlap neither each other nor an input.
struct Job {
    shape: Shape,
    views: Forward<HostView>,
}

impl Job {
    fn new(shape: Shape, views: &Forward<View>) -> Self {
        let [q, k, v, out, lse] = [views.q, views.k, views.v, views.out, views.lse].map(View::host);
        let [starts, ends] = [views.starts, views.ends].map(|view| view.map(View::host));
        let dropout = views.dropout.map(|(params, keys)| (params, keys.host()));
        Self { shape, views: Forward { q, k, v, out, lse, starts, ends, dropout } }
    }

    /// One sequence's starts or ends.
    fn bounds<'a>(&self, view: &'a Option<HostView>, batch: usize) -> Option<&'a [u32]> {
        // SAFETY: nothing writes an input while the job runs.
        let bounds = unsafe { view.as_ref()?.slice() };
        Some(&bounds[batch * self.shape.seq..][..self.shape.seq])
    }

    fn check_bounds(&self) -> Result<()> {
        let seq = self.shape.seq as u32;
        for batch in 0..self.shape.batch {
            let mut least = 0;
            for (position, &start) in (0..).zip(self.bounds(&self.views.starts, batch).unwrap_or_default()) {
                ensure!(
                    (least..=position).contains(&start),
                    "attention: token {position} of sequence {batch} has the start {start}, which must be from {least} \
                     (the start before it) to {position} (its own position)"
                );
                least = start;
            }
            let mut previous = 0;
            for (position, &end) in (0..).zip(self.bounds(&self.views.ends, batch).unwrap_or_default()) {
                let least = previous.max(position + 1);
                ensure!(
                    (least..=seq).contains(&end),
                    "attention: token {position} of sequence {batch} has the end {end}, which must be from {least} \
                     (past its own position, and no less than the end before it) to {seq} (the sequence's length)"
                );
                previous = end;
            }
        }
        Ok(())
    }

    /// The positions of a tile's queries. Lanes past the end of the sequence repeat its last one.
    fn queries(&self, first_query: usize) -> Lanes<usize> {
        array::from_fn(|lane| (first_query + lane).min(self.shape.seq - 1))
    }

    fn mask(&self, batch: usize, first_query: usize) -> Mask {
        let Shape { seq, window, causal, .. } = self.shape;
        let starts = self.bounds(&self.views.starts, batch);
        let ends = self.bounds(&self.views.ends, batch);
        let first = |query: usize| {
            let start = starts.map_or(0, |starts| starts[query]);
            start.max((query + 1).saturating_sub(window) as u32)
        };
        let last = |query: usize| {
            let end = ends.map_or(seq, |ends| ends[query] as usize);
            if causal { query as u32 } else { end.min(query + window) as u32 - 1 }
        };
        let queries = self.queries(first_query);
        Mask { first: queries.map(first), last: queries.map(last) }
    }

    fn dropout(&self, batch: usize, head: usize, first_query: usize) -> Option<TileDropout> {
        let (params, keys) = self.views.dropout.as_ref()?;
        // SAFETY: nothing writes an input while the job runs.
        let keys = unsafe { keys.slice() };
        let seeds = self.queries(first_query).map(|query| params.row_seed(keys, batch * self.shape.seq + query));
        Some(TileDropout {
            params: *params,
            head: head as u32,
            first_query: first_query as u32,
            multipliers: seeds.map(|seed| seed.multiplier),
            offsets: seeds.map(|seed| seed.offset),
        })
    }

    fn lse(&self, batch: usize, head: usize, query: usize) -> *mut f32 {
        self.views.lse.pointer::<f32>().wrapping_add((batch * self.shape.heads + head) * self.shape.seq + query)
    }

    fn sequence_panel(&self) -> Panel {
        Panel::zeros(self.shape.seq.next_multiple_of(ROWS), padded_width(self.shape))
    }

    fn keys_and_values(&self, batch: usize, kv_head: usize) -> [Panel; 2] {
        [&self.views.k, &self.views.v].map(|view| {
            let mut panel = self.sequence_panel();
            // SAFETY: nothing writes an input while the job runs.
            unsafe { Head::new(view, self.shape, batch, kv_head) }.load(0, &mut panel);
            panel
        })
    }

    /// Computes the tiles of one head that start at `first_queries`, which no other task has.
    fn forward(&self, batch: usize, head: usize, first_queries: impl Iterator<Item = usize>) {
        let shape = self.shape;
        let width = padded_width(self.shape);
        // SAFETY: nothing writes q, and the tiles of `out` that are stored are this task's alone.
        let [q, out] = [&self.views.q, &self.views.out].map(|view| unsafe { Head::new(view, shape, batch, head) });
        let [k, v] = self.keys_and_values(batch, head / shape.group());
        let mut rows = Panel::zeros(QUERIES, width);
        let [mut q_t, mut out_t, mut scores_t] = [width, width, KEYS].map(|rows| Panel::zeros(rows, QUERIES));
        for first_query in first_queries {
            q.load(first_query, &mut rows);
            softmax::scale_lanes(&mut rows, &[shape.scale(); QUERIES]);
            rows.transpose_into(&mut q_t);
            out_t.fill(0.0);
            let mask = self.mask(batch, first_query);
            let dropout = self.dropout(batch, head, first_query);
            let mut softmax = Softmax::EMPTY;
            for (key, count) in key_chunks(&mask) {
                let scores = scores_t.rows_mut(0, count);
                multiply(scores, k.left(key), &q_t, shape.head_dim, false);
                softmax::hide(scores, key, &mask);
                softmax::weigh(scores, &mut out_t, &mut softmax);
                if let Some(dropout) = &dropout {
                    softmax::drop_out(scores, key, dropout);
                }
                multiply(&mut out_t, v.left(key).t(), &scores_t, count, true);
            }
            softmax::scale_lanes(&mut out_t, &softmax.sum.map(f32::recip));
            out_t.transpose_into(&mut rows);
            out.store(first_query, &rows);
            for (lane, query) in (0..QUERIES).zip(first_query..shape.seq) {
                // SAFETY: the element lies inside `lse`, and belongs to this task's tile.
                unsafe { *self.lse(batch, head, query) = softmax.top[lane] + softmax.sum[lane].ln() };
            }
        }
    }

    /// Stores dq of one head, which no other task has, and returns its shares of dk and dv.
    fn backward(&self, views: &Backward<HostView>, batch: usize, head: usize, [k, v]: &[Panel; 2]) -> [Panel; 2] {
        let shape = self.shape;
        let width = padded_width(self.shape);
        let heads = [&self.views.q, &self.views.out, &views.d_out, &views.dq];
        // SAFETY: nothing writes an input, and this head of dq is this task's alone.
        let [q, out, d_out, dq] = heads.map(|view| unsafe { Head::new(view, shape, batch, head) });
        let mut dk = self.sequence_panel();
        let mut dv = self.sequence_panel();
        let [mut q_rows, mut d_out_rows, mut rows] = array::from_fn(|_| Panel::zeros(QUERIES, width));
        let [mut q_t, mut d_out_t, mut dq_t] = array::from_fn(|_| Panel::zeros(width, QUERIES));
        let [mut p_t, mut ds_t] = array::from_fn(|_| Panel::zeros(KEYS, QUERIES));
        for first_query in (0..shape.seq).step_by(QUERIES) {
            q.load(first_query, &mut q_rows);
            softmax::scale_lanes(&mut q_rows, &[shape.scale(); QUERIES]);
            q_rows.transpose_into(&mut q_t);
            d_out.load(first_query, &mut d_out_rows);
            d_out_rows.transpose_into(&mut d_out_t);
            out.load(first_query, &mut rows);
            let delta = softmax::row_products(&rows, &d_out_rows, shape.head_dim);
            let mask = self.mask(batch, first_query);
            let dropout = self.dropout(batch, head, first_query);
            let queries = QUERIES.min(shape.seq - first_query);
            // SAFETY: the elements lie inside `lse`, which nothing writes.
            let lse = self.queries(first_query).map(|query| unsafe { *self.lse(batch, head, query) });
            dq_t.fill(0.0);
            for (key, count) in key_chunks(&mask) {
                let p = p_t.rows_mut(0, count);
                let ds = ds_t.rows_mut(0, count);
                multiply(p, k.left(key), &q_t, shape.head_dim, false);
                multiply(ds, v.left(key), &d_out_t, shape.head_dim, false);
                softmax::hide(p, key, &mask);
                if let Some(dropout) = &dropout {
                    softmax::drop_out(ds, key, dropout);
                }
                softmax::differentiate(p, ds, &lse, &delta);
                if let Some(dropout) = &dropout {
                    softmax::drop_out(p, key, dropout);
                }
                multiply(&mut dq_t, k.left(key).t(), &ds_t, count, true);
                multiply(dk.rows_mut(key, count), ds_t.left(0), &q_rows, queries, true);
                multiply(dv.rows_mut(key, count), p_t.left(0), &d_out_rows, queries, true);
            }
            softmax::scale_lanes(&mut dq_t, &[shape.scale(); QUERIES]);
            dq_t.transpose_into(&mut rows);
            dq.store(first_query, &rows);
        }
        [dk, dv]
    }
}

/// The first key and the length of each chunk that a tile of queries meets.
fn key_chunks(mask: &Mask) -> impl Iterator<Item = (usize, usize)> {
    let start = mask.first[0] as usize / ROWS * ROWS;
    let end = (mask.last[QUERIES - 1] as usize + 1).next_multiple_of(ROWS);
    (start..end).step_by(KEYS).map(move |key| (key, KEYS.min(end - key)))
}
