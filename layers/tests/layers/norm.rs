use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Device, Result, View};
use flatshard_layers::{Context, Norm, NormKind};

use crate::support::{HIDDEN, Tested, check, norm, on_both_devices};

impl Tested for Norm {
    fn forward(&self, unit: &Unit, _: Context, x: View, y: View) -> Result<()> {
        self.forward(unit, x, y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, x: View, dy: View, dx: View) -> Result<()> {
        self.backward(unit, cx, x, dy, dx)
    }
}

fn every_kind_has_its_gradients(device: &Device) -> Result<()> {
    use NormKind::{Layer, Rms, ZeroCenteredRms};
    for (kind, width) in [(Rms, HIDDEN), (Rms, 4), (ZeroCenteredRms, HIDDEN), (ZeroCenteredRms, 4), (Layer, HIDDEN)] {
        check(device, HIDDEN, |builder, _, unit| Norm::declare(builder, unit, &norm("norm", kind, width), HIDDEN))?;
    }
    Ok(())
}

on_both_devices!(every_kind_has_its_gradients);
