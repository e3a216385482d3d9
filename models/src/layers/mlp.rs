//! The second half of a block: norm, one matmul up, SwiGLU or GELU, and one matmul down.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::{Result, ops};

use super::linear::{Linear, Shape};
use super::norm::Norm;
use super::{Parameters, Saved};
use crate::buffers::Frame;
use crate::config::Family;

#[derive(Debug)]
pub(super) struct Mlp {
    pub norm: Norm,
    up: Linear,
    down: Linear,
}

impl Mlp {
    pub fn declare(params: &mut Parameters, unit: UnitId, prefix: &str) -> Self {
        let (config, name) = (params.config, |name: &str| format!("{prefix}.{name}"));
        let (norm, up, down) = match config.family {
            Family::Llama => ("post_attention_layernorm", &["mlp.gate_proj", "mlp.up_proj"][..], "mlp.down_proj"),
            Family::Gpt2 => ("ln_2", &["mlp.c_fc"][..], "mlp.c_proj"),
        };
        let up: Vec<_> = up.iter().map(|layer| (name(layer), config.intermediate)).collect();
        let shape = |inputs, residual| Shape { inputs, bias: config.biases.mlp, residual };
        Self {
            norm: Norm::declare(params, unit, &name(norm), config.hidden),
            up: Linear::declare(params, unit, &up, shape(config.hidden, false)),
            down: Linear::declare(params, unit, &[(name(down), config.hidden)], shape(config.intermediate, true)),
        }
    }

    /// From `normed` to the last value that the backward pass needs.
    pub fn forward_up(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        self.up.forward(unit, frame.rows(frame.shared.normed)?, frame.rows(saved.up)?)
    }

    /// From there to `residual`.
    pub fn forward_down(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        let (up, activated) = (frame.rows(saved.up)?, frame.rows(frame.shared.activated)?);
        match frame.config.family {
            Family::Llama => ops::swiglu(unit.stream(), up, activated),
            Family::Gpt2 => ops::gelu(unit.stream(), up, activated),
        }?;
        self.down.forward(unit, activated, frame.rows(frame.shared.residual)?)
    }

    /// Takes the gradient of the residual stream from after this half of the block to before it.
    pub fn backward(&self, unit: &BackwardUnit, frame: Frame, saved: &Saved) -> Result<()> {
        let (up, activated) = (frame.rows(saved.up)?, frame.rows(frame.shared.activated)?);
        let (d_residual, normed) = (frame.rows(frame.shared.residual)?, frame.rows(frame.shared.normed)?);
        self.down.backward(unit, d_residual, activated)?;
        // `up` becomes its own gradient, and `activated` turns from a gradient back into the value.
        match frame.config.family {
            Family::Llama => ops::swiglu_backward(unit.stream(), up, activated, Some(activated)),
            Family::Gpt2 => ops::gelu_backward(unit.stream(), up, activated, Some(activated)),
        }?;
        self.down.accumulate(unit, d_residual, activated)?;
        self.up.backward(unit, up, normed)?;
        self.norm.backward_into_residual(unit, frame, frame.rows(saved.middle)?)?;
        self.up.accumulate(unit, up, normed)
    }
}
