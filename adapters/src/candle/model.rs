//! A model's parameters and units.

use std::collections::HashMap;

use candle_core::TensorId;
use flatshard_collectives::World;
use flatshard_fsdp::UnitId;
use flatshard_kernels::{Error, Result};

use super::memory::DevicePair;
use super::param::Param;

pub(super) struct Unit {
    pub(super) id: UnitId,
    /// Sorted indices of the parameters that its code may use.
    pub(super) params: Vec<usize>,
}

/// All but the engine, which a step borrows mutably.
pub(super) struct Model {
    pub(super) world: World,
    pub(super) devices: DevicePair,
    pub(super) params: Vec<Param>,
    pub(super) by_tensor: HashMap<TensorId, usize>,
    pub(super) units: HashMap<String, Unit>,
}

impl Model {
    pub(super) fn param(&self, name: &str) -> Result<&Param> {
        let found = self.params.iter().find(|param| param.name == name);
        found.ok_or_else(|| Error::invalid(format_args!("the model has no parameter {name:?}")))
    }
}
