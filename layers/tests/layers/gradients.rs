//! Each layer's backward pass against finite differences.

use flatshard_fsdp::{BackwardUnit, Init, Options, ParamId, Unit};
use flatshard_kernels::{Device, Result, View, Write, ops};
use flatshard_layers::{
    Activation, AttentionConfig, Context, EmbeddingConfig, Graph, Layer, LinearConfig, LmHeadConfig, MlpConfig,
    NormConfig, NormKind, Pooling, RopeConfig, RopeScaling,
};

use crate::support::{Bench, Ends, Start, VOCAB, bilinear, on_both_devices, options};

const HIDDEN: usize = 12;

/// ReLU is left out: a finite difference across its kink says nothing.
const SMOOTH: [Activation; 5] =
    [Activation::Gelu, Activation::GeluTanh, Activation::Silu, Activation::Sigmoid, Activation::Tanh];

fn check<E: Into<Ends>>(device: &Device, layers: impl FnOnce(&mut Graph, Start) -> E) -> Result<()> {
    let mut bench = Bench::new(device, &options(), Options::new(), HIDDEN, layers)?;
    bench.params.clone().chunks(1).try_for_each(|param| bench.check_gradient(param))
}

fn linear_layers_merged_and_transposed(device: &Device) -> Result<()> {
    let transposed = LinearConfig::new("a", HIDDEN, 7).bias(false).transposed(true);
    for config in [LinearConfig::merged(HIDDEN, [("a", 3), ("b", 4)]), transposed] {
        check(device, |graph, start| graph.linear(start.x, &config))?;
    }
    Ok(())
}

fn norms_of_every_kind(device: &Device) -> Result<()> {
    for kind in [NormKind::Rms, NormKind::ZeroCenteredRms, NormKind::Layer] {
        for width in [HIDDEN, 4] {
            let mut config = NormConfig::rms("norm", width, 1e-3);
            config.kind = kind;
            check(device, |graph, start| graph.norm(start.x, &config))?;
        }
    }
    Ok(())
}

fn embeddings_of_tokens_and_positions(device: &Device) -> Result<()> {
    let table = EmbeddingConfig::new("tokens", VOCAB, HIDDEN).scale(2.5);
    check(device, |graph, start| {
        let positions = graph.positions();
        let of_positions = graph.embedding(positions, &EmbeddingConfig::new("positions", 6, HIDDEN));
        let of_tokens = graph.embedding(start.tokens, &table);
        let sum = graph.add(of_tokens, of_positions);
        graph.multiply(sum, start.x)
    })
}

fn attention_of_every_kind(device: &Device) -> Result<()> {
    let causal = AttentionConfig::causal("attn", HIDDEN, 4).num_kv_heads(2).head_dim(6).bias(false);
    let changed = |change: &dyn Fn(&mut AttentionConfig)| {
        let mut config = causal.clone().rope(RopeConfig::new(10.0, 6));
        change(&mut config);
        config
    };
    let with_norms =
        |q, k| causal.clone().qk_norm(NormConfig::rms("q_norm", q, 1e-3), NormConfig::rms("k_norm", k, 1e-3));
    let scaling = RopeScaling::LongRope {
        short_factor: vec![1.0, 1.5],
        long_factor: vec![2.0, 4.0],
        attention_factor: 1.2,
        original_length: 3,
    };
    for config in [
        causal.clone(),
        causal.clone().dropout(0.3),
        causal.clone().rope(RopeConfig::new(10.0, 4).scaling(scaling)),
        causal.clone().rope(RopeConfig::new(10.0, 6)).window(2).softmax_scale(0.7),
        with_norms(6, 6).rope(RopeConfig::new(10.0, 6)),
        with_norms(24, 12),
        changed(&|config| config.is_causal = false),
        changed(&|config| (config.is_causal, config.window, config.dropout) = (false, Some(2), 0.3)),
    ] {
        check(device, |graph, start| graph.attention(start.x, &config))?;
    }
    Ok(())
}

fn mlps_with_every_activation(device: &Device) -> Result<()> {
    for activation in SMOOTH {
        for config in [MlpConfig::new("mlp", HIDDEN, 9, activation), MlpConfig::gated("mlp", HIDDEN, 9, activation)] {
            check(device, |graph, start| graph.mlp(start.x, &config))?;
            check(device, |graph, start| graph.mlp(start.x, &config.bias(false)))?;
        }
    }
    Ok(())
}

fn layers_without_parameters(device: &Device) -> Result<()> {
    for activation in SMOOTH {
        check(device, |graph, start| graph.activation(start.x, activation))?;
    }
    for pooling in [Pooling::First, Pooling::Last, Pooling::Mean] {
        check(device, |graph, start| graph.pool(start.x, pooling))?;
    }
    check(device, |graph, start| graph.softmax(start.x))?;
    check(device, |graph, start| graph.scale(start.x, -1.5))?;
    check(device, |graph, start| graph.dropout(start.x, 0.4))?;
    check(device, |graph, start| graph.rope(start.x, 6, &RopeConfig::new(10.0, 4)))?;
    check(device, |graph, start| graph.multiply(start.x, start.x))?;
    check(device, |graph, start| {
        let part = graph.slice_cols(start.x, 3..8);
        graph.concat(part, start.x)
    })
}

fn a_layer_of_ones_own(device: &Device) -> Result<()> {
    check(device, |graph, start| {
        let part = graph.slice_cols(start.x, 0..5);
        bilinear(graph, "own", part, start.x)
    })
}

/// `y = x · Wᵀ`, whose weight's gradient the engine does not accumulate.
struct OwnKernels(ParamId);

impl Layer for OwnKernels {
    fn forward(&self, unit: &Unit, _: Context, [x]: [View; 1], y: View) -> Result<()> {
        ops::matmul(unit.stream(), x, unit.weight(self.0)?.t(), y, Write::Set)
    }

    fn backward(&self, unit: &BackwardUnit, _: Context, [x]: [View; 1], dy: View, [dx]: [View; 1]) -> Result<()> {
        ops::matmul(unit.stream(), dy, unit.weight(self.0)?, dx, Write::Set)?;
        unit.main_grad(self.0)?.write_dense(|grad, write| ops::matmul(unit.stream(), dy.t(), x, grad, write))
    }
}

fn own_kernels_on_a_weight_that_is_tied_to_a_linear_layer(device: &Device) -> Result<()> {
    check(device, |graph, start| {
        let x = graph.linear(start.x, &LinearConfig::new("fc", HIDDEN, HIDDEN).bias(false));
        graph.tied(|graph| {
            graph.layer([x], x.shape(), |builder| {
                Ok(OwnKernels(builder.param("fc.weight", [HIDDEN, HIDDEN], Init::constant(0.0))))
            })
        })
    })
}

fn tied_layers_in_another_unit(device: &Device) -> Result<()> {
    let block = |graph: &mut Graph, x| {
        let normed = graph.norm(x, &NormConfig::layer("norm", HIDDEN, 0.1));
        let branch = graph.mlp(normed, &MlpConfig::gated("mlp", HIDDEN, 5, Activation::Silu));
        graph.add(x, branch)
    };
    check(device, |graph, start| {
        let once = block(graph, start.x);
        graph.unit("again");
        let twice = graph.tied(|graph| block(graph, once));
        assert_eq!(graph.spec().params().len(), 2 + 8);
        twice
    })
}

fn losses_of_tokens_and_of_samples(device: &Device) -> Result<()> {
    for pools in [false, true] {
        check(device, |graph, start| {
            let embedded = graph.embedding(start.tokens, &EmbeddingConfig::new("table", VOCAB, HIDDEN));
            let mut x = graph.add(start.x, embedded);
            if pools {
                x = graph.pool(x, Pooling::Mean);
            }
            graph.unit("heads");
            let own = graph.lm_head(x, &LmHeadConfig::new("head", HIDDEN, VOCAB));
            let tied = graph.lm_head(x, &LmHeadConfig::new("head", HIDDEN, VOCAB).tied_to("table"));
            graph.scale_loss(tied, 0.3);
            let losses = [(own, true), (tied, true), (graph.cross_entropy(x), true), (graph.mse_loss(x), false)];
            Ends { outputs: Vec::new(), losses: losses.map(|(loss, has_labels)| (loss, x.shape(), has_labels)).into() }
        })?;
    }
    Ok(())
}

on_both_devices!(
    linear_layers_merged_and_transposed,
    norms_of_every_kind,
    embeddings_of_tokens_and_positions,
    attention_of_every_kind,
    mlps_with_every_activation,
    layers_without_parameters,
    a_layer_of_ones_own,
    own_kernels_on_a_weight_that_is_tied_to_a_linear_layer,
    tied_layers_in_another_unit,
    losses_of_tokens_and_of_samples,
);
