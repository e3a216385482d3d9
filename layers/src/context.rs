//! One micro-batch on the device, as a layer sees it.

use std::ops::Range;

use flatshard_fsdp::{DeviceMesh, MeshAxis};
use flatshard_kernels::{Result, Stream, View, ops};

use crate::buffer::{Buffer, Buffers};
use crate::handles::Rows;
use crate::layers::experts::Balance;
use crate::parallel::Scope;

/// The size of one micro-batch, and which of the [`LayoutBuffers`] it fills.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Extent {
    pub sequences: usize,
    pub seq_length: usize,
    pub samples: usize,
    /// Whether a sequence may hold several samples, or padding.
    pub is_divided: bool,
    /// Whether positions do anything but count up in each sequence.
    pub has_positions: bool,
    pub is_training: bool,
    /// Whether linear layers add their adapters.
    pub adapts: bool,
    /// If attention goes by spans of tokens: how many there are, and the tokens of the longest.
    pub spans: Option<[usize; 2]>,
    pub mesh: DeviceMesh,
}

/// How a micro-batch's tokens belong together. Every rank has all rows.
#[derive(Debug)]
pub(crate) struct LayoutBuffers {
    /// `[tokens, 1]`
    pub positions: Buffer,
    /// `[tokens, 1]`: where each token's sample starts in its sequence.
    pub sample_starts: Buffer,
    /// `[tokens, 1]`: where it ends, if attention or a layer of the caller's may look ahead.
    pub sample_ends: Option<Buffer>,
    /// `[tokens, 1]`: 1 for a real token and 0 for padding, if a layer of the caller's may ask.
    pub attention_mask: Option<Buffer>,
    /// `[tokens, 2]` and `[samples, 2]`: each row's 64 random bits, if there is any dropout.
    pub dropout_keys: Option<[Buffer; 2]>,
    /// `[tokens, words]`: a [`TokenSpan`](ops::TokenSpan) in each of its first rows, if the model generates.
    pub spans: Option<Buffer>,
    pub balance: Balance,
}

/// What every layer's forward and backward pass is given.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub(crate) buffers: &'a Buffers,
    pub(crate) layout: &'a LayoutBuffers,
    pub(crate) extent: Extent,
    /// Whether the backward pass will read what this run saves. With recomputation, it does not in the first run.
    pub(crate) saves: bool,
}

impl<'a> Context<'a> {
    /// How many sequences the micro-batch has. Their tokens' rows lie one sequence after the other.
    pub fn sequences(self) -> usize {
        self.extent.sequences
    }

    /// How many tokens each sequence has.
    pub fn seq_length(self) -> usize {
        self.extent.seq_length
    }

    /// Whether a backward pass can follow, and dropout is on.
    pub fn is_training(self) -> bool {
        self.extent.is_training
    }

    /// For each token, a `u32`: where in its sequence its sample starts. A stretch of padding counts as a sample.
    /// `None` if each sequence is one sample without padding.
    pub fn sample_starts(self) -> Result<Option<View<'a>>> {
        self.if_divided(Some(self.layout.sample_starts))
    }

    /// The same for one past where it ends.
    pub fn sample_ends(self) -> Result<Option<View<'a>>> {
        self.if_divided(self.layout.sample_ends)
    }

    /// For each token, a `u32`: 1 if it is real, and 0 if it is padding. `None` where the starts are.
    pub fn attention_mask(self) -> Result<Option<View<'a>>> {
        self.if_divided(self.layout.attention_mask)
    }

    fn if_divided(self, buffer: Option<Buffer>) -> Result<Option<View<'a>>> {
        buffer.filter(|_| self.extent.is_divided).map(|buffer| Ok(self.view(buffer)?.read_only())).transpose()
    }

    /// The rows of a buffer that this micro-batch takes.
    pub fn view(self, buffer: Buffer) -> Result<View<'a>> {
        self.buffers.matrix(buffer, self.rows_in(buffer.scope, buffer.per).len(), buffer.cols)
    }

    /// A buffer with all rows, and their padding. See Note [Rows are cut across ranks].
    pub(crate) fn padded(self, buffer: Buffer) -> Result<View<'a>> {
        self.buffers.matrix(buffer, self.padded_rows(buffer.per), buffer.cols)
    }

    /// Some rows of such a buffer.
    pub(crate) fn part(self, buffer: Buffer, scope: Scope) -> Result<View<'a>> {
        self.padded(buffer)?.slice_rows(self.rows_in(scope, buffer.per))
    }

    /// Writes such a buffer, with `filler` in its padding.
    pub(crate) fn write(self, stream: &Stream, buffer: Buffer, values: &[u32], filler: u32) -> Result<()> {
        let to = self.padded(buffer)?;
        let mut padded = values.to_vec();
        padded.resize(to.len(), filler);
        stream.write(to, &padded)
    }

    pub(crate) fn zero_padding(self, stream: &Stream, buffer: Buffer) -> Result<()> {
        let padding = self.rows(buffer.per)..self.padded_rows(buffer.per);
        if padding.is_empty() { Ok(()) } else { ops::fill(stream, self.padded(buffer)?.slice_rows(padding)?, 0.0) }
    }

    pub(crate) fn mesh(self) -> DeviceMesh {
        self.extent.mesh
    }

    /// The ranks that work on the micro-batch together.
    pub(crate) fn model_parallel_size(self) -> usize {
        self.mesh().model_parallel_size()
    }

    /// This rank's rows. Those of `Whole` leave the padding out.
    pub(crate) fn rows_in(self, scope: Scope, rows: Rows) -> Range<usize> {
        let gathered = self.mesh().share(MeshAxis::Context, self.padded_rows(rows));
        let own = self.mesh().share(MeshAxis::Tensor, gathered.len());
        match scope {
            Scope::Own => gathered.start + own.start..gathered.start + own.end,
            Scope::Gathered => gathered,
            Scope::Whole => 0..self.rows(rows),
        }
    }

    pub(crate) fn padded_rows(self, rows: Rows) -> usize {
        self.rows(rows).next_multiple_of(self.model_parallel_size())
    }

    pub(crate) fn rows(self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.extent.sequences * self.extent.seq_length,
            Rows::Samples => self.extent.samples,
        }
    }
}
