//! The second half of a block: norm, one matmul up, SwiGLU or GELU, and one matmul down.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::{Result, ops};

use super::fp8::{Fp8Linear, Role};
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
        let shape = |inputs, role| Shape { inputs, bias: config.biases.mlp, role };
        Self {
            norm: Norm::declare(params, unit, &name(norm), config.hidden),
            up: Linear::declare(params, unit, &up, shape(config.hidden, Role::Up)),
            down: Linear::declare(params, unit, &[(name(down), config.hidden)], shape(config.intermediate, Role::Down)),
        }
    }

    /// From `normed` to the last value that the backward pass needs.
    pub fn forward_up(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        self.up.forward(unit, frame, saved, frame.rows(frame.shared.normed)?, frame.rows(saved.up)?)
    }

    /// From there to `residual`.
    pub fn forward_down(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        let fp8 = self.down.fp8(unit, frame, saved)?;
        activate(unit, frame, saved, fp8.as_ref())?;
        self.down.multiply(unit, fp8, frame.rows(frame.shared.activated)?, frame.rows(frame.shared.residual)?)
    }

    /// What the backward pass needs of that: in FP8, the quantized activation.
    pub fn recompute_down(&self, unit: &Unit, frame: Frame, saved: &Saved) -> Result<()> {
        self.down.fp8(unit, frame, saved)?.map_or(Ok(()), |fp8| activate(unit, frame, saved, Some(&fp8)))
    }

    /// Takes the gradient of the residual stream from after this half of the block to before it.
    pub fn backward(&self, unit: &BackwardUnit, frame: Frame, saved: &Saved) -> Result<()> {
        let (stream, up, activated) = (unit.stream(), frame.rows(saved.up)?, frame.rows(frame.shared.activated)?);
        let (d_residual, normed) = (frame.rows(frame.shared.residual)?, frame.rows(frame.shared.normed)?);
        let gradient = self.down.backward(unit, self.down.fp8(unit, frame, saved)?, d_residual, activated, false)?;

        // `up` becomes its own gradient, and `activated` turns from a gradient back into the value, if that is needed.
        let (fp8, again) = (self.up.fp8(unit, frame, saved)?, gradient.needs_input().then_some(activated));
        let fused = fp8.as_ref().filter(|_| again.is_none() && frame.config.family == Family::Llama);
        let scale = fused.map(|fp8| fp8.gradient_scale);
        match (frame.config.family, scale) {
            (Family::Llama, Some(scale)) => ops::swiglu_backward_fitting(stream, up, activated, scale),
            (Family::Llama, None) => ops::swiglu_backward(stream, up, activated, again),
            (Family::Gpt2, _) => ops::gelu_backward(stream, up, activated, again),
        }?;
        gradient.accumulate(unit, activated)?;

        let gradient = self.up.backward(unit, fp8, up, normed, scale.is_some())?;
        self.norm.backward_into_residual(unit, frame, frame.rows(saved.middle)?, gradient.needs_input())?;
        gradient.accumulate(unit, normed)
    }
}

/// Writes `activated`, and hands it to the `next` layer if that is in FP8.
fn activate(unit: &Unit, frame: Frame, saved: &Saved, next: Option<&Fp8Linear>) -> Result<()> {
    let (stream, up, activated) = (unit.stream(), frame.rows(saved.up)?, frame.rows(frame.shared.activated)?);
    match (frame.config.family, next) {
        (Family::Llama, Some(next)) => ops::swiglu_fitting(stream, up, activated, next.input_scale),
        (Family::Llama, None) => ops::swiglu(stream, up, activated),
        (Family::Gpt2, _) => {
            ops::gelu(stream, up, activated)?;
            next.map_or(Ok(()), |next| ops::fit_scale(stream, activated, next.input_scale))
        }
    }?;
    next.map_or(Ok(()), |next| next.take_input(activated))
}
