//! One rank's experts, on rows that are sorted by expert.

use flatshard_fsdp::{BackwardUnit, Element, Init, ParamId, Unit};
use flatshard_kernels::ops::{self, Activation, Groups, Sorted};
use flatshard_kernels::{Result, View};

use super::config::Experts;
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, F32, Role};

pub(super) struct Mlps {
    gate_up_proj: ParamId,
    down_proj: ParamId,
    activation: Activation,
    /// `[rows, hidden]`: each stage's input, which gives way to its output.
    rows: Buffer,
    /// `[rows, 2 × intermediate]`, saved. The backward pass turns it into its gradient in place.
    gate_up: Buffer,
    /// `[rows, intermediate]`
    activated: Buffer,
    /// `[rows, intermediate]`
    d_activated: Buffer,
    /// `[rows, 1]`. See Note [A score's gradient needs no expert's output].
    dots: Buffer,
}

impl Mlps {
    /// With room for so many `picks`, whichever experts they go to.
    pub fn declare(builder: &mut Builder, config: &Experts, picks: usize) -> Self {
        let &Experts { ref name, hidden, intermediate, num_experts, activation, init_std, .. } = config;
        let mut matrices = |part: &str, rows, cols| {
            let name = format!("{name}.experts.{part}");
            builder.matrix(&name, &[num_experts, rows, cols], Init::normal(init_std), Role::Experts)
        };
        let gate_up_proj = matrices("gate_up_proj", 2 * intermediate, hidden);
        let down_proj = matrices("down_proj", hidden, intermediate);
        let rows = Sorted::most_rows(picks, num_experts / builder.options.expert_parallel, Groups::MOST_ALIGNMENT);
        Self {
            gate_up_proj,
            down_proj,
            activation,
            rows: builder.scratch_of("rows of experts", Element::Compute, rows, hidden),
            gate_up: builder.saved_of("gates and ups of experts", Element::Compute, rows, 2 * intermediate),
            activated: builder.scratch_of("activated", Element::Compute, rows, intermediate),
            d_activated: builder.backward_scratch("gradient of activated", Element::Compute, rows, intermediate),
            dots: builder.backward_scratch("dots of experts", F32, rows, 1),
        }
    }

    /// The most rows, their padding included.
    pub fn room(&self) -> usize {
        self.rows.rows
    }

    /// At work on so many rows.
    pub fn on<'a>(&'a self, buffers: &'a Buffers, groups: Groups<'a>, rows: usize) -> Result<BoundMlps<'a>> {
        // A model without a backward pass has no room for that pass's buffers.
        let view = |buffer: Buffer| buffers.matrix(buffer, rows.min(buffer.rows), buffer.cols);
        Ok(BoundMlps {
            layer: self,
            groups,
            rows: view(self.rows)?,
            gate_up: view(self.gate_up)?,
            activated: view(self.activated)?,
            d_activated: view(self.d_activated)?,
            dots: view(self.dots)?,
        })
    }
}

/// The stages of both passes, in their order.
pub(super) struct BoundMlps<'a> {
    layer: &'a Mlps,
    groups: Groups<'a>,
    pub rows: View<'a>,
    gate_up: View<'a>,
    activated: View<'a>,
    d_activated: View<'a>,
    pub dots: View<'a>,
}

impl BoundMlps<'_> {
    /// Saves all that the backward pass needs.
    pub fn activate(&self, unit: &Unit, x: View) -> Result<()> {
        let weights = unit.weight(self.layer.gate_up_proj)?.t();
        self.groups.matmul_glu(unit.stream(), self.layer.activation, x, weights, self.gate_up, self.activated)
    }

    /// To `rows`.
    pub fn write_outputs(&self, unit: &Unit) -> Result<()> {
        self.groups.matmul(unit.stream(), self.activated, unit.weight(self.layer.down_proj)?.t(), self.rows)
    }

    /// From `rows`, which holds `dy` times the scores. It writes the `dots`.
    pub fn down_backward(&self, unit: &BackwardUnit) -> Result<()> {
        let stream = unit.stream();
        let Mlps { down_proj, activation, .. } = *self.layer;
        self.groups.matmul(stream, self.rows, unit.weight(down_proj)?.into(), self.d_activated)?;
        ops::glu_backward(stream, activation, self.gate_up, self.d_activated, Some(self.activated))?;
        ops::row_dots(stream, self.d_activated, self.activated, self.dots)?;
        unit.main_grad(down_proj)?.accumulate_grouped_matmul(self.groups, self.rows, self.activated)
    }

    pub fn accumulate_gate_up(&self, unit: &BackwardUnit, x: View) -> Result<()> {
        unit.main_grad(self.layer.gate_up_proj)?.accumulate_grouped_matmul(self.groups, self.gate_up, x)
    }

    /// To `rows`.
    pub fn write_input_grads(&self, unit: &Unit) -> Result<()> {
        self.groups.matmul(unit.stream(), self.gate_up, unit.weight(self.layer.gate_up_proj)?.into(), self.rows)
    }
}
