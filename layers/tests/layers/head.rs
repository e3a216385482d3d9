use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Device, Result, View, Write, ops};
use flatshard_layers::{Buffer, Context, Head, HeadConfig, NormKind, PendingAdd};

use crate::embedding;
use crate::support::{HIDDEN, Tested, check, norm, on_both_devices};

/// From hidden states to each token's loss.
struct Losses {
    head: Head,
    /// Half of the hidden states.
    half: Buffer,
}

impl Tested for Losses {
    fn forward(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        let half = cx.view(self.half)?;
        ops::convert(unit.stream(), x, half, Write::Set)?;
        ops::scale(unit.stream(), half, 0.5)?;
        self.head.forward(unit, cx, PendingAdd { branch: self.half, skip: self.half })?;
        self.head.compute_losses(unit, cx)?;
        ops::convert(unit.stream(), self.head.losses(cx)?, y, Write::Set)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, _: View, dy: View, dx: View) -> Result<()> {
        self.head.backward(unit, cx, Some(&unit.stream().read(dy)?), 1.0, dx)
    }
}

fn weighted_losses_have_their_gradients_through_chunks(device: &Device) -> Result<()> {
    let config = HeadConfig { norm: norm("norm", NormKind::Rms, HIDDEN), weight: "head", is_tied: false };
    check(device, 1, |builder, _, unit| Losses {
        head: Head::declare(builder, unit, &config, &embedding::CONFIG, None),
        half: builder.scratch("half", HIDDEN),
    })
}

on_both_devices!(weighted_losses_have_their_gradients_through_chunks);
