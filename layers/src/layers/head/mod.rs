//! A language model's head: a linear layer whose logits exist for one chunk of rows at a time.
//!
//! A chunk's logits turn into their own gradient. So its forward and backward pass both run in the backward visit.
//! Under tensor parallelism each rank has some of the words, for the rows of its whole group.

mod fp8;
mod logits;

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Element, Init, MeshAxis, Unit};
use flatshard_kernels::ops::{LinearCrossEntropy, VocabShard};
use flatshard_kernels::{Operand, Result, View, Write, ensure, ops};

use self::fp8::Fp8Head;
use self::logits::GatheredLogits;
pub use self::logits::Logits;
use super::linear::INIT_STD;
use super::padding::{PaddedValue, PaddedWeight, padded_side};
use super::weight::Weight;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32, Role, check_size};
use crate::context::Context;
use crate::parallel::{Pass, Scope, SequenceParallel};

/// Rows of logits start at multiples of this many elements, as tensor cores need.
const LOGITS_ALIGNMENT: usize = 64;
const DEFAULT_LOGITS: usize = 1 << 29;
/// Each chunk reads and writes the weight's whole gradient. With fewer rows, the matmul cannot hide that.
const FEWEST_FAST_ROWS: usize = 4096;
/// Those of a GPU's matmul.
const TILE_ROWS: usize = 256;

/// A linear layer without a bias, from hidden states to the logits of a large vocabulary.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LmHeadConfig {
    /// The module's name.
    pub name: String,
    /// The width of `x`.
    pub hidden_size: usize,
    /// The logits of a row.
    pub vocab_size: usize,
    /// The standard deviation of its initialisation.
    pub init_std: f32,
    /// The whole name of the embedding whose weight it uses, in place of one of its own.
    pub tied_to: Option<String>,
}

impl LmHeadConfig {
    /// With a weight of its own, which starts with a standard deviation of 0.02.
    pub fn new(name: impl Into<String>, hidden_size: usize, vocab_size: usize) -> Self {
        Self { name: name.into(), hidden_size, vocab_size, init_std: INIT_STD, tied_to: None }
    }

    /// Sets the standard deviation of its initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { init_std, ..self }
    }

    /// Uses the weight of the embedding with this name.
    #[must_use]
    pub fn tied_to(self, embedding: impl Into<String>) -> Self {
        Self { tied_to: Some(embedding.into()), ..self }
    }
}

pub(crate) struct Head {
    weight: Weight,
    vocab_size: usize,
    padded_x: PaddedValue,
    padded_dx: PaddedValue,
    fp8: Option<Fp8Head>,
    /// `[chunk, this rank's words, padded]`
    logits: Buffer,
    /// `[chunk, hidden]`
    scaled_x: Buffer,
    workspace: Buffer,
    split: Option<SplitVocabulary>,
    gathered_logits: Option<GatheredLogits>,
}

struct SplitVocabulary {
    rows: SequenceParallel,
    /// `[chunk, 2]`
    statistics: Buffer,
    /// `[ranks × chunk, 2]`
    all_statistics: Buffer,
}

impl SplitVocabulary {
    fn declare(builder: &mut Builder, hidden: usize, chunk: usize) -> Self {
        let ranks = builder.options.tensor_parallel;
        builder.collective(Pass::Backward, MeshAxis::Tensor, F32, 2 * ranks * builder.row_count());
        Self {
            rows: SequenceParallel::at_entry(builder, hidden),
            statistics: builder.scratch_of("statistics of logits", F32, chunk, 2),
            all_statistics: builder.scratch_of("all statistics of logits", F32, ranks * chunk, 2),
        }
    }
}

/// What a loss reads and writes besides its predictions. Each view has a row for each of those.
#[derive(Clone, Copy)]
pub(super) struct LossViews<'a> {
    pub targets: View<'a>,
    pub weights: Option<View<'a>>,
    pub losses: View<'a>,
}

impl LossViews<'_> {
    fn slice_rows(self, rows: &Range<usize>) -> Result<Self> {
        Ok(Self {
            targets: self.targets.slice_rows(rows.clone())?,
            weights: self.weights.map(|weights| weights.slice_rows(rows.clone())).transpose()?,
            losses: self.losses.slice_rows(rows.clone())?,
        })
    }
}

impl Head {
    /// Declares its parameters, for an `x` of `cols` columns.
    pub fn declare(builder: &mut Builder, config: &LmHeadConfig, cols: usize) -> Result<Self> {
        let &LmHeadConfig { ref name, hidden_size: hidden, vocab_size, .. } = config;
        ensure!(cols == hidden, "{name} takes {hidden} columns, and is given {cols}");
        check_size("vocab_size", vocab_size)?;
        let shape = [vocab_size, hidden];
        let role = builder.vocabulary_role(vocab_size);
        let is_split = role != Role::OnOwnRows;
        let id = match &config.tied_to {
            Some(embedding) => {
                let table = format!("{embedding}.weight");
                builder.tied_heads.push([format!("{}{name}.weight", builder.prefix), table.clone()]);
                builder.tied_param(&table, &shape, &role)?
            }
            None => builder.matrix(&format!("{name}.weight"), &shape, Init::normal(config.init_std), role),
        };
        builder.spec.embedding_or_output(id);
        if builder.options.allows_new_tokens {
            builder.spec.allow_new_rows(id);
        }
        let mut words = vocab_size;
        if is_split {
            builder.scope = Scope::Gathered;
            words = vocab_size.div_ceil(builder.options.tensor_parallel);
        }
        let chunk = chunk_rows(builder.row_count(), words, builder.options.logits_at_once);
        let padded_words = words.next_multiple_of(LOGITS_ALIGNMENT);
        let workspace_len = LinearCrossEntropy::workspace_len(chunk, words);
        let in_fp8 = builder.options.fp8_head && builder.is_trained(id);
        let inputs = padded_side(builder, hidden, hidden.min(words), in_fp8);
        let padding = (inputs > hidden).then(|| PaddedWeight::declare(builder, "weight", [words, inputs], Vec::new()));
        let shares_rows = builder.options.model_parallel_size() > 1;
        Ok(Self {
            weight: Weight { id, is_transposed: false, padding },
            vocab_size,
            padded_x: PaddedValue::declare(builder, "padded input", 1, hidden, inputs),
            padded_dx: PaddedValue::declare(builder, "padded output", 1, hidden, inputs),
            fp8: in_fp8.then(|| Fp8Head::declare(builder, chunk, inputs, padded_words)),
            logits: builder.scratch_of("logits", Element::Compute, chunk, padded_words),
            scaled_x: builder.backward_scratch("scaled input of a head", Element::Compute, chunk, inputs),
            workspace: builder.backward_scratch("workspace of a head", F32, 1, workspace_len),
            split: is_split.then(|| SplitVocabulary::declare(builder, hidden, chunk)),
            gathered_logits: shares_rows.then(|| GatheredLogits::declare(builder, chunk, vocab_size, padded_words)),
        })
    }

    /// The rows that it has logits for.
    pub fn scope(&self) -> Scope {
        self.logits.scope
    }

    /// For the caller, who sees all rows and all words.
    pub fn logits<'a>(&'a self, unit: &'a Unit<'a>, cx: Context<'a>, x: View<'a>) -> Result<Logits<'a>> {
        Logits::new(self, unit, cx, x)
    }

    /// Writes the losses of a cross-entropy, and no gradient.
    pub(super) fn losses(&self, unit: &Unit, cx: Context, x: View, loss: LossViews) -> Result<()> {
        let stream = unit.stream();
        let x = self.input(unit, cx, x)?;
        let weight = self.weight.stored(unit, cx)?;
        let all_gather = all_gather_of(unit);
        for rows in chunks(x.rows(), self.logits.rows) {
            let LossViews { targets, weights, losses } = loss.slice_rows(&rows)?;
            let logits = self.multiply(unit, cx, x.slice_rows(rows.clone())?, weight)?;
            match self.shard(cx, rows.len(), &all_gather)? {
                Some(shard) => shard.cross_entropy(stream, logits, targets, weights, losses, None)?,
                None => ops::cross_entropy(stream, logits, targets, weights, losses, None)?,
            }
        }
        Ok(())
    }

    /// Writes `dx`, and adds to the weight's gradient. `to_gradient` turns each chunk's logits into their gradient.
    pub fn backward(
        &self,
        unit: &BackwardUnit,
        cx: Context,
        x: View,
        dx: View,
        mut to_gradient: impl FnMut(Range<usize>, View) -> Result<()>,
    ) -> Result<()> {
        let logits = self.logits(unit, cx, x)?;
        let own_rows = cx.rows_in(self.scope(), self.logits.per);
        self.write_input_grad(unit, cx, dx, |dx| {
            if cx.model_parallel_size() > 1 {
                ops::fill(unit.stream(), dx, 0.0)?;
            }
            for rows in logits.chunks() {
                let chunk = logits.compute(rows.clone())?;
                to_gradient(rows.clone(), chunk)?;
                let own = rows.start.max(own_rows.start)..rows.end.min(own_rows.end);
                if own.is_empty() {
                    continue;
                }
                let dy = chunk.slice_rows(own.start - rows.start..own.end - rows.start)?.slice_cols(self.words(cx))?;
                let own = own.start - own_rows.start..own.end - own_rows.start;
                ops::matmul(unit.stream(), dy, logits.weight, dx.slice_rows(own.clone())?, Write::Set)?;
                self.weight.accumulate(unit, cx, dy.into(), logits.x.slice_rows(own)?.into())?;
            }
            Ok(())
        })
    }

    /// The same for a cross-entropy, whose losses it writes too.
    pub(super) fn backward_with_loss(
        &self,
        unit: &BackwardUnit,
        cx: Context,
        x: View,
        dx: View,
        loss: LossViews,
        loss_scale: f32,
    ) -> Result<()> {
        let stream = unit.stream();
        let x = self.input(unit, cx, x)?;
        let weight = self.weight.stored(unit, cx)?;
        if let Some(fp8) = &self.fp8 {
            fp8.write_weight(stream, cx, weight)?;
        }
        let all_gather = all_gather_of(unit);
        self.write_input_grad(unit, cx, dx, |dx| {
            for rows in chunks(x.rows(), self.logits.rows) {
                let LossViews { targets, weights, losses } = loss.slice_rows(&rows)?;
                let operation = LinearCrossEntropy {
                    x: x.slice_rows(rows.clone())?,
                    weight,
                    targets,
                    token_weights: weights,
                    losses,
                    gradient_scale: loss_scale,
                    dx: dx.slice_rows(rows.clone())?,
                    logits: cx.buffers.matrix(self.logits, rows.len(), self.logits.cols)?,
                    scaled_x: cx.buffers.matrix(self.scaled_x, rows.len(), x.cols())?,
                    workspace: cx.buffers.whole(self.workspace)?,
                    shard: self.shard(cx, rows.len(), &all_gather)?,
                };
                let [dy, x] = match &self.fp8 {
                    Some(fp8) => operation.run_in_fp8(stream, fp8.operands(cx, rows.len())?)?,
                    None => operation.run(stream)?.map(Operand::from),
                };
                self.weight.accumulate(unit, cx, dy, x)?;
            }
            Ok(())
        })
    }

    /// `x` as its matmuls take it.
    fn input<'a>(&self, unit: &Unit, cx: Context<'a>, x: View<'a>) -> Result<View<'a>> {
        let x = self.split.as_ref().map_or(Ok(x), |split| split.rows.gather(unit, cx, x))?;
        self.padded_x.read(unit.stream(), cx, x)
    }

    /// Has `write` write the gradient of that.
    fn write_input_grad(
        &self,
        unit: &Unit,
        cx: Context,
        dx: View,
        write: impl FnOnce(View) -> Result<()>,
    ) -> Result<()> {
        let Some(split) = &self.split else { return self.padded_dx.write(unit.stream(), cx, dx, write) };
        self.padded_dx.write(unit.stream(), cx, split.rows.partial(cx)?, write)?;
        split.rows.start_reduce_scatter(unit, cx, dx)?.wait()
    }

    /// This rank's logits for up to a chunk of rows.
    fn multiply<'a>(&self, unit: &Unit, cx: Context<'a>, x: View, weight: View) -> Result<View<'a>> {
        let logits = cx.buffers.whole(self.logits)?.slice_rows(0..x.rows())?.slice_cols(0..weight.rows())?;
        ops::matmul(unit.stream(), x, weight.t(), logits, Write::Set)?;
        Ok(logits)
    }

    /// Those of this rank.
    fn words(&self, cx: Context) -> Range<usize> {
        if self.split.is_some() { cx.mesh().share(MeshAxis::Tensor, self.vocab_size) } else { 0..self.vocab_size }
    }

    fn shard<'a>(
        &self,
        cx: Context<'a>,
        rows: usize,
        all_gather: &'a dyn Fn(View, View) -> Result<()>,
    ) -> Result<Option<VocabShard<'a>>> {
        let Some(split) = &self.split else { return Ok(None) };
        Ok(Some(VocabShard {
            first_word: self.words(cx).start,
            statistics: cx.buffers.matrix(split.statistics, rows, 2)?,
            all_statistics: cx.buffers.matrix(split.all_statistics, cx.mesh().size(MeshAxis::Tensor) * rows, 2)?,
            all_gather,
        }))
    }
}

fn all_gather_of(unit: &Unit) -> impl Fn(View, View) -> Result<()> {
    move |own, all| unit.group(MeshAxis::Tensor)?.start_all_gather(own, all)?.wait()
}

fn chunks(rows: usize, chunk: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(chunk).map(move |start| start..rows.min(start + chunk))
}

/// The rows of about equal chunks.
fn chunk_rows(rows: usize, vocab_size: usize, logits_at_once: Option<usize>) -> usize {
    let by_default = (DEFAULT_LOGITS / vocab_size).max(FEWEST_FAST_ROWS).min(2 * DEFAULT_LOGITS / vocab_size);
    let most = logits_at_once.map_or(by_default, |logits| logits / vocab_size).max(1);
    rows.div_ceil(rows.div_ceil(most)).next_multiple_of(TILE_ROWS).min(most).min(rows)
}
