//! How a linear layer is cut across the tensor-parallel ranks, and the parameters that follow from that.

use flatshard_fsdp::{Init, ParamId};
use flatshard_kernels::{Result, ensure};

use super::LinearConfig;
use super::bias::Bias;
use crate::builder::{Builder, Role};
use crate::layers::padding::{PaddedWeight, Widths};
use crate::layers::weight::Weight;
use crate::parallel::Slot;

/// The side that is cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Inputs,
    Outputs,
}

/// A checked layer, and one rank's part of it.
pub(crate) struct Partition {
    /// With the widths that each rank computes with: the largest share of each section.
    pub local: LinearConfig,
    pub(super) whole: LinearConfig,
    pub(super) side: Option<Side>,
    /// The sizes that are cut: for outputs those within each part, and for inputs one.
    sections: Vec<Vec<usize>>,
    ranks: usize,
}

impl Partition {
    /// Every rank has all of it. `cols` is the width of its `x`.
    pub fn whole(config: &LinearConfig, cols: usize) -> Result<Self> {
        config.check(cols)?;
        Ok(Self { local: config.clone(), whole: config.clone(), side: None, sections: Vec::new(), ranks: 1 })
    }

    /// Column-parallel. Each rank gets its share of each section of the outputs, such as the gates and the ups.
    pub fn by_outputs(builder: &Builder, config: &LinearConfig, cols: usize, sections: &[usize]) -> Result<Self> {
        let mut this = Self::whole(config, cols)?;
        if !this.cut(builder, Side::Outputs, sections)? {
            return Ok(this);
        }
        let name = config.name();
        let mut left = sections.iter().copied();
        for (_, outputs) in &mut this.local.parts {
            let mut own = Vec::new();
            while own.iter().sum::<usize>() < *outputs {
                own.extend(left.next());
            }
            ensure!(
                own.iter().sum::<usize>() == *outputs,
                "the parts of {name} must end where its sections {sections:?} do"
            );
            *outputs = own.iter().map(|section| section.div_ceil(this.ranks)).sum();
            this.sections.push(own);
        }
        ensure!(
            !config.transposed || sections.len() == 1 || !this.is_uneven(),
            "{name} is transposed, so its sections {sections:?} must divide by the tensor-parallel size of {}",
            this.ranks
        );
        Ok(this)
    }

    /// Row-parallel.
    pub fn by_inputs(builder: &Builder, config: &LinearConfig, cols: usize) -> Result<Self> {
        let mut this = Self::whole(config, cols)?;
        if this.cut(builder, Side::Inputs, &[cols])? {
            this.local.in_features = cols.div_ceil(this.ranks);
            this.sections.push(vec![cols]);
        }
        Ok(this)
    }

    /// Returns whether there are other ranks.
    fn cut(&mut self, builder: &Builder, side: Side, sections: &[usize]) -> Result<bool> {
        self.ranks = builder.options.tensor_parallel;
        self.side = Some(side).filter(|_| self.ranks > 1);
        let least = sections.iter().copied().min().unwrap_or(0);
        ensure!(
            self.side.is_none() || least >= self.ranks,
            "{} cannot cut {least} columns across {} tensor-parallel ranks; use at most {least}",
            self.whole.name(),
            self.ranks
        );
        Ok(self.side.is_some())
    }

    pub(super) fn is_uneven(&self) -> bool {
        self.sections.iter().flatten().any(|section| !section.is_multiple_of(self.ranks))
    }

    /// Where each share goes among the padded inputs or outputs, if shares differ on that side.
    fn slots(&self, side: Side, widths: &Widths) -> Vec<Slot> {
        let mut slots = Vec::new();
        if self.side != Some(side) || !self.is_uneven() {
            return slots;
        }
        for (part, sections) in self.sections.iter().enumerate() {
            let mut start = widths.parts[..part].iter().sum();
            for &size in sections {
                slots.push(Slot { size, start });
                start += size.div_ceil(self.ranks);
            }
        }
        slots
    }

    /// The same for one part's outputs, whether they are cut or not.
    pub(super) fn output_slots(&self, part: usize, widths: &Widths) -> Vec<Slot> {
        let mut start = widths.parts[..part].iter().sum();
        if self.side != Some(Side::Outputs) {
            return vec![Slot { size: self.whole.parts[part].1, start }];
        }
        let mut slots = Vec::new();
        for &size in &self.sections[part] {
            slots.push(Slot { size, start });
            start += size.div_ceil(self.ranks);
        }
        slots
    }

    /// For one part's parameter, with the dimensions of its outputs and its inputs.
    pub(super) fn role(&self, part: usize, outputs_dim: usize, inputs_dim: Option<usize>) -> Role {
        match (self.side, inputs_dim) {
            (Some(Side::Outputs), _) => Role::Split { dim: outputs_dim, sections: self.sections[part].clone() },
            (Some(Side::Inputs), Some(dim)) => Role::Split { dim, sections: self.sections[0].clone() },
            _ => Role::OnOwnRows,
        }
    }

    pub(super) fn declare_weight(&self, builder: &mut Builder, widths: &Widths) -> Weight {
        let &LinearConfig { in_features: inputs, transposed: is_transposed, init_std, .. } = &self.whole;
        let matrix = |builder: &mut Builder, name: &str, shape: [usize; 2], role| {
            builder.matrix(&format!("{name}.weight"), &shape, Init::normal(init_std), role)
        };
        let slots = self.slots(if is_transposed { Side::Inputs } else { Side::Outputs }, widths);
        let (id, padded_shape, cols) = if is_transposed {
            let id = matrix(builder, self.whole.name(), [inputs, self.whole.out_features()], self.role(0, 1, Some(0)));
            let zeros = if slots.is_empty() { widths.inputs - self.local.in_features } else { 0 };
            (builder.adjacent(vec![(id, zeros)]), [widths.inputs, widths.outputs()], self.local.out_features())
        } else {
            let id = self.declare_parts(builder, slots.is_empty().then_some(widths), |builder, part, name, outputs| {
                matrix(builder, name, [outputs, inputs], self.role(part, 0, Some(1)))
            });
            (id, [widths.outputs(), widths.inputs], self.local.in_features)
        };
        let is_copied = padded_shape[1] > cols || self.is_uneven();
        Weight {
            id,
            is_transposed,
            padding: is_copied.then(|| PaddedWeight::declare(builder, "weight", padded_shape, slots)),
        }
    }

    pub(super) fn declare_bias(&self, builder: &mut Builder, widths: &Widths) -> Bias {
        let slots = self.slots(Side::Outputs, widths);
        // A row-parallel layer adds it after the sum, which has no padding.
        let is_padded = slots.is_empty() && self.side != Some(Side::Inputs);
        let id = self.declare_parts(builder, is_padded.then_some(widths), |builder, part, name, outputs| {
            builder.param(&format!("{name}.bias"), &[outputs], Init::constant(0.0), self.role(part, 0, None))
        });
        Bias { id, slots }
    }

    /// Declares one parameter for each part, and returns them as one, which the engine pads to `widths`.
    fn declare_parts(
        &self,
        builder: &mut Builder,
        widths: Option<&Widths>,
        declare: impl Fn(&mut Builder, usize, &str, usize) -> ParamId,
    ) -> ParamId {
        let mut members = Vec::new();
        for (part, (name, outputs)) in self.whole.parts.iter().enumerate() {
            let zeros = widths.map_or(0, |widths| widths.parts[part] - self.local.parts[part].1);
            members.push((declare(builder, part, name, *outputs), zeros));
        }
        builder.adjacent(members)
    }
}
