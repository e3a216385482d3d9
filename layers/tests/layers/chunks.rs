//! An MLP in chunks of tokens, against the same one whole.

use flatshard_fsdp::{Options, Precision};
use flatshard_kernels::{Device, Result};
use flatshard_layers::{Activation, Graph, MlpConfig, NormConfig, Value};

use crate::support::{Bench, gap, on_both_devices, options};

const HIDDEN: usize = 16;

/// On its own, after a norm in a residual connection, and before one.
fn three_mlps(graph: &mut Graph, x: Value) -> Value {
    let mlp = |name| MlpConfig::gated(name, HIDDEN, 96, Activation::Silu);
    let x = graph.mlp(x, &MlpConfig::new("alone", HIDDEN, 96, Activation::Gelu));
    let normed = graph.norm(x, &NormConfig::rms("pre", HIDDEN, 1e-3));
    let branch = graph.mlp(normed, &mlp("first").bias(false));
    let x = graph.add(x, branch);
    let branch = graph.mlp(x, &mlp("second"));
    let branch = graph.norm(branch, &NormConfig::rms("post", HIDDEN, 1e-3));
    graph.add(x, branch)
}

fn chunks_save_memory_and_change_only_roundings(device: &Device) -> Result<()> {
    // In FP8 a chunk has scales of its own, so other values underflow.
    for (precision, limit) in [(Precision::Fp32, 1e-5), (Precision::Fp8, 1e-2)] {
        let run = |tokens: usize| -> Result<_> {
            let options = options().fp8(precision == Precision::Fp8).recompute(true).mlp_tokens_at_once(tokens);
            let engine = Options::new().precision(precision);
            let mut bench = Bench::new(device, &options, engine, HIDDEN, |graph, start| three_mlps(graph, start.x))?;
            let results = bench.run(true)?.results;
            Ok(([bench.gradients()?, vec![results]].concat(), bench.fsdp.plan().peak_memory_bytes()))
        };
        let (whole, whole_bytes) = run(usize::MAX)?;
        let (chunked, chunked_bytes) = run(4)?;
        assert!(chunked_bytes < whole_bytes);
        for (index, (chunked, whole)) in chunked.iter().zip(&whole).enumerate() {
            assert!(gap(chunked, whole) < limit, "{precision}, value {index}: {}", gap(chunked, whole));
        }
    }
    Ok(())
}

on_both_devices!(chunks_save_memory_and_change_only_roundings);
