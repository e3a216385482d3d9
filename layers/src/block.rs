//! One transformer block, which is one unit of the engine.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::{Result, View};

use crate::attention::{Attention, AttentionConfig};
use crate::buffer::Buffer;
use crate::builder::{Builder, RESIDUAL};
use crate::context::Context;
use crate::mlp::{Mlp, MlpConfig};
use crate::residual::{Norms, PendingAdd, Residual};
use crate::rope::Ropes;

/// Attention and then a feed-forward network, each within a residual connection.
#[derive(Clone, Debug, PartialEq)]
pub struct BlockConfig {
    /// The norms around attention.
    pub attention_norms: Norms,
    /// The first sublayer.
    pub attention: AttentionConfig,
    /// The norms around the feed-forward network.
    pub mlp_norms: Norms,
    /// The second sublayer.
    pub mlp: MlpConfig,
}

/// A transformer block.
#[derive(Debug)]
pub struct Block {
    pub(crate) unit: UnitId,
    attention: Residual<Attention>,
    mlp: Residual<Mlp>,
    /// `[tokens, hidden]`: what the feed-forward network adds to the hidden states.
    mlp_branch: Buffer,
}

impl Block {
    /// Declares its parameters in `unit`.
    pub fn declare(builder: &mut Builder, ropes: &mut Ropes, unit: UnitId, config: &BlockConfig) -> Self {
        let hidden = config.attention.qkv.inputs;
        let input = builder.block_input(hidden);
        let attention = Residual::declare(builder, unit, &config.attention_norms, input, |builder| {
            Attention::declare(builder, ropes, unit, &config.attention)
        });
        let after_attention = builder.saved("after attention", hidden);
        let mlp = Residual::declare(builder, unit, &config.mlp_norms, after_attention, |builder| {
            Mlp::declare(builder, unit, &config.mlp)
        });
        Self { unit, attention, mlp, mlp_branch: builder.scratch(RESIDUAL, hidden) }
    }

    /// `[tokens, hidden]`: the hidden states before the block.
    pub fn input(&self) -> Buffer {
        self.attention.input
    }

    /// Takes the hidden states from `pending`, or without that from [`Self::input`]. Returns those after the block.
    pub fn forward(&self, unit: &Unit, cx: Context, pending: Option<PendingAdd>) -> Result<PendingAdd> {
        let after_attention = self.forward_attention(unit, cx, pending)?;
        self.mlp.forward(unit, cx, Some(after_attention), cx.view(self.mlp_branch)?)?;
        Ok(PendingAdd { branch: self.mlp_branch, skip: self.mlp.input })
    }

    /// Computes the saved activations again from [`Self::input`]. It leaves the gradient of the hidden states alone.
    pub fn recompute(&self, unit: &Unit, cx: Context) -> Result<()> {
        let after_attention = self.forward_attention(unit, cx, None)?;
        self.mlp.recompute(unit, cx, Some(after_attention))
    }

    /// Attention's branch goes where its sum with the input will be, so it needs no memory of its own.
    fn forward_attention(&self, unit: &Unit, cx: Context, pending: Option<PendingAdd>) -> Result<PendingAdd> {
        self.attention.forward(unit, cx, pending, cx.view(self.mlp.input)?)?;
        Ok(PendingAdd { branch: self.mlp.input, skip: self.attention.input })
    }

    /// The gradient of the block's output, for the operation that writes it. See Note [The writer fits the FP8 scale].
    pub fn as_output_grad<'a>(&self, cx: Context<'a>, d_output: View<'a>) -> Result<View<'a>> {
        self.mlp.as_output_grad(cx, d_output)
    }

    /// Writes `d_input`, which may be `d_output`, and adds to all gradients. It overwrites `d_output`.
    pub fn backward(&self, unit: &BackwardUnit, cx: Context, d_output: View, d_input: View) -> Result<()> {
        self.mlp.backward(unit, cx, d_output, self.attention.as_output_grad(cx, d_output)?)?;
        self.attention.backward(unit, cx, d_output, d_input)
    }
}
