//! A head's logits as the caller sees them: with all words, for any of the micro-batch's rows.

use std::fmt;
use std::ops::Range;

use flatshard_fsdp::{Element, MeshAxis, Unit};
use flatshard_kernels::{Result, View, ensure};

use super::{Head, LOGITS_ALIGNMENT, chunks};
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::parallel::{AllRows, Scope};

/// The rows of [`GatheredLogits`]. Training with the head's own loss never uses them, so they are few.
const GATHERED_ROWS: usize = 128;

/// Room to put logits together where ranks share a micro-batch.
pub(super) struct GatheredLogits {
    /// `[ranks × rows, words]`: each rank's logits, of which it has written the part that it can compute.
    parts: Buffer,
    /// `[rows, padded vocabulary]`
    logits: Buffer,
}

impl GatheredLogits {
    pub fn declare(builder: &mut Builder, chunk: usize, vocab_size: usize, words: usize) -> Self {
        let ranks = builder.options.model_parallel_size();
        // The parts grow with the ranks along the context axis.
        let rows = chunk.min(GATHERED_ROWS.div_ceil(builder.options.context_parallel).max(GATHERED_ROWS / 8));
        Self {
            parts: builder.scratch_of("parts of logits", Element::Compute, ranks * rows, words),
            logits: builder.scratch_of(
                "gathered logits",
                Element::Compute,
                rows,
                vocab_size.next_multiple_of(LOGITS_ALIGNMENT),
            ),
        }
    }
}

/// A head's logits while its weight is gathered. They are computed on demand, a chunk of rows at a time.
///
/// Ranks that work on one micro-batch must all ask for the same rows.
pub struct Logits<'a> {
    head: &'a Head,
    unit: &'a Unit<'a>,
    cx: Context<'a>,
    /// The rows of the head's scope.
    pub(super) x: View<'a>,
    pub(super) weight: View<'a>,
}

impl<'a> Logits<'a> {
    pub(super) fn new(head: &'a Head, unit: &'a Unit<'a>, cx: Context<'a>, x: View<'a>) -> Result<Self> {
        Ok(Self { head, unit, cx, x: head.input(unit, cx, x)?, weight: head.weight.stored(unit, cx)? })
    }

    /// All rows, in the largest chunks that there is room for.
    pub fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        chunks(self.rows(), self.room())
    }

    /// Queues the logits of these rows, and returns them as `[rows, vocabulary]`. The next call overwrites them.
    pub fn compute(&self, rows: Range<usize>) -> Result<View<'a>> {
        ensure!(rows.start <= rows.end && rows.end <= self.rows(), "rows {rows:?} lie outside {self:?}");
        ensure!(
            rows.len() <= self.room(),
            "there is room for the logits of {} rows at once, not {}; see `Logits::chunks` and `ModelOptions::logits_at_once`",
            self.room(),
            rows.len()
        );
        match &self.head.gathered_logits {
            Some(room) => self.gather(room, rows),
            None => self.head.multiply(self.unit, self.cx, self.x.slice_rows(rows)?, self.weight),
        }
    }

    /// The same on the host, row by row. It waits for them.
    pub fn read(&self, rows: Range<usize>) -> Result<Vec<f32>> {
        crate::host::read_f32(self.unit.stream(), self.compute(rows)?)
    }

    /// Whether what [`Self::compute`] returns is all that the head's own loss would compute.
    pub(crate) fn are_local(&self) -> bool {
        self.head.gathered_logits.is_none()
    }

    fn rows(&self) -> usize {
        self.cx.rows(self.head.logits.per)
    }

    fn room(&self) -> usize {
        self.head.gathered_logits.as_ref().map_or(self.head.logits.rows, |room| room.logits.rows)
    }

    /// Each rank computes what it has of the rows and words, and all pick each block from the rank that had it.
    fn gather(&self, room: &GatheredLogits, rows: Range<usize>) -> Result<View<'a>> {
        let Self { head, unit, cx, .. } = *self;
        let mesh = cx.mesh();
        let ranks = cx.model_parallel_size();
        let tensor = mesh.size(MeshAxis::Tensor);
        let parts = cx.buffers.matrix(room.parts, ranks * rows.len(), room.parts.cols)?;
        let logits = cx.buffers.matrix(room.logits, rows.len(), room.logits.cols)?.slice_cols(0..head.vocab_size)?;

        // A rank's first row, its rows among those asked for, and its words.
        let block_of = |rank: usize| {
            let is_split = head.split.is_some();
            let first = if is_split { rank / tensor * self.x.rows() } else { rank * self.x.rows() };
            let [start, end] = [first, first + self.x.rows()].map(|row| row.clamp(rows.start, rows.end) - rows.start);
            let words = if is_split {
                mesh.share_of(MeshAxis::Tensor, rank % tensor, head.vocab_size)
            } else {
                0..head.vocab_size
            };
            (first, start..end, words)
        };
        let part_of = |rank: usize| {
            let (_, held, words) = block_of(rank);
            parts.slice_rows(rank * rows.len() + held.start..rank * rows.len() + held.end)?.slice_cols(0..words.len())
        };

        let own = mesh.index(MeshAxis::Context) * tensor + mesh.index(MeshAxis::Tensor);
        let (first, held, _) = block_of(own);
        if !held.is_empty() {
            let x = self.x.slice_rows(rows.start + held.start - first..rows.start + held.end - first)?;
            unit.stream().copy(head.multiply(unit, cx, x, self.weight)?, part_of(own)?)?;
        }
        AllRows::complete_view(unit, parts, Scope::Own)?;
        for rank in 0..ranks {
            let (_, held, words) = block_of(rank);
            unit.stream().copy(part_of(rank)?, logits.slice_rows(held)?.slice_cols(words)?)?;
        }
        Ok(logits)
    }
}

impl fmt::Debug for Logits<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Logits[{}, {}]", self.rows(), self.head.vocab_size)
    }
}
