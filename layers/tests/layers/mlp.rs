use flatshard_kernels::{Device, Result};
use flatshard_layers::{Activation, LinearConfig, Mlp, MlpConfig};

use crate::support::{AsSublayer, HIDDEN, check, linear, on_both_devices};

pub fn config(activation: Activation, bias: bool) -> MlpConfig {
    let up_width = if activation == Activation::Gelu { 9 } else { 18 };
    MlpConfig {
        up: LinearConfig { bias, ..linear("up", HIDDEN, up_width) },
        activation,
        down: LinearConfig { bias, ..linear("down", 9, HIDDEN) },
    }
}

fn every_activation_has_its_gradients(device: &Device) -> Result<()> {
    for activation in [Activation::SwiGlu, Activation::GeGlu, Activation::Gelu] {
        for bias in [false, true] {
            let config = config(activation, bias);
            check(device, HIDDEN, |builder, _, unit| AsSublayer(Mlp::declare(builder, unit, &config)))?;
        }
    }
    Ok(())
}

on_both_devices!(every_activation_has_its_gradients);
