//! One rank's experts, on rows that are sorted by expert.

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Element, Init, ParamId, Unit};
use flatshard_kernels::ops::{self, Activation, Groups, Sorted};
use flatshard_kernels::{Operand, Result, View};

use super::config::ExpertsConfig;
use super::fp8::Fp8Room;
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, F32, Role};

pub(super) struct Mlps {
    gate_up_proj: ParamId,
    down_proj: ParamId,
    activation: Activation,
    /// How many this rank has.
    experts: usize,
    fp8: Option<Fp8Room>,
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
    pub fn declare(builder: &mut Builder, config: &ExpertsConfig, picks: usize) -> Self {
        let &ExpertsConfig { ref name, hidden_size, intermediate_size, num_experts, activation, init_std, .. } = config;
        let mut matrices = |part: &str, rows, cols, init_std| {
            let name = format!("{name}.experts.{part}");
            builder.matrix(&name, &[num_experts, rows, cols], Init::normal(init_std), Role::Experts)
        };
        let gate_up_proj = matrices("gate_up_proj", 2 * intermediate_size, hidden_size, init_std);
        let down_proj =
            matrices("down_proj", hidden_size, intermediate_size, config.output_init_std.unwrap_or(init_std));
        let experts = num_experts / builder.options.expert_groups;
        let rows = Sorted::most_rows(picks, experts, Groups::MOST_ALIGNMENT);
        Self {
            gate_up_proj,
            down_proj,
            activation,
            experts,
            fp8: Fp8Room::declare(builder, config, [gate_up_proj, down_proj], rows),
            rows: builder.scratch_of("rows of experts", Element::Compute, rows, hidden_size),
            gate_up: builder.saved_of("gates and ups of experts", Element::Compute, rows, 2 * intermediate_size),
            activated: builder.scratch_of("activated", Element::Compute, rows, intermediate_size),
            d_activated: builder.backward_scratch("gradient of activated", Element::Compute, rows, intermediate_size),
            dots: builder.backward_scratch("dots of experts", F32, rows, 1),
        }
    }

    /// The most rows, their padding included.
    pub fn room(&self) -> usize {
        self.rows.rows
    }

    /// At work on some `rows`, whose `groups` are this rank's experts from `first_expert` on. A backward pass takes all.
    pub fn on<'a>(
        &'a self,
        buffers: &'a Buffers,
        groups: Groups<'a>,
        first_expert: usize,
        rows: Range<usize>,
    ) -> Result<BoundMlps<'a>> {
        // A model without a backward pass has no room for that pass's buffers.
        let view =
            |buffer: Buffer| buffers.whole(buffer)?.slice_rows(rows.start.min(buffer.rows)..rows.end.min(buffer.rows));
        Ok(BoundMlps {
            layer: self,
            buffers,
            first_expert,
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
    buffers: &'a Buffers,
    groups: Groups<'a>,
    first_expert: usize,
    pub rows: View<'a>,
    gate_up: View<'a>,
    activated: View<'a>,
    d_activated: View<'a>,
    pub dots: View<'a>,
}

impl BoundMlps<'_> {
    /// Saves all that the backward pass needs.
    pub fn activate(&self, unit: &Unit, x: View) -> Result<()> {
        let Self { groups, gate_up, activated, .. } = *self;
        let stream = unit.stream();
        let kind = self.layer.activation;
        let param = self.layer.gate_up_proj;
        let weights = self.weights(unit, param)?.t();
        match self.fp8_for(unit, param)? {
            Some((fp8, _)) => {
                groups.matmul_glu_fp8(stream, kind, fp8.quantize(unit, self.buffers, x)?, weights, gate_up, activated)
            }
            None => groups.matmul_glu(stream, kind, x, weights, gate_up, activated),
        }
    }

    /// To `rows`.
    pub fn write_outputs(&self, unit: &Unit) -> Result<()> {
        let stream = unit.stream();
        let weights = self.weights(unit, self.layer.down_proj)?.t();
        match self.fp8_for(unit, self.layer.down_proj)? {
            Some((fp8, _)) => {
                self.groups.matmul_fp8(stream, fp8.quantize(unit, self.buffers, self.activated)?, weights, self.rows)
            }
            None => self.groups.matmul(stream, self.activated, weights, self.rows),
        }
    }

    /// From `rows`, which holds `dy` times the scores. It writes the `dots`.
    pub fn down_backward(&self, unit: &BackwardUnit) -> Result<()> {
        let stream = unit.stream();
        let Mlps { down_proj, activation, .. } = *self.layer;
        self.input_grad(unit, self.rows, down_proj, self.d_activated)?;
        ops::glu_backward(stream, activation, self.gate_up, self.d_activated, Some(self.activated))?;
        ops::row_dots(stream, self.d_activated, self.activated, self.dots)?;
        unit.main_grad(down_proj)?.accumulate_grouped_matmul(self.groups, self.rows, self.activated)
    }

    pub fn accumulate_gate_up(&self, unit: &BackwardUnit, x: View) -> Result<()> {
        unit.main_grad(self.layer.gate_up_proj)?.accumulate_grouped_matmul(self.groups, self.gate_up, x)
    }

    /// To `rows`.
    pub fn write_input_grads(&self, unit: &Unit) -> Result<()> {
        self.input_grad(unit, self.gate_up, self.layer.gate_up_proj, self.rows)
    }

    fn input_grad(&self, unit: &Unit, dy: View, param: ParamId, dx: View) -> Result<()> {
        let Some((fp8, scales)) = self.fp8_for(unit, param)? else {
            return self.groups.matmul(unit.stream(), dy, self.weights(unit, param)?, dx);
        };
        let transposed = fp8.transpose(unit, self.buffers, param)?.scaled(scales);
        self.groups.matmul_fp8(unit.stream(), fp8.quantize(unit, self.buffers, dy)?, transposed.t(), dx)
    }

    /// With the scales of all of this rank's experts, if the engine holds that weight in FP8.
    fn fp8_for<'u>(&self, unit: &'u Unit, param: ParamId) -> Result<Option<(Fp8Room, View<'u>)>> {
        Ok(self.layer.fp8.zip(unit.weight_scale(param)?))
    }

    /// Those of its groups, one below the other.
    fn weights<'u>(&self, unit: &'u Unit, param: ParamId) -> Result<Operand<'u>> {
        let experts = self.first_expert..self.first_expert + self.groups.count();
        let all = unit.weight(param)?;
        let rows_of_one = all.rows() / self.layer.experts;
        let weights = all.slice_rows(experts.start * rows_of_one..experts.end * rows_of_one)?;
        Ok(match unit.weight_scale(param)? {
            Some(scales) => weights.scaled(scales.slice_rows(experts)?),
            None => weights.into(),
        })
    }
}
