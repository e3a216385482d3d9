//! The first half of a block: norm, one matmul for queries, keys and values, attention, and the output matmul.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::{Result, View, ops};

use super::fp8::{Role, residual_gradient};
use super::linear::{Linear, Shape};
use super::norm::Norm;
use super::{Parameters, Saved};
use crate::buffers::Frame;
use crate::config::Family;

#[derive(Debug)]
pub(super) struct SelfAttention {
    pub norm: Norm,
    pub qkv: Linear,
    /// Qwen3's norms on each head's queries and keys.
    head_norms: Option<[Norm; 2]>,
    pub out: Linear,
    window: Option<usize>,
}

impl SelfAttention {
    pub fn declare(params: &mut Parameters, unit: UnitId, prefix: &str, block: usize) -> Self {
        let config = params.config;
        let (q, kv, name) = (config.q_width(), config.kv_width(), |name: &str| format!("{prefix}.{name}"));
        let (norm, qkv, out) = match config.family {
            Family::Llama => {
                let qkv = [("self_attn.q_proj", q), ("self_attn.k_proj", kv), ("self_attn.v_proj", kv)];
                ("input_layernorm", qkv.to_vec(), "self_attn.o_proj")
            }
            Family::Gpt2 => ("ln_1", vec![("attn.c_attn", 3 * q)], "attn.c_proj"),
        };
        let qkv: Vec<_> = qkv.into_iter().map(|(layer, outputs)| (name(layer), outputs)).collect();
        let qkv_shape = Shape { inputs: config.hidden, bias: config.biases.qkv, block, role: Role::Qkv };
        let out_shape = Shape { inputs: q, bias: config.biases.attention_out, block, role: Role::Out };
        Self {
            norm: Norm::declare(params, unit, &name(norm), config.hidden),
            qkv: Linear::declare(params, unit, &qkv, qkv_shape),
            head_norms: config.qk_norm.then(|| {
                ["self_attn.q_norm", "self_attn.k_norm"]
                    .map(|norm| Norm::declare(params, unit, &name(norm), config.head_dim))
            }),
            out: Linear::declare(params, unit, &[(name(out), config.hidden)], out_shape),
            window: config.windows[block],
        }
    }

    /// From `normed` to `output`.
    pub fn forward(&self, unit: &Unit, frame: Frame, saved: &Saved, output: View) -> Result<()> {
        let (qkv, attended) = (frame.rows(saved.qkv)?, frame.rows(saved.attended)?);
        self.qkv.forward(unit, frame, saved, frame.rows(frame.shared.normed)?, qkv)?;
        let [q, k] = split_qk(frame, self.rotate(unit, frame, qkv)?)?;
        let attention = frame.attention(self.window)?;
        let lse = frame.whole(saved.lse).slice(0..attention.lse_len())?;
        attention.forward(unit.stream(), q, k, values(frame, qkv)?, self.out.scales.input(frame, attended)?, lse)?;
        self.out.forward(unit, frame, saved, attended, output)
    }

    /// Takes the gradient of the residual stream from after this half of the block to before it.
    pub fn backward(&self, unit: &BackwardUnit, frame: Frame, saved: &Saved) -> Result<()> {
        let shared = frame.shared;
        let (qkv, attended, d_residual) =
            (frame.rows(saved.qkv)?, frame.rows(saved.attended)?, frame.rows(shared.residual)?);
        let (d_qkv, d_attended, normed) =
            (frame.rows(shared.d_qkv)?, frame.rows(shared.d_attended)?, frame.rows(shared.normed)?);
        self.out.backward(unit, frame, saved, d_residual, d_attended)?.accumulate(unit, attended)?;

        // Each part of `d_qkv` has its FP8 scale fitted by the last operation that writes it.
        let (last, has_norms) = (self.qkv.scales.gradient(frame, d_qkv)?, self.head_norms.is_some());
        let for_rope = if has_norms { d_qkv } else { last };
        let for_attention = if frame.config.rope.is_some() { d_qkv } else { for_rope };

        // Without head norms, the forward pass rotated the saved queries and keys in place.
        let rotated = if has_norms { self.rotate(unit, frame, qkv)? } else { qkv };
        let ([q, k], [dq, dk]) = (split_qk(frame, rotated)?, split_qk(frame, for_attention)?);
        let (v, dv) = (values(frame, qkv)?, values(frame, last)?);
        let attention = frame.attention(self.window)?;
        let lse = frame.whole(saved.lse).slice(0..attention.lse_len())?;
        let workspace = frame.whole(shared.attention_workspace).slice(0..attention.workspace_len())?;
        attention.backward(unit.stream(), q, k, v, attended, lse, d_attended, dq, dk, dv, workspace)?;
        if frame.config.rope.is_some() {
            ops::rope_backward(
                unit.stream(),
                joined_qk(frame, for_rope)?,
                frame.whole(shared.rope_table),
                frame.positions()?,
            )?;
        }
        for ((norm, x), dy) in self.head_norms.iter().flatten().zip(split_qk(frame, qkv)?).zip(split_qk(frame, last)?) {
            norm.backward_into(unit, frame, x, dy, dy)?;
        }

        let gradient = self.qkv.backward(unit, frame, saved, d_qkv, normed)?;
        let d_input = residual_gradient(frame, self.qkv.scales.block)?;
        self.norm.backward_into_residual(unit, frame, frame.rows(saved.input)?, d_input, gradient.needs_input())?;
        gradient.accumulate(unit, normed)
    }

    /// Applies the head norms and RoPE, where the model has them, and returns the queries and keys side by side.
    fn rotate<'a>(&self, unit: &Unit, frame: Frame<'a>, qkv: View<'a>) -> Result<View<'a>> {
        let qk = if self.head_norms.is_some() { frame.rows(frame.shared.normed_qk)? } else { joined_qk(frame, qkv)? };
        for ((norm, x), y) in self.head_norms.iter().flatten().zip(split_qk(frame, qkv)?).zip(split_qk(frame, qk)?) {
            norm.op(unit)?.forward(unit.stream(), x, y)?;
        }
        if frame.config.rope.is_some() {
            ops::rope(unit.stream(), qk, frame.whole(frame.shared.rope_table), frame.positions()?)?;
        }
        Ok(qk)
    }
}

fn joined_qk<'a>(frame: Frame, qkv: View<'a>) -> Result<View<'a>> {
    qkv.slice_cols(0..frame.config.q_width() + frame.config.kv_width())
}

fn split_qk<'a>(frame: Frame, qk: View<'a>) -> Result<[View<'a>; 2]> {
    let (q, kv) = (frame.config.q_width(), frame.config.kv_width());
    Ok([qk.slice_cols(0..q)?, qk.slice_cols(q..q + kv)?])
}

fn values<'a>(frame: Frame, qkv: View<'a>) -> Result<View<'a>> {
    qkv.slice_cols(qkv.cols() - frame.config.kv_width()..qkv.cols())
}
