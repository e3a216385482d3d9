//! One micro-batch's inputs.

mod inputs;
mod layout;
mod padding;
mod upload;

use flatshard_kernels::View;
use flatshard_kernels::ops::IGNORED;

pub(crate) use self::inputs::{Data, Input, InputKind};
pub(crate) use self::layout::{Layout, cut_span};
pub(crate) use self::padding::Padding;
pub use self::upload::mix;
pub(crate) use self::upload::{upload_layout, upload_spans};
use crate::handles::{Handle, Ids, Loss, Value};

/// What a batch gives data to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Receiver {
    Input(Handle),
    Value(Handle),
}

/// One micro-batch: sequences of equal length, and the data for a model's inputs. Matrices go row by row.
#[derive(Clone, Debug)]
#[must_use]
pub struct Batch<'a> {
    pub(crate) layout: Layout<'a>,
    pub(crate) data: Vec<(Receiver, Data<'a>)>,
}

impl<'a> Batch<'a> {
    /// The label of a row that does not count.
    pub const IGNORED: u32 = IGNORED;

    /// `sequences` sequences of `seq_length` tokens. Each is one sample.
    pub fn new(sequences: usize, seq_length: usize) -> Self {
        Self { layout: Layout { sequences, seq_length, ..Layout::default() }, data: Vec::new() }
    }

    /// The data for a [`Graph::input`](crate::Graph::input).
    pub fn input(self, input: Value, values: &'a [f32]) -> Self {
        self.with(Receiver::Value(input.handle), Data::Floats(values))
    }

    /// The same from the device, in any float type.
    pub fn input_on_device(self, input: Value, values: View<'a>) -> Self {
        self.with(Receiver::Value(input.handle), Data::OnDevice(values))
    }

    /// The data for [`Graph::ids`](crate::Graph::ids).
    pub fn ids(self, input: Ids, ids: &'a [u32]) -> Self {
        self.with(Receiver::Input(input.handle), Data::Ids(ids))
    }

    /// The right class of each row of a cross-entropy loss, or [`Batch::IGNORED`]. Nothing is shifted.
    pub fn labels(self, loss: Loss, labels: &'a [u32]) -> Self {
        self.with(Receiver::Input(Handle { index: loss.targets, ..loss.handle }), Data::Ids(labels))
    }

    /// The right values of a mean-squared loss.
    pub fn targets(self, loss: Loss, targets: &'a [f32]) -> Self {
        self.with(Receiver::Input(Handle { index: loss.targets, ..loss.handle }), Data::Floats(targets))
    }

    /// Packs several samples into a sequence, without attention between them. `positions` holds each token's place
    /// within its sample, so a 0 starts a sample.
    ///
    /// Only the samples are then bound by the model's declared length. One sequence may hold all the tokens of a
    /// micro-batch, so that none is padding.
    pub fn packed(mut self, positions: &'a [u32]) -> Self {
        self.layout.places = Some(positions);
        self
    }

    /// Gives RoPE or the position embeddings these positions, whatever each token attends to.
    pub fn position_ids(mut self, position_ids: &'a [u32]) -> Self {
        self.layout.position_ids = Some(position_ids);
        self
    }

    /// Is false for each token that is padding, before or after its sample. Those take no part in attention, pooling,
    /// a loss or a gradient, and nor does a sample that has only such tokens.
    pub fn attention_mask(mut self, is_real: &'a [bool]) -> Self {
        self.layout.attention_mask = Some(is_real);
        self
    }

    /// A number for each sample, such as its place in the data. Dropout then treats a sample alike in whichever
    /// micro-batch and rank it lies. Samples with equal numbers get equal masks within a step.
    pub fn sample_ids(mut self, ids: &'a [u64]) -> Self {
        self.layout.sample_ids = Some(ids);
        self
    }

    /// Evaluates the model under its adapters, as PEFT's `disable_adapter` does.
    pub fn without_adapters(mut self) -> Self {
        self.layout.skips_adapters = true;
        self
    }

    fn with(mut self, receiver: Receiver, data: Data<'a>) -> Self {
        self.data.push((receiver, data));
        self
    }
}
