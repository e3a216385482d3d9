//! The second half of a block: norm, one matmul up, SwiGLU or GELU, and one matmul down.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::{Result, View, ops};

use super::fp8::Role;
use super::linear::{Linear, Shape};
use super::norm::Norm;
use super::{Parameters, Saved};
use crate::buffers::Frame;
use crate::config::Family;

#[derive(Debug)]
pub(super) struct Mlp {
    pub norm: Norm,
    pub up: Linear,
    down: Linear,
}

impl Mlp {
    pub fn declare(params: &mut Parameters, unit: UnitId, prefix: &str, block: usize) -> Self {
        let (config, name) = (params.config, |name: &str| format!("{prefix}.{name}"));
        let (norm, up, down) = match config.family {
            Family::Llama => ("post_attention_layernorm", &["mlp.gate_proj", "mlp.up_proj"][..], "mlp.down_proj"),
            Family::Gpt2 => ("ln_2", &["mlp.c_fc"][..], "mlp.c_proj"),
        };
        let up: Vec<_> = up.iter().map(|layer| (name(layer), config.intermediate)).collect();
        let shape = |inputs, role| Shape { inputs, bias: config.biases.mlp, block, role };
        Self {
            norm: Norm::declare(params, unit, &name(norm), config.hidden),
            up: Linear::declare(params, unit, &up, shape(config.hidden, Role::Up)),
            down: Linear::declare(params, unit, &[(name(down), config.hidden)], shape(config.intermediate, Role::Down)),
        }
    }

    /// From `normed` to `saved.up` and `activated`.
    pub fn forward_up(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        let (stream, normed, up) = (unit.stream(), frame.rows(frame.shared.normed)?, frame.rows(saved.up)?);
        let activated = self.down.scales.input(frame, frame.rows(frame.shared.activated)?)?;
        if frame.config.family == Family::Llama && !frame.config.biases.mlp {
            let [a, b] = self.up.operands(unit, frame, saved, normed)?;
            return ops::matmul_swiglu(stream, a, b, up, activated);
        }
        self.up.forward(unit, frame, saved, normed, up)?;
        match frame.config.family {
            Family::Llama => ops::swiglu(stream, up, activated),
            Family::Gpt2 => ops::gelu(stream, up, activated),
        }
    }

    /// From there to `residual`.
    pub fn forward_down(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        self.down.forward(unit, frame, saved, frame.rows(frame.shared.activated)?, frame.rows(frame.shared.residual)?)
    }

    /// What the backward pass needs of that: in FP8, the quantized activation.
    pub fn recompute_down(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        self.down.fp8(unit, frame, saved)?.map_or(Ok(()), |fp8| fp8.take_input(frame.rows(frame.shared.activated)?))
    }

    /// Takes the gradient of the residual stream from after this half of the block to before it, in `d_middle`.
    pub fn backward(&self, unit: &BackwardUnit, frame: Frame, saved: &Saved, d_middle: View) -> Result<()> {
        let (stream, up, activated) = (unit.stream(), frame.rows(saved.up)?, frame.rows(frame.shared.activated)?);
        let (d_residual, normed) = (frame.rows(frame.shared.residual)?, frame.rows(frame.shared.normed)?);

        // `up` becomes its own gradient, and `activated` turns from a gradient back into the value, if that is needed.
        let d_up = self.up.scales.gradient(frame, up)?;
        let gradient = if frame.config.family == Family::Llama {
            self.down.backward_with(unit, frame, saved, d_residual, |a, b| {
                ops::matmul_swiglu_backward(stream, a, b, d_up, activated)
            })?
        } else {
            let gradient = self.down.backward(unit, frame, saved, d_residual, activated)?;
            ops::gelu_backward(stream, d_up, activated, gradient.needs_input().then_some(activated))?;
            gradient
        };
        gradient.accumulate(unit, activated)?;

        let gradient = self.up.backward(unit, frame, saved, up, normed)?;
        self.norm.backward_into_residual(unit, frame, frame.rows(saved.middle)?, d_middle, gradient.needs_input())?;
        gradient.accumulate(unit, normed)
    }
}
