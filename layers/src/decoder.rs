//! A decoder-only transformer, and its way through the engine's units: the embedding, each block, and the head.

use flatshard_fsdp::{MicroBatch, ModelSpec, Unit};
use flatshard_kernels::{Result, Stream, View, ensure};

use crate::batch::Batch;
use crate::block::{Block, BlockConfig};
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, Keep, RESIDUAL, Settings};
use crate::context::{Context, Inputs};
use crate::embedding::{Embedding, EmbeddingConfig};
use crate::head::{Head, HeadConfig};
use crate::rope::Ropes;

/// All that decides a model's math and the names of its tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct DecoderConfig {
    /// The first unit.
    pub embedding: EmbeddingConfig,
    /// The names within block `i` follow this and `.i.`.
    pub blocks_name: &'static str,
    /// At least one.
    pub blocks: Vec<BlockConfig>,
    /// The last unit.
    pub head: HeadConfig,
}

/// A decoder-only transformer.
#[derive(Debug)]
pub struct Decoder {
    settings: Settings,
    vocab_size: usize,
    inputs: Inputs,
    ropes: Ropes,
    embedding: Embedding,
    blocks: Vec<Block>,
    head: Head,
    /// `[tokens, hidden]`: the gradient of the hidden states, which each unit takes one step further back in place.
    d_hidden: Buffer,
    trains_embedding: bool,
    /// The backward pass ends with this block, unless the embedding trains: all before it is frozen.
    first_backward_block: usize,
}

impl Decoder {
    /// Declares its units and their parameters.
    pub fn declare(builder: &mut Builder, config: &DecoderConfig) -> Self {
        let unit = builder.unit("embedding", "");
        builder.spec.backward_without_weights(unit);
        let embedding = Embedding::declare(builder, unit, &config.embedding);
        let trains_embedding = builder.trains_any();
        if !trains_embedding {
            builder.spec.forward_only(unit);
        }

        let mut ropes = Ropes::default();
        let mut blocks = Vec::new();
        let mut first_backward_block = 0;
        for (index, block) in config.blocks.iter().enumerate() {
            let unit = builder.unit(&format!("layers.{index}"), &format!("{}.{index}.", config.blocks_name));
            blocks.push(Block::declare(builder, &mut ropes, unit, block));
            if !builder.trains_any() {
                builder.spec.forward_only(unit);
                first_backward_block = index + 1;
            }
        }

        let unit = builder.unit("head", "");
        Self {
            settings: builder.settings,
            vocab_size: config.embedding.vocab_size,
            head: Head::declare(
                builder,
                unit,
                &config.head,
                &config.embedding,
                config.head.is_tied.then_some(&embedding),
            ),
            inputs: Inputs::declare(builder),
            d_hidden: builder.scratch(RESIDUAL, config.embedding.hidden_size),
            ropes,
            embedding,
            blocks,
            trains_embedding,
            first_backward_block,
        }
    }

    /// Lets checkpoints with a smaller vocabulary load.
    pub fn allow_new_tokens(&self, spec: &mut ModelSpec) {
        spec.allow_new_rows(self.embedding.weight);
        spec.allow_new_rows(self.head.weight);
    }

    /// Fills the buffers that never change.
    pub fn initialise(&self, stream: &Stream, buffers: &Buffers) -> Result<()> {
        self.ropes.initialise(stream, buffers)
    }

    /// The last unit's layer.
    pub fn head(&self) -> &Head {
        &self.head
    }

    /// Checks that `batch` fits the model.
    pub fn context<'a>(&'a self, buffers: &'a Buffers, batch: Batch<'a>) -> Result<Context<'a>> {
        batch.check(self.vocab_size, self.settings.sequences, self.settings.seq_length)?;
        Ok(Context::new(buffers, &self.inputs, batch))
    }

    /// Visits each unit, and runs `at_head` after the final norm.
    pub fn forward<T>(
        &self,
        pass: &mut MicroBatch,
        cx: Context,
        at_head: impl FnOnce(&Unit) -> Result<T>,
    ) -> Result<T> {
        pass.forward(self.embedding.unit, |unit| {
            cx.begin(unit.stream())?;
            self.ropes.begin(unit.stream(), cx)?;
            self.embedding.forward(unit, cx, cx.view(self.blocks[0].input())?)
        })?;
        let mut hidden = pass.forward(self.blocks[0].unit, |unit| self.blocks[0].forward(unit, cx, None))?;
        for block in &self.blocks[1..] {
            hidden = pass.forward(block.unit, |unit| block.forward(unit, cx, Some(hidden)))?;
        }
        pass.forward(self.head.unit, |unit| {
            self.head.forward(unit, cx, hidden)?;
            at_head(unit)
        })
    }

    /// The backward pass of the tokens' losses. With `weights` on them, the caller has its own loss and reports it.
    pub fn backward(&self, pass: &mut MicroBatch, cx: Context, weights: Option<&[f32]>) -> Result<()> {
        let keep = self.settings.keep;
        ensure!(keep != Keep::Nothing, "the model was declared as forward_only, so it has no backward pass");
        let loss_scale = pass.loss_scale();
        let d_head_input = self.d_hidden_after(cx, self.blocks.len())?;
        pass.backward(self.head.unit, |unit| self.head.backward(unit, cx, weights, loss_scale, d_head_input))?;
        if weights.is_none() {
            pass.add_loss(self.head.losses(cx)?)?;
        }

        let d_hidden = cx.view(self.d_hidden)?;
        for (index, block) in self.blocks.iter().enumerate().skip(self.first_backward_block).rev() {
            // The activations that all blocks share still hold the last one's values.
            let is_last = index + 1 == self.blocks.len();
            pass.backward(block.unit, |unit| {
                if keep == Keep::BlockInputs && !is_last {
                    block.recompute(unit, cx)?;
                }
                block.backward(unit, cx, d_hidden, self.d_hidden_after(cx, index)?)
            })?;
        }
        if self.trains_embedding {
            pass.backward(self.embedding.unit, |unit| self.embedding.backward(unit, cx, d_hidden))?;
        }
        Ok(())
    }

    /// The gradient of the hidden states after this many blocks, for the operation that writes it.
    fn d_hidden_after<'a>(&self, cx: Context<'a>, blocks: usize) -> Result<View<'a>> {
        let d_hidden = cx.view(self.d_hidden)?;
        match self.blocks[..blocks].last() {
            Some(block) => block.as_output_grad(cx, d_hidden),
            None => Ok(d_hidden),
        }
    }
}
