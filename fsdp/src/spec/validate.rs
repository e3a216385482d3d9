//! The mistakes in a spec that are found when it is planned.

use std::collections::HashSet;

use flatshard_kernels::{Result, ensure};

use super::{Fill, ModelSpec, ParamSpec, Split, UnitSpec};
use crate::MeshAxis;

/// The most elements in a model, or in its activations: 280 trillion. It keeps all byte counts far from overflow.
pub(crate) const MAX_ELEMENTS: usize = 1 << 48;

impl ModelSpec {
    pub(crate) fn validate(&self, expert_groups: usize) -> Result<()> {
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        self.units.iter().try_for_each(UnitSpec::validate)?;
        let mut names = HashSet::new();
        let mut total = 0usize;
        for param in &self.params {
            let ParamSpec { name, shape, .. } = param;
            ensure!(names.insert(name), "two parameters are named {name}: tie them by using one id, or rename one");
            let bound = shape.iter().fold(1usize, |product, &size| product.saturating_mul(size.max(1)));
            total = total.saturating_add(bound);
            ensure!(total <= MAX_ELEMENTS, "with {name} {shape:?} the model passes the limit of 2^48 elements");
            param.validate(expert_groups)?;
        }
        Ok(())
    }
}

impl UnitSpec {
    fn validate(&self) -> Result<()> {
        let name = &self.name;
        for collective in &self.collectives {
            let axis = collective.axis;
            ensure!(
                MeshAxis::IN_VISITS.contains(&axis),
                "{name} declares a collective along the {axis} axis, which the engine keeps for weights and gradients"
            );
            ensure!(collective.len <= MAX_ELEMENTS, "a collective of {name} passes the limit of 2^48 elements");
        }
        Ok(())
    }
}

impl ParamSpec {
    fn validate(&self, groups: usize) -> Result<()> {
        let Self { name, shape, .. } = self;
        ensure!(
            !self.experts || shape.first().is_some_and(|experts| experts.is_multiple_of(groups)),
            "{name} {shape:?} cannot be shared by {groups} expert groups: their number must divide its first dimension"
        );
        if let Some(Split { dim, sections }) = &self.split {
            let size = sections.iter().fold(0usize, |sum, &section| sum.saturating_add(section));
            ensure!(*dim < shape.len(), "{name} {shape:?} has no dimension {dim} to split");
            ensure!(
                shape[*dim] == size,
                "the sections {sections:?} do not make up dimension {dim} of {name} {shape:?}"
            );
            ensure!(!self.experts, "{name} holds experts, which are cut along the expert axis: do not split it too");
        }
        let (Fill::Constant(first) | Fill::Normal(first)) = self.init.0;
        let numbers = [f64::from(first), self.rate_factor, self.weight_decay.unwrap_or(0.0)];
        ensure!(numbers.iter().all(|number| number.is_finite()), "{name} has a non-finite first value, rate or decay");
        Ok(())
    }
}
