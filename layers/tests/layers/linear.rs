use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Device, Result, View};
use flatshard_layers::{Context, Linear, LinearConfig};

use crate::support::{HIDDEN, Tested, check, linear, on_both_devices};

impl Tested for Linear {
    fn forward(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        self.forward(unit, cx, x, y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, x: View, dy: View, dx: View) -> Result<()> {
        self.backward(unit, cx, dy, dx)?.accumulate(unit, x)
    }
}

fn merged_and_transposed_weights_get_their_gradients(device: &Device) -> Result<()> {
    let merged = LinearConfig { bias: true, ..LinearConfig::new(HIDDEN, &[("a", 3), ("b", 4)], 0.0) };
    let transposed = LinearConfig { is_transposed: true, ..linear("a", HIDDEN, 7) };
    for config in [merged, transposed] {
        check(device, 7, |builder, _, unit| Linear::declare(builder, unit, &config))?;
    }
    Ok(())
}

on_both_devices!(merged_and_transposed_weights_get_their_gradients);
