//! Padded widths change no result. The reference is the same model without padding, on a CPU.

use flatshard_fsdp::{Options, Precision};
use flatshard_kernels::{Device, Result};
use flatshard_layers::{
    Activation, AttentionConfig, Graph, LinearConfig, LmHeadConfig, MlpConfig, NormConfig, RopeConfig, Value,
};

use crate::support::{Bench, Ends, gap, on_both_devices, options};

type Layers<'a> = &'a dyn Fn(&mut Graph, Value) -> Ends;

/// Each parameter's gradient, and the results.
fn run(device: &Device, precision: Precision, pads: bool, hidden: usize, layers: Layers) -> Result<Vec<Vec<f32>>> {
    let in_fp8 = precision == Precision::Fp8;
    let options = options().fp8(in_fp8).fp8_head(in_fp8).pad_widths(pads).recompute(pads);
    let engine = Options::new().precision(precision);
    let mut bench = Bench::new(device, &options, engine, hidden, |graph, start| layers(graph, start.x))?;
    // The second run finds what the first has left in the buffers.
    bench.run(true)?;
    let outcome = bench.run(true)?;
    let mut values = bench.gradients()?;
    let squares: f64 = values.concat().iter().map(|&value| f64::from(value).powi(2)).sum();
    assert!((outcome.grad_norm / squares.sqrt() - 1.0).abs() < 1e-5, "the padding has a gradient");
    values.push(outcome.results);
    Ok(values)
}

fn check(device: &Device, hidden: usize, layers: Layers) -> Result<()> {
    let cpu = Device::cpu_with_threads(1);
    let exact = run(&cpu, Precision::Fp32, false, hidden, layers)?;
    let padded = run(device, Precision::Fp32, true, hidden, layers)?;
    let in_fp8 = run(&cpu, Precision::Fp8, false, hidden, layers)?;
    let padded_in_fp8 = run(device, Precision::Fp8, true, hidden, layers)?;
    for (index, exact) in exact.iter().enumerate() {
        assert!(gap(&padded[index], exact) < 1e-5, "value {index}: {}", gap(&padded[index], exact));
        // A GPU rounds some values to the other side, which FP8's coarse steps enlarge. It must be as close to fp32.
        let [found, usual] = [&padded_in_fp8, &in_fp8].map(|values| gap(&values[index], exact));
        assert!(found <= 1.25 * usual, "value {index} in FP8: {found}, and {usual} without padding");
        assert!(device.is_cuda() || gap(&padded_in_fp8[index], &in_fp8[index]) < 1e-6, "value {index} in FP8");
    }
    Ok(())
}

fn mlps_of_odd_widths(device: &Device) -> Result<()> {
    for hidden in [256, 259] {
        let swiglu = MlpConfig::gated("mlp", hidden, 301, Activation::Silu);
        let mut one_gate_up = swiglu.clone().bias(false);
        one_gate_up.up = LinearConfig::new("gate_up", hidden, 602).bias(false);
        let mut transposed = MlpConfig::new("mlp", hidden, 301, Activation::Gelu);
        transposed.up.transposed = true;
        transposed.down.transposed = true;
        let mut sigmoid = transposed.clone();
        sigmoid.activation = Activation::Sigmoid;
        for config in [swiglu.clone().bias(false), swiglu, one_gate_up, transposed, sigmoid] {
            check(device, hidden, &|graph, x| graph.mlp(x, &config).into())?;
        }
    }
    Ok(())
}

fn linear_layers_and_attention_of_odd_widths(device: &Device) -> Result<()> {
    check(device, 259, &|graph, x| graph.linear(x, &LinearConfig::merged(259, [("a", 131), ("b", 130)])).into())?;
    let plain = AttentionConfig::causal("attn", 259, 7).bias(false);
    let normed = plain.clone().num_kv_heads(1).rope(RopeConfig::new(10.0, 36));
    let normed = normed.qk_norm(NormConfig::rms("q_norm", 37, 1e-3), NormConfig::rms("k_norm", 37, 1e-3));
    check(device, 259, &|graph, x| graph.attention(x, &plain).into())?;
    check(device, 259, &|graph, x| graph.attention(x, &normed).into())
}

fn a_head_of_odd_widths(device: &Device) -> Result<()> {
    check(device, 259, &|graph, x| {
        let loss = graph.lm_head(x, &LmHeadConfig::new("head", 259, 301));
        Ends { outputs: Vec::new(), losses: vec![(loss, x.shape(), true)] }
    })
}

on_both_devices!(mlps_of_odd_widths, linear_layers_and_attention_of_odd_widths, a_head_of_odd_widths);

#[test]
fn only_odd_widths_take_more_memory() -> Result<()> {
    let bytes = |intermediate, pads| {
        let config = MlpConfig::gated("mlp", 256, intermediate, Activation::Silu);
        let options = options().pad_widths(pads);
        let bench =
            Bench::new(&Device::cpu(), &options, Options::new(), 256, |graph, start| graph.mlp(start.x, &config));
        bench.map(|bench| bench.fsdp.plan().peak_memory_bytes())
    };
    assert!(bytes(301, true)? > bytes(301, false)?);
    assert_eq!(bytes(296, true)?, bytes(296, false)?);
    Ok(())
}
