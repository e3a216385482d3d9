//! The feed-forward sublayer: one matmul up, an activation, and one matmul down.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::{Result, View, ops};

use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::linear::{Linear, LinearConfig, WeightGrad};
use crate::residual::Sublayer;

/// The function between the two matmuls. GELU is its tanh approximation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `silu(gate) * up`
    SwiGlu,
    /// `gelu(gate) * up`
    GeGlu,
    /// `gelu(up)`
    Gelu,
}

/// A feed-forward network.
#[derive(Clone, Debug, PartialEq)]
pub struct MlpConfig {
    /// With a gated activation, its outputs are the gate and then the rest.
    pub up: LinearConfig,
    /// The function between the two.
    pub activation: Activation,
    /// Back to the hidden size.
    pub down: LinearConfig,
}

/// A feed-forward sublayer.
#[derive(Debug)]
pub struct Mlp {
    up_proj: Linear,
    activation: Activation,
    down_proj: Linear,
    /// `[tokens, up outputs]`, saved. The backward pass turns it into its gradient in place.
    up: Buffer,
    /// `[tokens, intermediate]`. It is not saved: the backward kernel makes it again, for the cost of writing it.
    activated: Buffer,
    /// `[tokens, intermediate]`
    d_activated: Buffer,
}

impl Mlp {
    /// Declares its parameters in `unit`.
    pub fn declare(builder: &mut Builder, unit: UnitId, config: &MlpConfig) -> Self {
        Self {
            up_proj: Linear::declare(builder, unit, &config.up),
            activation: config.activation,
            down_proj: Linear::declare(builder, unit, &config.down),
            up: builder.saved("up", config.up.outputs()),
            activated: builder.scratch("activated", config.down.inputs),
            d_activated: builder.scratch("activated", config.down.inputs),
        }
    }
}

impl Sublayer for Mlp {
    fn first(&self) -> &Linear {
        &self.up_proj
    }

    fn last(&self) -> &Linear {
        &self.down_proj
    }

    fn forward_to_last<'a>(&self, unit: &Unit, cx: Context<'a>, x: View) -> Result<View<'a>> {
        let stream = unit.stream();
        let up = cx.view(self.up)?;
        let activated = cx.view(self.activated)?;
        let output = self.down_proj.as_input(cx, activated)?;
        if self.activation == Activation::SwiGlu && !self.up_proj.has_bias() {
            let [x, weight] = self.up_proj.forward_operands(unit, cx, x)?;
            ops::matmul_swiglu(stream, x, weight, up, output)?;
            return Ok(activated);
        }
        self.up_proj.forward(unit, cx, x, up)?;
        match self.activation {
            Activation::SwiGlu => ops::swiglu(stream, up, output)?,
            Activation::GeGlu => ops::geglu(stream, up, output)?,
            Activation::Gelu => ops::gelu(stream, up, output)?,
        }
        Ok(activated)
    }

    fn backward<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>> {
        let stream = unit.stream();
        let activated = cx.view(self.activated)?;
        let d_up = cx.view(self.up)?;
        let up_to_d_up = self.up_proj.as_output_grad(cx, d_up)?;

        let unfused = |backward: fn(_, _, _, _) -> Result<()>| {
            let d_activated = cx.view(self.d_activated)?;
            let weight_grad = self.down_proj.backward(unit, cx, dy, d_activated)?;
            backward(stream, up_to_d_up, d_activated, weight_grad.needs_input().then_some(activated))?;
            Ok(weight_grad)
        };
        let weight_grad = match self.activation {
            Activation::SwiGlu => self.down_proj.backward_with(unit, cx, dy, |dy, weight| {
                ops::matmul_swiglu_backward(stream, dy, weight, up_to_d_up, activated)
            }),
            Activation::GeGlu => unfused(ops::geglu_backward),
            Activation::Gelu => unfused(ops::gelu_backward),
        }?;
        weight_grad.accumulate(unit, activated)?;
        self.up_proj.backward(unit, cx, d_up, dx)
    }
}
