//! Loading a PEFT folder into a model's adapters.

use std::collections::BTreeSet;

use flatshard_collectives::internal::WorldExchange;
use flatshard_fsdp::Fsdp;
use flatshard_kernels::{Error, Result, ensure};

use super::Model;
use crate::Adapter;

impl Model {
    /// Gives its adapters the values of a PEFT folder. Declare the model with that one's [`lora`](Adapter::lora).
    /// Collective.
    pub fn load_adapter(&self, fsdp: &mut Fsdp, adapter: &Adapter) -> Result<()> {
        let options = &self.blueprint.options;
        let remedy = "declare the model with `ModelOptions::lora` of `Adapter::lora`";
        let lora =
            options.lora.as_ref().ok_or_else(|| Error::invalid(format_args!("the model has no adapters; {remedy}")))?;
        let [own_scale, scale] = [lora, adapter.lora()].map(|lora| lora.scale());
        ensure!(own_scale == scale, "the adapter's scale is {scale}, and the model's {own_scale}; {remedy}");

        let params = Vec::from_iter(self.blueprint.parameters.iter().filter(|param| !options.is_base(&param.name)));
        let mut copies = Vec::new();
        for [head, table] in &self.blueprint.tied_heads {
            let Some(param) = params.iter().find(|param| param.name == *table) else { continue };
            let values = adapter.read(table, &param.shape)?;
            ensure!(
                adapter.read(head, &param.shape).is_ok_and(|copy| copy == values),
                "the model ties {head} to {table}, and the adapter was trained with them apart; merge it with PEFT, or train \
                 it with ensure_weight_tying"
            );
            copies.push(head.as_str());
        }
        let has_place = |name: &str| copies.contains(&name) || params.iter().any(|param| param.name == name);
        let unplaced = adapter.params().find(|name| !has_place(name));
        let stored = BTreeSet::from_iter(adapter.params());
        let unfilled = params.iter().map(|param| param.name.as_str()).find(|name| !stored.contains(name));
        if let Some(name) = unplaced.or(unfilled).filter(|_| lora != adapter.lora()) {
            return Err(Error::invalid(format_args!("only one of the adapter and the model has {name}; {remedy}")));
        }
        if let Some(name) = unplaced {
            return Err(Error::invalid(format_args!(
                "the adapter's {name} has no place in the model, whose linear layers alone take adapters; merge it with PEFT"
            )));
        }
        for param in params {
            let values = fsdp.world().all_or_error("reading an adapter", adapter.read(&param.name, &param.shape))?;
            fsdp.write_param(param.id, &values)?;
        }
        Ok(())
    }
}
