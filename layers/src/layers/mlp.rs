//! The feed-forward sublayer: one matmul up, an activation, and one matmul down.

use flatshard_fsdp::{BackwardUnit, Element, Unit};
use flatshard_kernels::ops::{self, Activation, QuantizedGlu};
use flatshard_kernels::{Operand, Result, View, ensure};

use super::fp8::Given;
use super::linear::{Linear, LinearConfig, Partition, WeightGrad};
use super::padding::{Widths, padded};
use super::sublayer::Sublayer;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::parallel::Scope;

/// A feed-forward network.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct MlpConfig {
    /// If it is gated, its outputs are the gate and then the rest.
    pub up: LinearConfig,
    /// The function between the two.
    pub activation: Activation,
    /// Whether that is `activation(gate) * up`.
    pub is_gated: bool,
    /// Back to the hidden size.
    pub down: LinearConfig,
}

impl MlpConfig {
    /// `fc2(activation(fc1(x)))`, with those names after `name`, and with biases.
    pub fn new(name: impl Into<String>, hidden_size: usize, intermediate_size: usize, activation: Activation) -> Self {
        let name = name.into();
        Self {
            up: LinearConfig::new(format!("{name}.fc1"), hidden_size, intermediate_size),
            activation,
            is_gated: false,
            down: LinearConfig::new(format!("{name}.fc2"), intermediate_size, hidden_size),
        }
    }

    /// `down_proj(activation(gate_proj(x)) * up_proj(x))`, with those names after `name`, and with biases. With
    /// [`Activation::Silu`] that is SwiGLU.
    pub fn gated(
        name: impl Into<String>,
        hidden_size: usize,
        intermediate_size: usize,
        activation: Activation,
    ) -> Self {
        let name = name.into();
        let parts = ["gate_proj", "up_proj"].map(|part| (format!("{name}.{part}"), intermediate_size));
        Self {
            up: LinearConfig::merged(hidden_size, parts),
            activation,
            is_gated: true,
            down: LinearConfig::new(format!("{name}.down_proj"), intermediate_size, hidden_size),
        }
    }

    /// Sets whether its linear layers add a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { up: self.up.bias(bias), down: self.down.bias(bias), ..self }
    }

    /// Sets the standard deviation of its weights' initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { up: self.up.init_std(init_std), down: self.down.init_std(init_std), ..self }
    }

    /// Whether zeros can follow the gates and the ups, and are still zeros after the activation. See Note [Odd widths are
    /// padded].
    fn can_pad_intermediate(&self, intermediate: usize) -> bool {
        let keeps_zeros = self.is_gated || self.activation != Activation::Sigmoid;
        keeps_zeros && self.up.parts.iter().all(|&(_, outputs)| outputs == intermediate)
    }
}

pub(crate) struct Mlp {
    up_proj: Linear,
    activation: Activation,
    is_gated: bool,
    down_proj: Linear,
    /// `[tokens, up outputs]`, saved. The backward pass turns it into its gradient in place.
    up: Buffer,
    /// `[tokens, intermediate]`. It is not saved: the backward kernel makes it again, for the cost of writing it.
    activated: Buffer,
    /// `[tokens, intermediate]`
    d_activated: Buffer,
    /// For a gated unit in FP8, in the memory of those two.
    workspace: Buffer,
}

impl Mlp {
    /// Declares its parameters, for an `x` of `cols` columns.
    pub fn declare(builder: &mut Builder, config: &MlpConfig, cols: usize) -> Result<Self> {
        let up_width = config.up.out_features();
        let parts = if config.is_gated { 2 } else { 1 };
        ensure!(
            up_width.is_multiple_of(parts),
            "{} is gated, so its {up_width} outputs must be even",
            config.up.name()
        );
        let up_partition = Partition::by_outputs(builder, &config.up, cols, &vec![up_width / parts; parts])?;
        let down_partition = Partition::by_inputs(builder, &config.down, up_width / parts)?;
        let config = &MlpConfig { up: up_partition.local.clone(), down: down_partition.local.clone(), ..*config };
        builder.scope = Scope::Gathered;
        let mut intermediate = config.down.in_features;
        let mut up = Widths::of(builder, &config.up);
        let mut down = Widths::of(builder, &config.down);
        if config.can_pad_intermediate(intermediate) {
            intermediate = padded(builder, &config.up, intermediate).max(down.inputs);
            up = Widths { parts: vec![intermediate; parts], y: parts * intermediate, ..up };
            down = Widths { inputs: intermediate, x: intermediate, ..down };
        }
        let quantizes = config.is_gated && (config.up.uses_fp8(builder) || config.down.uses_fp8(builder));
        let workspace_len = if quantizes { QuantizedGlu::workspace_len(builder.row_count(), intermediate) } else { 0 };
        Ok(Self {
            up_proj: Linear::with_widths(builder, &up_partition, &up),
            activation: config.activation,
            is_gated: config.is_gated,
            down_proj: Linear::with_widths(builder, &down_partition, &down),
            up: builder.saved("up", up.y),
            activated: builder.scratch("activated", intermediate),
            d_activated: builder.scratch("activated", intermediate),
            workspace: builder.scratch_of("activated", Element::Compute, 1, workspace_len),
        })
    }

    fn quantized_glu<'a>(&self, cx: Context<'a>) -> Result<QuantizedGlu<'a>> {
        let workspace = cx.buffers.whole(self.workspace)?;
        Ok(QuantizedGlu { activation: self.activation, gate_up: cx.view(self.up)?, workspace })
    }

    /// Runs up to the last linear layer, saves what the backward pass needs, and returns that layer's input.
    fn activate<'a>(&self, unit: &Unit, cx: Context<'a>, x: View) -> Result<Given<'a>> {
        let stream = unit.stream();
        let up = cx.view(self.up)?;
        let activated = cx.view(self.activated)?;
        let output = self.down_proj.as_input(cx, activated)?;
        if self.is_gated && self.up_proj.is_bare_product() {
            if let Some(quantized) = self.down_proj.quantized_input(unit, cx)? {
                let [x, weight] = self.up_proj.forward_operands(unit, cx, x)?;
                self.quantized_glu(cx)?.forward(stream, x, weight, quantized)?;
                return Ok(Given::Quantized);
            }
            self.up_proj.multiply_with(unit, cx, x, |rows, x, weight| {
                ops::matmul_glu(
                    stream,
                    self.activation,
                    x,
                    weight,
                    up.slice_rows(rows.clone())?,
                    output.slice_rows(rows)?,
                )
            })?;
            return Ok(activated.into());
        }
        self.up_proj.multiply(unit, cx, x, up)?;
        if self.is_gated {
            ops::glu(stream, self.activation, up, output)?;
        } else {
            ops::activation(stream, self.activation, up, output)?;
        }
        Ok(activated.into())
    }
}

impl Sublayer for Mlp {
    fn first(&self) -> &Linear {
        &self.up_proj
    }

    fn last(&self) -> Option<&Linear> {
        Some(&self.down_proj)
    }

    fn write_output(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        self.down_proj.multiply(unit, cx, self.activate(unit, cx, x)?, y)
    }

    fn save_activations(&self, unit: &Unit, cx: Context, x: View) -> Result<()> {
        self.down_proj.save_input(unit, cx, self.activate(unit, cx, x)?)
    }

    fn input_grad<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>> {
        let stream = unit.stream();
        let activated = cx.view(self.activated)?;
        let d_up = cx.view(self.up)?;
        let up_to_d_up = self.up_proj.as_output_grad(cx, d_up)?;

        let is_fused = self.is_gated && self.down_proj.has_bare_input_grad();
        if is_fused
            && self.down_proj.quantized_input(unit, cx)?.is_some()
            && let Some(quantized) = self.up_proj.quantized_output_grad(unit, cx)?
        {
            let multiply =
                |_, dy: Operand, weight: Operand| self.quantized_glu(cx)?.backward(stream, dy, weight, quantized);
            self.down_proj.backward_with(unit, cx, dy, multiply)?.accumulate(unit, activated)?;
            return self.up_proj.input_grad(unit, cx, Given::Quantized, dx);
        }
        let weight_grad = if is_fused {
            self.down_proj.backward_with(unit, cx, dy, |rows, dy, weight| {
                let up = up_to_d_up.slice_rows(rows.clone())?;
                ops::matmul_glu_backward(stream, self.activation, dy, weight, up, activated.slice_rows(rows)?)
            })?
        } else {
            let d_activated = cx.view(self.d_activated)?;
            let weight_grad = self.down_proj.input_grad(unit, cx, dy, d_activated)?;
            let again = weight_grad.needs_input().then_some(activated);
            if self.is_gated {
                ops::glu_backward(stream, self.activation, up_to_d_up, d_activated, again)?;
            } else {
                ops::activation_backward(stream, self.activation, d_up, d_activated, up_to_d_up, again)?;
            }
            weight_grad
        };
        weight_grad.accumulate(unit, activated)?;
        self.up_proj.input_grad(unit, cx, d_up, dx)
    }
}
