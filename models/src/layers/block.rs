//! One transformer block, which is one unit of the engine.
//!
//! A block leaves its last residual addition to the next unit, whose first norm does it in the same kernel.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::Result;

use super::attention::SelfAttention;
use super::mlp::Mlp;
use super::{Parameters, fp8};
use crate::buffers::{self, Frame, Slot, Slots};
use crate::config::Family;
use crate::{Config, ModelOptions};

/// What a block's backward pass needs from its forward pass. Norm outputs and the MLP's activation are not here,
/// because the backward kernels make them again for no more than the cost of writing them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Saved {
    /// The residual stream before the block.
    pub input: Slot,
    pub qkv: Slot,
    pub attended: Slot,
    pub lse: Slot,
    /// The residual stream after attention.
    pub middle: Slot,
    pub up: Slot,
    pub fp8: fp8::Saved,
}

impl Saved {
    /// The activations of each block. Where they are recomputed or not needed, the blocks share them.
    pub fn declare(slots: &mut Slots, config: &Config, options: &ModelOptions) -> Vec<Self> {
        let lse_len = buffers::attention(config, options.sequences, options.seq_length).lse_len();
        let mut all: Vec<Self> = Vec::new();
        for layer in 0..config.layers() {
            let name = |name: &str| format!("layers.{layer} {name}");
            all.push(match all.first() {
                Some(&first) if options.forward_only => first,
                Some(&first) if options.recompute => {
                    Self { input: slots.per_token(&name("input"), config.hidden), ..first }
                }
                _ => Self {
                    input: slots.per_token(&name("input"), config.hidden),
                    qkv: slots.per_token(&name("qkv"), config.q_width() + 2 * config.kv_width()),
                    attended: slots.per_token(&name("attended"), config.q_width()),
                    lse: slots.f32(&name("lse"), 1, lse_len),
                    middle: slots.per_token(&name("middle"), config.hidden),
                    up: slots.per_token(&name("up"), config.up_width()),
                    fp8: fp8::Saved::declare(slots, config, options, layer),
                },
            });
        }
        all
    }
}

#[derive(Debug)]
pub(crate) struct Block {
    pub unit: UnitId,
    attention: SelfAttention,
    mlp: Mlp,
}

impl Block {
    pub fn declare(params: &mut Parameters, layer: usize) -> Self {
        let unit = params.spec.unit(format!("layers.{layer}"));
        let prefix = match params.config.family {
            Family::Llama => format!("model.layers.{layer}"),
            Family::Gpt2 => format!("transformer.h.{layer}"),
        };
        let attention = SelfAttention::declare(params, unit, &prefix, layer);
        Self { unit, attention, mlp: Mlp::declare(params, unit, &prefix, layer) }
    }

    /// `previous` is the block before this one. Without one, the input is already complete.
    pub fn forward(&self, unit: &Unit, frame: Frame, saved: &Saved, previous: Option<&Saved>) -> Result<()> {
        if previous.is_none() {
            fp8::Scales::clear(unit, frame)?;
        }
        self.fill(unit, frame, saved, previous)?;
        self.mlp.forward_down(unit, frame, saved)
    }

    /// Computes `saved` again from the block's input.
    pub fn recompute(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        self.fill(unit, frame, saved, None)?;
        self.mlp.recompute_down(unit, frame, saved)
    }

    /// Runs up to the MLP's activation. From a complete input it leaves `residual` alone, so it can run in the backward pass.
    fn fill(&self, unit: &Unit, frame: Frame, saved: &Saved, previous: Option<&Saved>) -> Result<()> {
        let (stream, norm) = (unit.stream(), self.attention.norm.op(unit)?);
        let (input, middle, normed) =
            (frame.rows(saved.input)?, frame.rows(saved.middle)?, frame.rows(frame.shared.normed)?);
        let (for_qkv, for_up) =
            (self.attention.qkv.scales.input(frame, normed)?, self.mlp.up.scales.input(frame, normed)?);
        match previous {
            Some(previous) => norm.add_forward(
                stream,
                frame.rows(frame.shared.residual)?,
                frame.rows(previous.middle)?,
                input,
                for_qkv,
            ),
            None => norm.forward(stream, input, for_qkv),
        }?;
        self.attention.forward(unit, frame, saved, middle)?;
        self.mlp.norm.op(unit)?.add_forward(stream, middle, input, middle, for_up)?;
        self.mlp.forward_up(unit, frame, saved)
    }

    pub fn backward(&self, unit: &BackwardUnit, frame: Frame, saved: &Saved) -> Result<()> {
        let d_middle = self.attention.out.scales.gradient(frame, frame.rows(frame.shared.residual)?)?;
        self.mlp.backward(unit, frame, saved, d_middle)?;
        self.attention.backward(unit, frame, saved)
    }
}
