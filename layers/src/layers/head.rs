//! A language model's head: a linear layer whose logits exist for one chunk of rows at a time.
//!
//! A chunk's logits turn into their own gradient. So its forward and backward pass both run in the backward visit.

use std::fmt;
use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Element, Init, Unit};
use flatshard_kernels::ops::LinearCrossEntropy;
use flatshard_kernels::{Operand, Result, View, Write, ensure, ops};

use super::fp8_head::Fp8Head;
use super::linear::INIT_STD;
use super::padding::{PaddedValue, PaddedWeight, padded_side};
use super::weight::Weight;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32, check_size};
use crate::context::Context;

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
pub struct HeadConfig {
    /// The module's name.
    pub name: String,
    /// The logits of a row.
    pub vocab_size: usize,
    /// The standard deviation of its initialisation.
    pub init_std: f32,
    /// The whole name of the embedding whose weight it uses, in place of one of its own.
    pub tied_to: Option<String>,
}

impl HeadConfig {
    /// With a weight of its own, which starts with a standard deviation of 0.02.
    pub fn new(name: impl Into<String>, vocab_size: usize) -> Self {
        Self { name: name.into(), vocab_size, init_std: INIT_STD, tied_to: None }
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
    /// `[chunk, padded vocabulary]`
    logits: Buffer,
    /// `[chunk, hidden]`
    scaled_x: Buffer,
    workspace: Buffer,
}

/// A cross-entropy on a head's logits. Each view has a row for each of those.
#[derive(Clone, Copy)]
pub(super) struct CrossEntropy<'a> {
    pub targets: View<'a>,
    pub weights: Option<View<'a>>,
    pub losses: View<'a>,
    pub loss_scale: f32,
}

impl Head {
    pub fn declare(builder: &mut Builder, config: &HeadConfig, hidden: usize) -> Result<Self> {
        let vocab_size = config.vocab_size;
        check_size("vocab_size", vocab_size)?;
        let shape = [vocab_size, hidden];
        let id = match &config.tied_to {
            Some(embedding) => builder.tied_param(&format!("{embedding}.weight"), &shape)?,
            None => builder.matrix(&format!("{}.weight", config.name), &shape, Init::normal(config.init_std)),
        };
        if builder.options.allows_new_tokens {
            builder.spec.allow_new_rows(id);
        }
        let chunk = chunk_rows(builder.row_count(), vocab_size, builder.options.logits_at_once);
        let padded_vocab = vocab_size.next_multiple_of(LOGITS_ALIGNMENT);
        let workspace_len = LinearCrossEntropy::workspace_len(chunk, vocab_size);
        let in_fp8 = builder.options.fp8_head && builder.is_trained(id);
        let inputs = padded_side(builder, hidden, hidden.min(vocab_size), in_fp8);
        let padding = PaddedWeight::declare(builder, vocab_size, hidden, inputs);
        Ok(Self {
            weight: Weight { id, is_transposed: false, padding },
            vocab_size,
            padded_x: PaddedValue::declare(builder, "padded input", 1, hidden, inputs),
            padded_dx: PaddedValue::declare(builder, "padded output", 1, hidden, inputs),
            fp8: in_fp8.then(|| Fp8Head::declare(builder, chunk, inputs, padded_vocab)),
            logits: builder.scratch_of("logits", Element::Compute, chunk, padded_vocab),
            scaled_x: builder.backward_scratch("scaled input of a head", Element::Compute, chunk, inputs),
            workspace: builder.backward_scratch("workspace of a head", F32, 1, workspace_len),
        })
    }

    pub fn logits<'a>(&'a self, unit: &'a Unit<'a>, cx: Context<'a>, x: View<'a>) -> Result<Logits<'a>> {
        let x = self.padded_x.read(unit.stream(), cx, x)?;
        Ok(Logits { head: self, unit, cx, x, weight: self.weight.stored(unit, cx)? })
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
        self.padded_dx.write(unit.stream(), cx, dx, |dx| {
            for rows in logits.chunks() {
                let chunk = logits.compute(rows.clone())?;
                to_gradient(rows.clone(), chunk)?;
                ops::matmul(unit.stream(), chunk, logits.weight, dx.slice_rows(rows.clone())?, Write::Set)?;
                self.weight.accumulate(unit, cx, chunk.into(), logits.x.slice_rows(rows)?.into())?;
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
        loss: CrossEntropy,
    ) -> Result<()> {
        let stream = unit.stream();
        let logits = self.logits(unit, cx, x)?;
        let Logits { x, weight, .. } = logits;
        if let Some(fp8) = &self.fp8 {
            fp8.write_weight(stream, cx, weight)?;
        }
        self.padded_dx.write(stream, cx, dx, |dx| {
            for rows in logits.chunks() {
                let operation = LinearCrossEntropy {
                    x: x.slice_rows(rows.clone())?,
                    weight,
                    targets: loss.targets.slice_rows(rows.clone())?,
                    token_weights: loss.weights.map(|weights| weights.slice_rows(rows.clone())).transpose()?,
                    losses: loss.losses.slice_rows(rows.clone())?,
                    gradient_scale: loss.loss_scale,
                    dx: dx.slice_rows(rows.clone())?,
                    logits: cx.buffers.matrix(self.logits, rows.len(), self.logits.cols)?,
                    scaled_x: cx.buffers.matrix(self.scaled_x, rows.len(), x.cols())?,
                    workspace: cx.buffers.whole(self.workspace)?,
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
}

/// The rows of about equal chunks.
fn chunk_rows(rows: usize, vocab_size: usize, logits_at_once: Option<usize>) -> usize {
    let by_default = (DEFAULT_LOGITS / vocab_size).max(FEWEST_FAST_ROWS).min(2 * DEFAULT_LOGITS / vocab_size);
    let most = logits_at_once.map_or(by_default, |logits| logits / vocab_size).max(1);
    rows.div_ceil(rows.div_ceil(most)).next_multiple_of(TILE_ROWS).min(most).min(rows)
}

/// A head's logits while its weight is gathered. They are computed on demand, a chunk of rows at a time.
pub struct Logits<'a> {
    head: &'a Head,
    unit: &'a Unit<'a>,
    cx: Context<'a>,
    x: View<'a>,
    weight: View<'a>,
}

impl<'a> Logits<'a> {
    /// All rows, in the largest chunks that there is room for.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let rows = self.x.rows();
        let chunk = self.head.logits.rows;
        (0..rows).step_by(chunk).map(move |start| start..rows.min(start + chunk))
    }

    /// Queues the logits of these rows, and returns them as `[rows, vocabulary]`. The next call overwrites them.
    pub fn compute(&self, rows: Range<usize>) -> Result<View<'a>> {
        let Head { vocab_size, logits, .. } = *self.head;
        ensure!(
            rows.len() <= logits.rows,
            "there is room for the logits of {} rows at once, not {}; see `ModelOptions::logits_at_once`",
            logits.rows,
            rows.len()
        );
        let logits = self.cx.buffers.whole(logits)?.slice_rows(0..rows.len())?.slice_cols(0..vocab_size)?;
        ops::matmul(self.unit.stream(), self.x.slice_rows(rows)?, self.weight.t(), logits, Write::Set)?;
        Ok(logits)
    }

    /// The same on the host, row by row. It waits for them.
    pub fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        crate::host::read_f32(self.unit.stream(), self.compute(rows)?)
    }
}

impl fmt::Debug for Logits<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Logits[{}, {}]", self.x.rows(), self.head.vocab_size)
    }
}
