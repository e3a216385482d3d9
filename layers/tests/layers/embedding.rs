use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Device, Result, View};
use flatshard_layers::{Context, Embedding, EmbeddingConfig, LearnedPositions};

use crate::support::{HIDDEN, Tested, VOCAB, check, on_both_devices};

pub const CONFIG: EmbeddingConfig = EmbeddingConfig {
    name: "tokens",
    vocab_size: VOCAB,
    hidden_size: HIDDEN,
    init_std: 0.0,
    padding_idx: None,
    positions: None,
    scale: None,
};

impl Tested for Embedding {
    fn forward(&self, unit: &Unit, cx: Context, _: View, y: View) -> Result<()> {
        self.forward(unit, cx, y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, _: View, dy: View, _: View) -> Result<()> {
        self.backward(unit, cx, dy)
    }
}

fn both_tables_have_their_gradients(device: &Device) -> Result<()> {
    let positions = Some(LearnedPositions { name: "positions", count: 6 });
    for config in [CONFIG, EmbeddingConfig { positions, scale: Some(2.5), ..CONFIG }] {
        check(device, HIDDEN, |builder, _, unit| Embedding::declare(builder, unit, &config))?;
    }
    Ok(())
}

on_both_devices!(both_tables_have_their_gradients);
