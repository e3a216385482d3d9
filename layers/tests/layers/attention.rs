use flatshard_kernels::{Device, Result};
use flatshard_layers::{Attention, AttentionConfig, NormKind, QkNorm, RopeConfig, RopeScaling};

use crate::support::{AsSublayer, HIDDEN, check, linear, norm, on_both_devices};

pub fn config() -> AttentionConfig {
    AttentionConfig {
        heads: 4,
        kv_heads: 2,
        head_dim: 6,
        qkv: linear("qkv", HIDDEN, 48),
        qk_norm: None,
        rope: Some(RopeConfig { theta: 10.0, rotary_dim: 6, scaling: RopeScaling::None }),
        window: None,
        softmax_scale: None,
        out: linear("out", 24, HIDDEN),
    }
}

fn every_variant_has_its_gradients(device: &Device) -> Result<()> {
    let qk_norm = |q, k| Some(QkNorm { q: norm("q_norm", NormKind::Rms, q), k: norm("k_norm", NormKind::Rms, k) });
    let scaling = RopeScaling::LongRope {
        short_factor: vec![1.0, 1.5],
        long_factor: vec![2.0, 4.0],
        attention_factor: 1.2,
        original_length: 3,
    };
    for config in [
        config(),
        AttentionConfig { rope: None, window: Some(2), softmax_scale: Some(0.7), ..config() },
        AttentionConfig { qk_norm: qk_norm(6, 6), ..config() },
        AttentionConfig { qk_norm: qk_norm(24, 12), rope: None, ..config() },
        AttentionConfig { rope: Some(RopeConfig { theta: 10.0, rotary_dim: 4, scaling }), ..config() },
    ] {
        check(device, HIDDEN, |builder, ropes, unit| AsSublayer(Attention::declare(builder, ropes, unit, &config)))?;
    }
    Ok(())
}

on_both_devices!(every_variant_has_its_gradients);
