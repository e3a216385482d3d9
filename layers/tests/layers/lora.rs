//! Adapters against finite differences, and on every mesh against one rank.

use flatshard_fsdp::{Offload, Options, Precision, Transport};
use flatshard_kernels::{Device, Result};
use flatshard_layers::{Activation, AttentionConfig, Graph, LinearConfig, Lora, MlpConfig, ModelOptions, Value};

use crate::parallel::{HIDDEN, in_block, run};
use crate::support::{Bench, gap, on_both_devices, options};

/// With merged, fused, transposed and odd layers.
fn layers(graph: &mut Graph, x: Value) -> Value {
    let attended = graph.attention(x, &AttentionConfig::causal("attention", HIDDEN, 6).num_kv_heads(2));
    let gated = graph.mlp(x, &MlpConfig::gated("mlp", HIDDEN, 22, Activation::Silu).bias(false));
    let mut fused = MlpConfig::gated("fused", HIDDEN, 10, Activation::Gelu);
    fused.up = LinearConfig::new("fused.gate_up_proj", HIDDEN, 20);
    fused.down.transposed = true;
    let fused = graph.mlp(x, &fused);
    let sum = graph.add(attended, gated);
    let sum = graph.add(sum, fused);
    graph.activation(sum, Activation::Tanh)
}

fn adapted() -> [ModelOptions; 2] {
    let some = Lora::new(5).use_rslora(true).targets(["k_proj", "v_proj", "up_proj"]);
    [options().lora(Lora::new(3).alpha(1.0)), options().lora(some)]
}

fn only_adapters_train_and_their_gradients_are_right(device: &Device) -> Result<()> {
    for model in adapted() {
        let mut bench = Bench::new(device, &model, Options::new(), HIDDEN, |graph, start| layers(graph, start.x))?;
        let trained = Vec::from_iter(bench.params.iter().filter(|param| !param.is_frozen()).cloned());
        assert!(trained.len() >= 6 && trained.iter().all(|param| param.name().contains(".lora_")));
        trained.chunks(1).try_for_each(|param| bench.check_gradient(param))?;
    }
    Ok(())
}

fn meshes_recomputation_and_padding_change_no_result(device: &Device) -> Result<()> {
    let block = |graph: &mut Graph, start| in_block(graph, start, layers);
    for model in adapted() {
        let exact = run(&Device::cpu(), [1, 1], &model.clone().pad_widths(false), &Options::new(), &block)?;
        for (index, sizes) in [[1, 1], [2, 1], [3, 1], [2, 2]].into_iter().enumerate() {
            let model = model.clone().recompute(index != 1).mlp_tokens_at_once(if index % 2 == 0 { 4 } else { 64 });
            let found = run(device, sizes, &model, &Options::new().transport(Transport::ALL[index % 2]), &block)?;
            for (number, (found, exact)) in found.iter().zip(&exact).enumerate() {
                assert!(gap(found, exact) < 5e-5, "{sizes:?}, value {number}: {}", gap(found, exact));
            }
        }
    }
    Ok(())
}

fn offload_changes_no_bit_with_or_without_adapters(device: &Device) -> Result<()> {
    let blocks = |graph: &mut Graph, start: crate::support::Start| {
        let block = |x, index: usize| {
            graph.unit(format!("block {index}"));
            let branch = graph.mlp(x, &MlpConfig::gated(format!("mlp{index}"), HIDDEN, 22, Activation::Silu));
            graph.add(x, branch)
        };
        (0..5).fold(start.x, block).into()
    };
    let engine = Options::new().precision(Precision::Bf16).deterministic(true);
    for (model, sizes) in
        [(options(), [1, 1]), (options().recompute(true), [2, 1]), (options().lora(Lora::new(2)), [1, 1])]
    {
        let resident = run(device, sizes, &model, &engine, &blocks)?;
        assert!(run(device, sizes, &model, &engine.clone().offload(Offload::ALL), &blocks)? == resident, "{model:?}");
    }
    Ok(())
}

on_both_devices!(
    only_adapters_train_and_their_gradients_are_right,
    meshes_recomputation_and_padding_change_no_result,
    offload_changes_no_bit_with_or_without_adapters,
);
