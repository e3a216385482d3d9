//! One micro-batch, and the memory in which it is computed.

use flatshard_kernels::{Result, Stream, View, ops};

use crate::batch::Batch;
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, U32};

/// A [`Batch`] on the device. Each buffer is `[tokens, 1]`.
#[derive(Debug)]
pub struct Inputs {
    pub(crate) tokens: Buffer,
    pub(crate) targets: Buffer,
    /// Written only if the batch has positions of its own.
    pub(crate) positions: Buffer,
    /// Where each token's sample starts in the sequence. Written only if the batch is packed.
    pub(crate) sample_starts: Buffer,
}

impl Inputs {
    /// Declares the buffers.
    pub fn declare(builder: &mut Builder) -> Self {
        let mut ids = |name| builder.scratch_of(name, U32, builder.settings.tokens(), 1);
        Self {
            tokens: ids("tokens"),
            targets: ids("targets"),
            positions: ids("positions"),
            sample_starts: ids("sample starts"),
        }
    }
}

/// What every layer's forward and backward pass is given.
#[derive(Clone, Copy, Debug)]
pub struct Context<'a> {
    pub(crate) buffers: &'a Buffers,
    pub(crate) inputs: &'a Inputs,
    pub(crate) batch: Batch<'a>,
}

impl<'a> Context<'a> {
    /// `batch` must fit the buffers, as [`Decoder::context`](crate::Decoder::context) checks.
    pub fn new(buffers: &'a Buffers, inputs: &'a Inputs, batch: Batch<'a>) -> Self {
        Self { buffers, inputs, batch }
    }

    /// Before any layer runs: copies the batch to the device, and clears the FP8 scales.
    pub fn begin(self, stream: &Stream) -> Result<()> {
        stream.write(self.view(self.inputs.tokens)?, self.batch.tokens)?;
        stream.write(self.view(self.inputs.targets)?, self.batch.targets)?;
        if let Some(places) = self.batch.places {
            let starts: Vec<u32> = self.batch.columns().zip(places).map(|(column, place)| column - place).collect();
            stream.write(self.view(self.inputs.sample_starts)?, &starts)?;
        }
        if let Some(positions) = self.batch.positions() {
            stream.write(self.view(self.inputs.positions)?, positions)?;
        }
        let zeroed = self.buffers.zeroed();
        if !zeroed.is_empty() {
            ops::fill(stream, zeroed, 0.0)?;
        }
        Ok(())
    }

    /// How many tokens the micro-batch has.
    pub fn tokens(self) -> usize {
        self.batch.tokens.len()
    }

    /// The rows of a buffer that this micro-batch's tokens take.
    pub fn view(self, buffer: Buffer) -> Result<View<'a>> {
        self.buffers.matrix(buffer, self.tokens(), buffer.cols)
    }
}
