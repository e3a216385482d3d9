use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Device, Result, View, Write, ops};
use flatshard_layers::{Activation, Block, BlockConfig, Context, NormKind, Norms};

use crate::support::{HIDDEN, Tested, check, norm, on_both_devices};
use crate::{attention, mlp};

impl Tested for Block {
    fn forward(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        ops::convert(unit.stream(), x, cx.view(self.input())?, Write::Set)?;
        let output = self.forward(unit, cx, None)?;
        ops::convert(unit.stream(), cx.view(output.skip)?, y, Write::Set)?;
        ops::convert(unit.stream(), cx.view(output.branch)?, y, Write::Add)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, _: View, dy: View, dx: View) -> Result<()> {
        self.backward(unit, cx, dy, dx)
    }
}

fn norms_in_every_place_have_their_gradients(device: &Device) -> Result<()> {
    let places = |pre, post| {
        let [pre, post] = [pre, post].map(|name| norm(name, NormKind::Rms, HIDDEN));
        [Norms::Pre(pre), Norms::Post(post), Norms::Sandwich { pre, post }]
    };
    for (attention_norms, mlp_norms) in places("a", "b").into_iter().zip(places("c", "d")) {
        let mlp = mlp::config(Activation::SwiGlu, false);
        let config = BlockConfig { attention_norms, attention: attention::config(), mlp_norms, mlp };
        check(device, HIDDEN, |builder, ropes, unit| Block::declare(builder, ropes, unit, &config))?;
    }
    Ok(())
}

on_both_devices!(norms_in_every_place_have_their_gradients);
