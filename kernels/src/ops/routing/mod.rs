//! A mixture's router: each token's top-k experts, their order by expert, and the gradient of its logits.
//!
//! A **pick** is one token's choice of one expert, and pick `t × k + i` is token `t`'s `i`-th best.

mod cpu;
#[cfg(test)]
mod tests;

use super::IGNORED;
use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use super::rows::{Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("routing");

/// The tokens whose picks one block of a GPU counts and places.
const CHUNK: usize = 64;
/// A block has a warp for each token.
const WARPS: usize = 8;

/// What a router decides for one micro-batch. All are contiguous.
#[derive(Clone, Copy, Debug)]
pub struct Routing<'a> {
    /// `[tokens, experts]` in fp32: the softmax of the logits.
    pub probabilities: View<'a>,
    /// `[tokens, k]` in u32: the experts, from the best down. Of equal ones the first wins.
    pub picks: View<'a>,
    /// `[tokens, k]` in fp32: what their outputs are multiplied by.
    pub scores: View<'a>,
    /// Whether a token's scores are divided by their sum. Otherwise they are its probabilities.
    pub renormalizes: bool,
}

/// The picks in the order of their experts, and within an expert in their own. All are contiguous, and u32 unless said.
#[derive(Clone, Copy, Debug)]
pub struct Sorted<'a> {
    /// Each expert's rows are padded to a multiple of this.
    pub alignment: usize,
    /// `[experts + 1]`: where each expert's rows start, and the last one's end.
    pub offsets: View<'a>,
    /// `[experts]` in fp32: each expert's picks.
    pub counts: View<'a>,
    /// `[tokens, k]`: each pick's row, or [`IGNORED`].
    pub rows: View<'a>,
    /// [`Sorted::most_rows`]: each row's pick, or [`IGNORED`] for padding.
    pub sources: View<'a>,
}

impl Sorted<'_> {
    /// The rows that so many picks can take.
    pub fn most_rows(picks: usize, experts: usize, alignment: usize) -> usize {
        picks.saturating_add(experts.min(picks).saturating_mul(alignment - 1))
    }
}

impl Routing<'_> {
    /// The u32 elements that [`sort`](Self::sort) needs for its own use.
    pub fn workspace_len(tokens: usize, experts: usize) -> usize {
        tokens.div_ceil(CHUNK).saturating_mul(experts)
    }

    /// Writes the picks and the scores. A token whose `is_real` (u32) is 0 picks [`IGNORED`], and its probabilities
    /// become zeros.
    pub fn top_k(self, stream: &Stream, is_real: Option<View>) -> Result<()> {
        let check = &Check::new("top_k", stream);
        let [tokens, experts, k] = self.check(check)?;
        let Self { probabilities, picks, scores, renormalizes } = self;
        for (name, view) in [("probabilities", probabilities), ("picks", picks), ("scores", scores)] {
            check.output(name, view)?;
            if let Some(is_real) = is_real {
                check.apart(&[("is_real", is_real), (name, view)])?;
            }
        }
        let is_real = is_real.map(|is_real| check.flat("is_real", is_real, DType::U32, tokens)).transpose()?;
        if let Some(cuda) = stream.cuda() {
            let views = [Some(probabilities), is_real, Some(picks), Some(scores)].map(address);
            let [probabilities, is_real, picks, scores] = &views;
            let shape = self.shape();
            let kernel = SOURCE.kernel("top_k", DType::F32);
            let grid = [tokens.div_ceil(WARPS), 1];
            return kernel.launch(cuda, grid, 32 * WARPS, &[probabilities, is_real, picks, scores, &shape]);
        }
        let [probabilities, picks, scores] = Rows::all([probabilities, picks, scores]);
        let is_real = Rows::optional(is_real);
        on_cpu(stream, move |pool| {
            pool.for_tasks(tokens, experts * k, 0, |token, []| {
                let is_real = is_real.as_ref().is_none_or(|mask| mask.get::<u32>(0, token) != 0);
                if !is_real {
                    probabilities.modify(token, 0..experts, |row: &mut [f32]| row.fill(0.0));
                }
                picks.modify(token, 0..k, |picks: &mut [u32]| {
                    scores.modify(token, 0..k, |scores: &mut [f32]| match is_real {
                        true => cpu::top_k(probabilities.slice(token, 0..experts), renormalizes, picks, scores),
                        false => {
                            picks.fill(IGNORED);
                            scores.fill(0.0);
                        }
                    });
                });
            });
            Ok(())
        })
    }

    /// Writes all of `sorted`. Picks that name no expert get no row.
    pub fn sort(self, stream: &Stream, sorted: Sorted, workspace: View) -> Result<()> {
        let check = &Check::new("sort_picks", stream);
        let [tokens, experts, k] = self.check(check)?;
        let alignment = sorted.alignment;
        ensure!(alignment > 0, "sort_picks: the alignment must be at least 1");
        let most_rows = Sorted::most_rows(tokens * k, experts, alignment);
        ensure!(most_rows < 1 << 31, "sort_picks: {most_rows} rows pass the limit of 2^31");
        let picks = check.flat("picks", self.picks, DType::U32, tokens * k)?;
        let offsets = check.flat("offsets", sorted.offsets, DType::U32, experts + 1)?;
        let counts = check.flat("counts", sorted.counts, DType::F32, experts)?;
        let rows = check.flat("rows", sorted.rows, DType::U32, tokens * k)?;
        let sources = check.flat("sources", sorted.sources, DType::U32, most_rows)?;
        let workspace = check.flat("workspace", workspace, DType::U32, Self::workspace_len(tokens, experts))?;
        let all = [
            ("picks", picks),
            ("offsets", offsets),
            ("counts", counts),
            ("rows", rows),
            ("sources", sources),
            ("workspace", workspace),
        ];
        check.apart(&all)?;
        all[1..].iter().try_for_each(|&(name, view)| check.output(name, view))?;

        if let Some(cuda) = stream.cuda() {
            let [picks, offsets, counts, rows, sources, by_chunk] = &all.map(|(_, view)| address(view));
            let shape = self.shape();
            let kernel = |entry| SOURCE.kernel(entry, DType::F32);
            let chunks = [tokens.div_ceil(CHUNK), 1];
            let threads = experts.next_multiple_of(32).min(1024);
            let alignment = alignment as u32;
            let most_rows = most_rows as u32;
            kernel("count_picks").launch(cuda, chunks, threads, &[picks, by_chunk, &shape])?;
            kernel("scan_counts").launch(
                cuda,
                [1, 1],
                1024,
                &[by_chunk, counts, offsets, sources, &alignment, &most_rows, &shape],
            )?;
            return kernel("place_picks").launch(
                cuda,
                chunks,
                threads,
                &[picks, by_chunk, offsets, rows, sources, &shape],
            );
        }
        let [picks, offsets, counts, rows, sources] = Rows::all([picks, offsets, counts, rows, sources]);
        on_cpu(stream, move |_| {
            let order = cpu::Order::of(picks.slice(0, 0..tokens * k), experts, alignment, most_rows);
            counts.store(0, 0, &order.counts);
            for (to, values) in [(offsets, order.offsets), (rows, order.rows), (sources, order.sources)] {
                to.modify(0, 0..values.len(), |to: &mut [u32]| to.copy_from_slice(&values));
            }
            Ok(())
        })
    }

    /// Writes the gradient of the logits, in any float type.
    ///
    /// `dots` (fp32) holds for each of the `rows` of [`Sorted`] its score times that score's gradient. `balance` is a
    /// gradient that every token's probabilities get besides: `[experts]` in fp32, times a factor.
    pub fn backward(
        self,
        stream: &Stream,
        rows: View,
        dots: View,
        balance: Option<(View, f32)>,
        d_logits: View,
    ) -> Result<()> {
        let check = &Check::new("router_backward", stream);
        let [tokens, experts, k] = self.check(check)?;
        let Self { probabilities, picks, scores, renormalizes } = self;
        check.flat("rows", rows, DType::U32, tokens * k)?;
        let rows = rows.reshape(tokens, k)?;
        let dots = check.flat("dots", dots, DType::F32, dots.len())?;
        let factor = balance.map_or(0.0, |(_, factor)| factor);
        let balance = balance.map(|(view, _)| check.flat("balance", view, DType::F32, experts)).transpose()?;
        check.float("d_logits", d_logits)?;
        check.matrix("d_logits", d_logits, d_logits.dtype(), [tokens, experts])?;
        check.output("d_logits", d_logits)?;
        let inputs = [Some(probabilities), Some(picks), Some(scores), Some(rows), Some(dots), balance];
        for input in inputs.into_iter().flatten() {
            check.apart(&[("an input", input), ("d_logits", d_logits)])?;
        }

        let dots_len = dots.len();
        if let Some(cuda) = stream.cuda() {
            let [probabilities, picks, scores, rows, dots, balance] = &inputs.map(address);
            let shape = self.shape();
            let to = Matrix::of(d_logits);
            return SOURCE.kernel("router_backward", d_logits.dtype()).launch(
                cuda,
                [tokens.div_ceil(WARPS), 1],
                32 * WARPS,
                &[probabilities, picks, scores, rows, dots, &dots_len, balance, &factor, &to, &shape],
            );
        }
        let [probabilities, picks, scores, rows, dots, d_logits] =
            Rows::all([probabilities, picks, scores, rows, dots, d_logits]);
        let balance = Rows::optional(balance);
        on_cpu(stream, move |pool| {
            let dots: &[f32] = dots.slice(0, 0..dots_len);
            let balance = balance.as_ref().map(|balance| balance.slice::<f32>(0, 0..experts));
            pool.for_tasks(tokens, experts, experts, |token, [gradient]| {
                let dot = |&row: &u32| dots.get(row as usize).copied().unwrap_or(0.0);
                let token_of = cpu::Token {
                    probabilities: probabilities.slice(token, 0..experts),
                    picks: picks.slice(token, 0..k),
                    scores: scores.slice(token, 0..k),
                    dots: &Vec::from_iter(rows.slice::<u32>(token, 0..k).iter().map(dot)),
                };
                token_of.backward(renormalizes, balance, factor, gradient);
                d_logits.store(token, 0, gradient);
            });
            Ok(())
        })
    }

    /// Returns the tokens, the experts and k.
    fn check(self, check: &Check) -> Result<[usize; 3]> {
        let tokens = self.probabilities.rows();
        let experts = self.probabilities.cols();
        let k = self.picks.cols();
        ensure!((1..=experts).contains(&k), "a token cannot pick {k} of {experts} experts");
        ensure!(tokens.max(experts) <= 1 << 24, "{tokens} tokens or {experts} experts pass the limit of 2^24");
        let all = [("probabilities", self.probabilities), ("picks", self.picks), ("scores", self.scores)];
        for ((name, view), (dtype, cols)) in
            all.into_iter().zip([(DType::F32, experts), (DType::U32, k), (DType::F32, k)])
        {
            check.matrix(name, view, dtype, [tokens, cols])?;
            check.flat(name, view, dtype, tokens * cols)?;
        }
        check.apart(&all).map(|()| [tokens, experts, k])
    }

    fn shape(self) -> Shape {
        let [tokens, experts, k] =
            [self.picks.rows(), self.probabilities.cols(), self.picks.cols()].map(|size| size as u32);
        Shape { tokens, experts, k, renormalizes: self.renormalizes.into() }
    }
}

/// The same as `Shape` in kernel.cu.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Shape {
    tokens: u32,
    experts: u32,
    k: u32,
    renormalizes: u32,
}
