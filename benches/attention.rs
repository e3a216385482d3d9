//! Times attention's two passes on one shape, and prints their seconds. `attention.py` runs it beside PyTorch.

use std::time::Duration;

use flatshard_kernels::internal::{AttentionInternals, DeviceInternals, StreamInternals};
use flatshard_kernels::ops::{self, Attention, Dropout};
use flatshard_kernels::{DType, Device, Error, Result, Tensor, Write};

const USAGE: &str =
    "usage: attention cpu|cuda|cuda-portable [--non-causal] [--dropout] BATCH,SEQ,HEADS,KV_HEADS,HEAD_DIM...";
const ROUNDS: usize = 5;
/// GPT-2's.
const DROPOUT: f32 = 0.1;

#[derive(Clone, Copy)]
struct Options {
    portable: bool,
    causal: bool,
    dropout: bool,
}

fn random(device: &Device, dtype: DType, rows: usize, cols: usize) -> Result<Tensor> {
    let wide = device.zeros(DType::F32, rows, cols)?;
    let tensor = device.zeros(dtype, rows, cols)?;
    ops::fill_normal(device.stream(), wide.view(), cols as u64, 0, 1.0)?;
    ops::convert(device.stream(), wide.view(), tensor.view(), Write::Set)?;
    Ok(tensor)
}

/// The median of several rounds. Each is queued behind a pause, so the host's launches do not count.
fn seconds(device: &Device, pass: impl Fn() -> Result<()>) -> Result<f64> {
    let stream = device.stream();
    let start = device.new_timed_event()?;
    let end = device.new_timed_event()?;
    let calls = if device.is_cuda() { 20 } else { 2 };
    let mut rounds = Vec::new();
    pass()?;
    for _ in 0..ROUNDS {
        stream.delay(Duration::from_millis(20))?;
        stream.record(&start)?;
        (0..calls).try_for_each(|_| pass())?;
        stream.record(&end)?;
        stream.synchronize()?;
        rounds.push(end.seconds_since(&start)? / f64::from(calls));
    }
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2])
}

fn measure(device: &Device, options: Options, [batch, seq, heads, kv_heads, head_dim]: [usize; 5]) -> Result<[f64; 2]> {
    let keys: Vec<u32> = (0..2 * batch * seq).map(|word| word as u32).collect();
    let keys = device.tensor(&keys, batch * seq, 2)?;
    let attention = Attention::new(batch, seq, heads, kv_heads, head_dim)
        .portable(options.portable)
        .deterministic(false)
        .causal(options.causal)
        .dropout(options.dropout.then(|| Dropout::new(DROPOUT, keys.view(), 0)));
    let stream = device.stream();
    let dtype = if device.is_cuda() { DType::BF16 } else { DType::F32 };
    let [q_end, k_end, v_end] = [heads, heads + kv_heads, heads + 2 * kv_heads].map(|heads| heads * head_dim);
    let matrix = |cols| random(device, dtype, batch * seq, cols);
    let qkv = matrix(v_end)?;
    let d_qkv = matrix(v_end)?;
    let out = matrix(q_end)?;
    let d_out = matrix(q_end)?;
    let lse = device.zeros(DType::F32, 1, attention.lse_len())?;
    let workspace = device.zeros(DType::F32, 1, attention.workspace_len())?;
    let [qkv, d_qkv, out, d_out, lse, workspace] = [&qkv, &d_qkv, &out, &d_out, &lse, &workspace].map(Tensor::view);
    let q = qkv.slice_cols(0..q_end)?;
    let k = qkv.slice_cols(q_end..k_end)?;
    let v = qkv.slice_cols(k_end..v_end)?;
    let dq = d_qkv.slice_cols(0..q_end)?;
    let dk = d_qkv.slice_cols(q_end..k_end)?;
    let dv = d_qkv.slice_cols(k_end..v_end)?;
    Ok([
        seconds(device, || attention.forward(stream, q, k, v, out, lse))?,
        seconds(device, || attention.backward(stream, q, k, v, out, lse, d_out, dq, dk, dv, workspace))?,
    ])
}

fn main() -> Result<()> {
    // Cargo adds `--bench`.
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench").peekable();
    let (device, portable) = match arguments.next().as_deref() {
        None => {
            println!("{USAGE}");
            return Ok(());
        }
        Some("cpu") => (Device::cpu(), false),
        Some("cuda") => (Device::cuda(0)?, false),
        Some("cuda-portable") => (Device::cuda(0)?, true),
        Some(_) => return Err(Error::invalid(USAGE)),
    };
    let mut options = Options { portable, causal: true, dropout: false };
    while let Some(flag) = arguments.next_if(|argument| argument.starts_with("--")) {
        match flag.as_str() {
            "--non-causal" => options.causal = false,
            "--dropout" => options.dropout = true,
            _ => return Err(Error::invalid(USAGE)),
        }
    }
    for shape in arguments {
        let sizes = shape.split(',').map(|size| size.parse().ok()).collect::<Option<Vec<usize>>>();
        let sizes = sizes.and_then(|sizes| sizes.try_into().ok()).ok_or_else(|| Error::invalid(USAGE))?;
        let [forward, backward] = measure(&device, options, sizes)?;
        println!("{forward} {backward}");
    }
    Ok(())
}
