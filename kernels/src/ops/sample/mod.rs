//! Draws the next token from each row of logits.
//!
//! Taking the highest of scores plus Gumbel noise draws from their softmax. A row does so twice, which takes an eighth
//! of the noise: for a pack of eight neighbouring tokens, by the logarithm of their joint weight, and then within it.
//!
//! The noise is a hash of the row's key and the pack or token. So a draw needs no generator's state, and a rounding in
//! one logit changes it only where two nearly tie.

mod cpu;
#[cfg(test)]
mod tests;

use bytemuck::{Pod, Zeroable};

use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("sample");

/// What one row draws with. It mirrors `Draw` in kernel.cu.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Draw {
    /// Random bits.
    pub key: [u32; 2],
    /// Where its tokens start among the marked ones.
    pub first_marked: u32,
    /// So many of those get the repetition penalty, once each however often they come.
    pub penalised: u32,
    /// So many that follow cannot be drawn.
    pub banned: u32,
}

impl Draw {
    /// Its `u32` elements.
    pub const WORDS: usize = size_of::<Self>() / size_of::<u32>();
}

/// The steps of Transformers, in its order. It mirrors `Sampler` in kernel.cu.
#[derive(Clone, Copy, Debug, PartialEq, bytemuck::NoUninit)]
#[repr(C)]
pub struct Sampler {
    /// Divides a penalised token's logit, or multiplies a negative one.
    pub repetition_penalty: f32,
    /// 0 takes the likeliest token, and the first of several.
    pub temperature: f32,
    /// Keeps so many of the likeliest, and those that tie with the last. 0 keeps all.
    pub top_k: u32,
    /// Keeps the fewest of the likeliest that have this probability together, and those that tie with the last.
    pub top_p: f32,
    /// Keeps those that are at least this share as likely as the likeliest.
    pub min_p: f32,
}

impl Sampler {
    /// The `u32` columns of the workspace.
    pub fn workspace_cols(vocab_size: usize) -> usize {
        2 * vocab_size.div_ceil(32)
    }

    /// Writes a token for each row of `logits`, or [`IGNORED`](super::IGNORED) if one is NaN or infinitely large, or
    /// none is left. `draws` and `workspace` have a row for each. `marked` holds tokens, and may name any number.
    pub fn sample(
        self,
        stream: &Stream,
        logits: View,
        draws: View,
        marked: View,
        workspace: View,
        tokens: View,
    ) -> Result<()> {
        let check = &Check::new("sample", stream);
        let rows = logits.rows();
        let vocab = logits.cols();
        check.float("logits", logits)?;
        ensure!((1..=1 << 30).contains(&vocab), "sample: {vocab} logits a token, not 1 to 2³⁰");
        ensure!(
            self.repetition_penalty > 0.0 && self.temperature >= 0.0 && self.top_p > 0.0 && self.min_p <= 1.0,
            "sample: {self:?} is out of range"
        );
        let draws = check.flat("draws", draws, DType::U32, rows * Draw::WORDS)?;
        let marked = check.flat("marked", marked, DType::U32, marked.len())?;
        let tokens = check.flat("tokens", tokens, DType::U32, rows)?;
        check.matrix("the workspace", workspace, DType::U32, [rows, Self::workspace_cols(vocab)])?;
        check.output("the workspace", workspace)?;
        check.output("tokens", tokens)?;
        check.apart(&[
            ("logits", logits),
            ("draws", draws),
            ("marked", marked),
            ("the workspace", workspace),
            ("tokens", tokens),
        ])?;
        let Some(cuda) = stream.cuda() else { return cpu::sample(stream, self, [logits, draws, marked, tokens]) };
        let kernel = SOURCE.kernel("sample", logits.dtype()).whole_packs(vocab, [Some(logits)]);
        let threads = vocab.div_ceil(8).next_multiple_of(32).min(1024);
        let sizes = [vocab as u32, marked.len().min(u32::MAX as usize) as u32];
        let [draws, marked, tokens] = [draws, marked, tokens].map(address);
        let [logits, workspace] = [logits, workspace].map(Matrix::of);
        kernel.launch(
            cuda,
            [rows, 1],
            threads,
            &[&logits, &draws, &marked, &workspace, &tokens, &sizes[0], &sizes[1], &self],
        )
    }
}
