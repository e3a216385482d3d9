//! A saved activation for each of a case's units. A backward visit adds to the loss how far it is from what the forward
//! visit wrote, so an offloaded one that is stale or late shows there.

use flatshard_kernels::{DType, Result, Tensor, View, Write, ops};

use super::workload::SHIFTS;
use crate::{ActivationId, Element, Fsdp, ModelSpec, Unit, UnitId, Visit};

/// Their lengths differ, so that they share memory in changing ways.
pub(super) const LONGEST: usize = 300;

pub(super) struct SavedActivations {
    of_units: Vec<Tensor>,
    difference: Tensor,
}

impl SavedActivations {
    /// The last is the room for differences.
    pub(super) fn declare(spec: &mut ModelSpec) -> Vec<ActivationId> {
        let exact = Element::Fixed(DType::F32);
        let units = Vec::from_iter(spec.units.iter().map(|unit| unit.id));
        let saved = |unit: UnitId| {
            let visits = [Visit::Forward(unit), Visit::Backward(unit)];
            spec.saved_activation("saved", exact, 1, LONGEST / (1 + unit.0 % 3), &visits)
        };
        let mut ids = Vec::from_iter(units.into_iter().map(saved));
        ids.push(spec.activation("difference", exact, 1, LONGEST));
        ids
    }

    pub(super) fn new(fsdp: &Fsdp, ids: &[ActivationId]) -> Result<Self> {
        let mut of_units = ids.iter().map(|&id| fsdp.activation(id)).collect::<Result<Vec<_>>>()?;
        let difference = of_units.remove(ids.len() - 1);
        Ok(Self { of_units, difference })
    }

    /// `key` tells one micro-batch from another.
    pub(super) fn write(&self, unit: &Unit<'_>, id: UnitId, table: &Tensor, key: usize) -> Result<()> {
        unit.stream().copy(self.values(id, table, key)?, self.of_units[id.0].view())
    }

    pub(super) fn check(&self, unit: &Unit<'_>, id: UnitId, table: &Tensor, key: usize) -> Result<()> {
        let stream = unit.stream();
        let saved = self.of_units[id.0].view();
        let difference = self.difference.view().slice(0..saved.len())?;
        stream.copy(self.values(id, table, key)?, difference)?;
        ops::scale(stream, difference, -1.0)?;
        ops::convert(stream, saved, difference, Write::Add)?;
        unit.add_loss(difference)
    }

    fn values<'a>(&self, id: UnitId, table: &'a Tensor, key: usize) -> Result<View<'a>> {
        let first = (key + 7 * id.0) % SHIFTS;
        table.view().slice(first..first + self.of_units[id.0].view().len())
    }
}
