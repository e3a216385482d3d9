//! Linear layers on one input, multiplied as one.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::{Operand, Result, View, Write, ops};

use super::Parameters;
use crate::config::Family;

#[derive(Debug)]
pub(super) struct Linear {
    weight: ParamId,
    bias: Option<ParamId>,
    /// GPT-2 stores `[in, out]`.
    input_major: bool,
}

/// What the layers of a [`Linear`] have in common.
pub(super) struct Shape {
    pub inputs: usize,
    pub bias: bool,
    /// Whether the output joins the residual stream, for which GPT-2 starts with smaller weights.
    pub residual: bool,
}

impl Linear {
    /// Declares `layers`, given by name and outputs, with their outputs side by side.
    pub fn declare(params: &mut Parameters, unit: UnitId, layers: &[(String, usize)], shape: Shape) -> Self {
        let input_major = params.config.family == Family::Gpt2;
        let depth = if input_major && shape.residual { 2 * params.config.layers() } else { 1 };
        let init = Init::normal(params.config.init_std / (depth as f32).sqrt());
        let weight = merged(params, layers, |params, name, outputs| {
            let sides = if input_major { [shape.inputs, outputs] } else { [outputs, shape.inputs] };
            params.add(unit, format!("{name}.weight"), &sides, init)
        });
        let bias = |params: &mut Parameters, name: &str, outputs| {
            params.add(unit, format!("{name}.bias"), &[outputs], Init::constant(0.0))
        };
        Self { weight, bias: shape.bias.then(|| merged(params, layers, bias)), input_major }
    }

    pub fn forward(&self, unit: &Unit, x: View, y: View) -> Result<()> {
        let weight = unit.weight(self.weight)?;
        let weight = if self.input_major { Operand::from(weight) } else { weight.t() };
        ops::matmul(unit.stream(), x, weight, y, Write::Set)?;
        self.bias.map_or(Ok(()), |bias| ops::add_bias(unit.stream(), y, unit.weight(bias)?))
    }

    /// Writes the input's gradient. It is apart from [`Self::accumulate`] because the input is usually not kept: the
    /// kernel that takes `dx` further also makes the input again.
    pub fn backward(&self, unit: &Unit, dy: View, dx: View) -> Result<()> {
        let weight = unit.weight(self.weight)?;
        let weight = if self.input_major { weight.t() } else { Operand::from(weight) };
        ops::matmul(unit.stream(), dy, weight, dx, Write::Set)
    }

    /// Adds to the gradients of the weight and the bias.
    pub fn accumulate(&self, unit: &BackwardUnit, dy: View, x: View) -> Result<()> {
        let (left, right) = if self.input_major { (x, dy) } else { (dy, x) };
        unit.main_grad(self.weight)?.accumulate_matmul(left, right)?;
        self.bias.map_or(Ok(()), |bias| accumulate_rows(unit, bias, dy))
    }
}

/// Declares one parameter for each of `layers`, and returns them as one.
fn merged(
    params: &mut Parameters,
    layers: &[(String, usize)],
    declare: impl Fn(&mut Parameters, &str, usize) -> ParamId,
) -> ParamId {
    let ids: Vec<_> = layers.iter().map(|(name, outputs)| declare(params, name, *outputs)).collect();
    if let [only] = ids[..] { only } else { params.spec.adjacent(&ids) }
}

/// Adds the sum of `rows` to a vector's gradient.
pub(super) fn accumulate_rows(unit: &BackwardUnit, vector: ParamId, rows: View) -> Result<()> {
    unit.main_grad(vector)?.write_dense(|gradient, write| ops::sum_rows(unit.stream(), rows, gradient, write))
}
