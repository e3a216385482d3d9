//! Sampling on a CPU.

use std::collections::BTreeSet;

use super::{Draw, Sampler};
use crate::ops::IGNORED;
use crate::ops::rows::{Rows, on_cpu};
use crate::{Result, Stream, View};

pub(super) fn sample(stream: &Stream, sampler: Sampler, views: [View; 4]) -> Result<()> {
    let [logits, draws, marked, tokens] = Rows::all(views);
    on_cpu(stream, move |pool| {
        let [_, vocab] = logits.shape();
        let draws: &[Draw] = bytemuck::cast_slice(draws.slice::<u32>(0, 0..draws.shape()[1]));
        let marked = marked.slice::<u32>(0, 0..marked.shape()[1]);
        pool.for_pieces(logits.shape(), vocab, |row, _, [scores]| {
            logits.load(row, 0, scores);
            let token = sampler.choose(scores, draws[row], marked);
            tokens.modify(0, row..row + 1, |slot: &mut [u32]| slot[0] = token);
        });
        Ok(())
    })
}

impl Sampler {
    fn choose(self, scores: &mut [f32], draw: Draw, marked: &[u32]) -> u32 {
        if !scores.iter().all(|&logit| logit < f32::INFINITY) {
            return IGNORED;
        }
        let mut marked = marked.iter().skip(draw.first_marked as usize).map(|&token| token as usize);
        for token in BTreeSet::from_iter(marked.by_ref().take(draw.penalised as usize)) {
            if let Some(score) = scores.get_mut(token) {
                *score = if *score < 0.0 { *score * self.repetition_penalty } else { *score / self.repetition_penalty };
            }
        }
        for token in marked.take(draw.banned as usize) {
            if let Some(score) = scores.get_mut(token) {
                *score = f32::NEG_INFINITY;
            }
        }
        let top = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        if !top.is_finite() {
            return IGNORED;
        }
        if self.temperature == 0.0 {
            return scores.iter().position(|&score| score == top).map_or(IGNORED, |token| token as u32);
        }

        for score in &mut *scores {
            *score = (*score - top) / self.temperature;
        }
        let least = self.least_kept(scores).max(-LARGEST_NOISE);
        let weight = |&score: &f32| if score >= least { score.exp() } else { 0.0 };
        let packs = scores.chunks(PACK).map(|pack| pack.iter().map(weight).sum());
        let first = PACK * draw_among(packs, draw.key, 0);
        (first + draw_among(scores[first..].iter().take(PACK).map(weight), draw.key, TOKEN_NOISE)) as u32
    }

    /// Of scores whose highest is 0.
    fn least_kept(self, scores: &[f32]) -> f32 {
        let by_min_p = self.min_p.ln();
        let has_top_k = (1..scores.len()).contains(&(self.top_k as usize));
        if !has_top_k && self.top_p >= 1.0 {
            return by_min_p;
        }
        let mut kept = scores.to_vec();
        let falling = |a: &f32, b: &f32| b.total_cmp(a);
        if has_top_k {
            let last = *kept.select_nth_unstable_by(self.top_k as usize - 1, falling).1;
            kept.retain(|&score| score >= last);
        }
        kept.sort_unstable_by(falling);
        let weight = |score: f32| f64::from(score).exp();
        let mut missing = f64::from(self.top_p) * kept.iter().copied().map(weight).sum::<f64>();
        let mut least = 0.0;
        for score in kept {
            least = score;
            missing -= weight(score);
            if missing <= 0.0 {
                break;
            }
        }
        least.max(by_min_p)
    }
}

/// No two noises differ by more, with room for a pack's other tokens.
const LARGEST_NOISE: f32 = 29.0;
const PACK: usize = 8;
/// The counters from here on serve the tokens of a pack.
const TOKEN_NOISE: u32 = 1 << 31;

fn draw_among(weights: impl Iterator<Item = f32>, key: [u32; 2], first_counter: u32) -> usize {
    let kept = weights.enumerate().filter(|&(_, weight)| weight > 0.0);
    let noisy = kept.map(|(index, weight)| (index, weight.ln() + gumbel(key, first_counter + index as u32)));
    noisy.reduce(|best, next| if next.1 > best.1 { next } else { best }).map_or(0, |(index, _)| index)
}

/// As in kernel.cu.
fn gumbel(key: [u32; 2], counter: u32) -> f32 {
    let mix = |x: u32| {
        let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
        let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
        x ^ (x >> 16)
    };
    let bits = mix(mix(counter ^ key[0]).wrapping_add(key[1]));
    let uniform = ((bits as f32 + 0.5) / 4_294_967_296.0).min(1.0 - f32::EPSILON);
    -(-(-uniform).ln_1p()).ln()
}
