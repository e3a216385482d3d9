//! A language model's head and its cross-entropy, forward and backward in one.
//!
//! Note [The loss in the epilogue]
//! Turning logits into their gradient is a pass over the largest matrix of a step. In bf16 on Hopper there is none:
//!
//! 1. A small kernel computes each row's target logit `t`.
//! 2. The matmul's epilogue stores `E = exp(logits - t)`, and sums each row's part of a tile.
//! 3. A small kernel sums those to `Z`, and takes `Z` off the target's element. The gradient is now `E / Z`.
//! 4. The backward matmuls use `E` as it is. `1 / Z` goes into the rows of `dx`, and of a copy of `x`.
//!
//! bf16 has fp32's range, so `E` need not be near 1. If a logit is so far above `t` that it might overflow, the matmul
//! runs again with that row's maximum in place of `t`. The device decides that, so the host never waits.
//!
//! A rank with a part of the vocabulary shifts by its first logit where another has the target. In step 3 the ranks
//! exchange their sums, and each weighs its rows by its share of the probability.

mod fp8;
#[cfg(test)]
mod tests;

pub use self::fp8::Fp8Operands;
use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use super::matmul::check_product;
use super::matmul::hopper::{Gemm, RowSums};
use super::{VocabShard, cross_entropy, matmul};
use crate::cuda::{CudaStream, KernelArg};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, Write, ensure};

pub(super) static SOURCE: Source = source!("linear_cross_entropy", "../vocab_shard/statistics.cuh");

/// The threads of a block, which takes one row.
const THREADS: usize = 128;

/// The loss of `logits = x · weightᵀ`, as [`cross_entropy`] has it, and its gradient.
#[derive(Clone, Copy, Debug)]
pub struct LinearCrossEntropy<'a> {
    /// `[tokens, hidden]`
    pub x: View<'a>,
    /// `[vocabulary, hidden]`
    pub weight: View<'a>,
    /// A `u32` for each token.
    pub targets: View<'a>,
    /// An fp32 factor for each token.
    pub token_weights: Option<View<'a>>,
    /// Gets each token's loss, in fp32.
    pub losses: View<'a>,
    /// The multiple of the summed losses whose gradient is wanted.
    pub gradient_scale: f32,
    /// Gets that gradient for `x`.
    pub dx: View<'a>,
    /// Room for `[tokens, vocabulary]`, best with the columns rounded up to a multiple of 64.
    pub logits: View<'a>,
    /// Room of the shape and type of `x`.
    pub scaled_x: View<'a>,
    /// Room for [`Self::workspace_len`] fp32 elements.
    pub workspace: View<'a>,
    /// If `weight` has only some of the words. `dx` is then this rank's term of a sum.
    pub shard: Option<VocabShard<'a>>,
}

impl<'a> LinearCrossEntropy<'a> {
    /// The elements of [`Self::workspace`].
    pub fn workspace_len(tokens: usize, vocab: usize) -> usize {
        tokens.saturating_mul(RowSums::most_tiles(vocab.next_multiple_of(64)) + 3).saturating_add(1)
    }

    /// Writes the losses and `dx`. Returns `[dy, x]`, where `dyᵀ · x` is the weight's gradient.
    pub fn run(self, stream: &Stream) -> Result<[View<'a>; 2]> {
        let vocab = self.weight.rows();
        let logits = self.logits.slice_cols(0..vocab)?;
        let padded = self.logits.slice_cols(0..self.logits.cols().min(vocab.next_multiple_of(64)))?;
        if let Some(cuda) = stream.cuda()
            && let Some(gemm) = Gemm::for_exponentials(cuda, self.x.into(), self.weight.t(), padded)
        {
            let factors = self.run_epilogue(stream, cuda, &gemm, None)?;
            scale_rows(cuda, self.x, self.scaled_x, factors)?;
            matmul(stream, logits, self.weight, self.dx, Write::Set)?;
            scale_rows(cuda, self.dx, self.dx, factors)?;
            return Ok([logits, self.scaled_x]);
        }
        matmul(stream, self.x, self.weight.t(), logits, Write::Set)?;
        self.logits_to_gradient(stream, logits)?;
        matmul(stream, logits, self.weight, self.dx, Write::Set)?;
        Ok([logits, self.x])
    }

    fn logits_to_gradient(self, stream: &Stream, logits: View) -> Result<()> {
        let scale = Some(self.gradient_scale);
        match self.shard {
            Some(shard) => shard.cross_entropy(stream, logits, self.targets, self.token_weights, self.losses, scale),
            None => cross_entropy(stream, logits, self.targets, self.token_weights, self.losses, scale),
        }
    }

    /// Writes the losses and `E`, and returns each row's factor. It fits `fp8_scale` to their product.
    fn run_epilogue(
        self,
        stream: &Stream,
        cuda: &CudaStream,
        gemm: &Gemm,
        fp8_scale: Option<View>,
    ) -> Result<View<'a>> {
        let tokens = self.x.rows();
        let hidden = self.x.cols();
        let vocab = self.weight.rows();
        let check = Check::with_sizes("matmul_cross_entropy", stream, &[tokens, hidden, vocab]);
        self.check(&check, stream)?;
        let (row_sums, factors) = self.split_workspace()?;
        let exponentials = self.logits.slice_cols(0..vocab)?;

        let launch = |entry, arguments: &[&dyn KernelArg]| {
            SOURCE.kernel(entry, DType::BF16).launch(cuda, [tokens, 1], THREADS, arguments)
        };
        let [x, weight] = [self.x, self.weight].map(Matrix::of);
        let [targets, token_weights, losses] = [Some(self.targets), self.token_weights, Some(self.losses)].map(address);
        let [shifts, excess, flag] = [row_sums.shifts, row_sums.excess, row_sums.needs_second_pass].map(address);
        let first_word = self.shard.map_or(0, |shard| shard.first_word);
        launch("target_logits", &[&x, &weight, &targets, &hidden, &first_word, &vocab, &shifts, &excess, &flag])?;
        let tiles = gemm.launch_for_exponentials(cuda, row_sums)?;
        let [exponentials, sums] = [exponentials, row_sums.sums].map(Matrix::of);
        let [factors_at, fp8_scale] = [Some(factors), fp8_scale].map(address);
        let scale = self.gradient_scale;
        let Some(shard) = self.shard else {
            #[rustfmt::skip]
            launch("finish_losses", &[
                &exponentials, &sums, &tiles, &excess, &targets, &token_weights, &vocab, &scale, &losses, &factors_at,
                &fp8_scale,
            ])?;
            return Ok(factors);
        };

        shard.check(&check, tokens)?;
        let [own, all] = [shard.statistics, shard.all_statistics].map(address);
        #[rustfmt::skip]
        launch("shard_statistics", &[
            &exponentials, &sums, &tiles, &shifts, &excess, &targets, &first_word, &vocab, &own, &factors_at,
        ])?;
        (shard.all_gather)(shard.statistics, shard.all_statistics)?;
        let ranks = shard.check(&check, tokens)?;
        #[rustfmt::skip]
        launch("finish_shard_losses", &[
            &exponentials, &own, &all, &ranks, &targets, &token_weights, &first_word, &vocab, &scale, &losses,
            &factors_at, &fp8_scale,
        ])?;
        Ok(factors)
    }

    /// The epilogue's part, and each row's factor.
    fn split_workspace(self) -> Result<(RowSums<'a>, View<'a>)> {
        let tokens = self.x.rows();
        let column = |index: usize| self.workspace.slice(index * tokens..(index + 1) * tokens);
        let flag = Self::workspace_len(tokens, self.weight.rows()) - 1;
        let sums = self.workspace.slice(3 * tokens..flag)?;
        let row_sums = RowSums {
            shifts: column(0)?,
            excess: column(1)?,
            needs_second_pass: self.workspace.slice(flag..flag + 1)?,
            sums: sums.reshape(tokens, sums.len() / tokens)?,
        };
        Ok((row_sums, column(2)?))
    }

    fn check(self, check: &Check, stream: &Stream) -> Result<()> {
        let tokens = self.x.rows();
        let vocab = self.weight.rows();
        check_product(check, stream, self.x.into(), self.weight.t(), self.logits.slice_cols(0..vocab)?)?;
        check.elementwise(&[("x", Some(self.x))], &[("dx", Some(self.dx)), ("scaled_x", Some(self.scaled_x))])?;
        check.flat("targets", self.targets, DType::U32, tokens)?;
        if let Some(token_weights) = self.token_weights {
            check.flat("token_weights", token_weights, DType::F32, tokens)?;
        }
        check.flat("losses", self.losses, DType::F32, tokens)?;
        check.output("losses", self.losses)?;
        let needed = Self::workspace_len(tokens, vocab);
        ensure!(self.workspace.len() >= needed, "linear_cross_entropy: the workspace needs {needed} elements");
        check.flat("workspace", self.workspace, DType::F32, self.workspace.len())?;
        check.output("workspace", self.workspace)?;
        let Self { x, weight, targets, losses, logits, scaled_x, workspace, .. } = self;
        let written = [("losses", losses), ("logits", logits), ("scaled_x", scaled_x), ("workspace", workspace)];
        check.apart(&[&written[..], &[("x", x), ("weight", weight), ("targets", targets)]].concat())
    }
}

/// The views must have passed [`LinearCrossEntropy::check`].
fn scale_rows(cuda: &CudaStream, src: View, dst: View, factors: View) -> Result<()> {
    let arguments: [&dyn KernelArg; _] = [&Matrix::of(src), &Matrix::of(dst), &address(factors), &src.cols()];
    SOURCE.kernel("scale_rows", DType::BF16).launch(cuda, [src.rows(), 1], THREADS, &arguments)
}
