//! Times each kernel at a Llama's sizes, beside this device's limits as measured in the same run: a plain copy for the
//! kernels that move memory, a large square product for the matmuls, and a dense one for those of experts.
//!
//! `cargo bench -p flatshard-kernels --bench roofline [-- TOKENS HIDDEN INTERMEDIATE VOCABULARY]`
//!
//! A GPU runs in bf16 and a CPU in fp32. Each kernel cycles through several copies of its data, to defeat the caches.

use std::time::Instant;

use flatshard_kernels::ops::{self, Activation, AdamWStep, ExactSum, Groups, Norm, NormGrads, Positions};
use flatshard_kernels::{DType, Device, Error, Result, Tensor, View, Write, cuda};

const COPIES: usize = 3;
const HEAD_DIM: usize = 64;

#[derive(Clone, Copy)]
struct Sizes {
    tokens: usize,
    hidden: usize,
    intermediate: usize,
    vocabulary: usize,
}

struct Bench {
    device: Device,
    dtype: DType,
    /// The rate of the line that the next ones are compared with.
    limit: Option<f64>,
}

/// `COPIES` matrices of one shape.
struct Copies(Vec<Tensor>);

impl Copies {
    fn get(&self, call: usize) -> View<'_> {
        self.0[call % COPIES].view()
    }
}

impl Bench {
    fn random(&self, dtype: DType, rows: usize, cols: usize) -> Result<Copies> {
        let stream = self.device.stream();
        let wide = self.device.zeros(DType::F32, rows, cols)?;
        ops::fill_normal(stream, wide.view(), (rows + cols) as u64, 0, 0.5)?;
        let copy = |_| {
            let tensor = self.device.zeros(dtype, rows, cols)?;
            ops::convert(stream, wide.view(), tensor.view(), Write::Set).map(|()| tensor)
        };
        (0..COPIES).map(copy).collect::<Result<_>>().map(Copies)
    }

    fn matrix(&self, rows: usize, cols: usize) -> Result<Copies> {
        self.random(self.dtype, rows, cols)
    }

    fn section(&mut self, title: &str, unit: &str) {
        println!("\n| {title} | µs | {unit} | of its limit |\n|---|---:|---:|---:|");
        self.limit = None;
    }

    /// Prints one line for an operation that moves `work` bytes or does `work` floating-point operations.
    fn time(&mut self, name: &str, work: usize, run: impl Fn(usize) -> Result<()>) -> Result<()> {
        let stream = self.device.stream();
        let seconds_per_call = |calls: usize| {
            let begun = Instant::now();
            (0..calls).try_for_each(&run)?;
            stream.synchronize().map(|()| begun.elapsed().as_secs_f64() / calls as f64)
        };
        seconds_per_call(COPIES)?;
        let calls = (0.1 / seconds_per_call(COPIES)?) as usize;
        let seconds = seconds_per_call(calls.max(COPIES))?;
        let rate = work as f64 / seconds / 1e9;
        let share = 100.0 * rate / *self.limit.get_or_insert(rate);
        println!("| {name} | {:.1} | {rate:.0} | {share:.0}% |", seconds * 1e6);
        Ok(())
    }

    fn activations(&mut self, Sizes { tokens, hidden, intermediate, vocabulary }: Sizes) -> Result<()> {
        let s = &self.device.stream().clone();
        let logits = self.matrix(tokens / 4, vocabulary)?;
        let other = self.matrix(tokens / 4, vocabulary)?;
        self.time("copy", 2 * logits.get(0).bytes(), |i| s.copy(logits.get(i), other.get(i)))?;

        let x = self.matrix(tokens, hidden)?;
        let y = self.matrix(tokens, hidden)?;
        let z = self.matrix(tokens, hidden)?;
        let w = self.matrix(1, hidden)?;
        let norm = Norm::rms(w.get(0), 1e-5);
        let bytes = x.get(0).bytes();
        self.time("RMSNorm", 2 * bytes, |i| norm.forward(s, x.get(i), y.get(i)))?;
        self.time("residual + RMSNorm", 4 * bytes, |i| norm.add_forward(s, x.get(i), y.get(i), z.get(i), y.get(i)))?;
        let partials = self.device.zeros(DType::F32, Norm::partial_rows(tokens, hidden, hidden), hidden)?;
        let d_weight = self.device.zeros(DType::F32, 1, hidden)?;
        self.time("RMSNorm backward, with its output and weight gradient", 5 * bytes, |i| {
            let dx = z.get(i);
            let output = Some(y.get(i));
            let partials = partials.view();
            norm.backward(s, x.get(i), y.get(i), NormGrads { residual: Some(dx), dx, output, partials })?;
            ops::sum_rows(s, partials, d_weight.view(), Write::Add)
        })?;
        self.time("bias gradient", bytes, |i| ops::sum_rows(s, x.get(i), d_weight.view(), Write::Add))?;
        let table = self.random(DType::F32, tokens, HEAD_DIM)?;
        self.time("RoPE", 2 * bytes, |i| {
            ops::rope(s, z.get(i), table.get(0).cols(), table.get(0), Positions::Sequences(tokens / 4))
        })?;

        let gate_up = self.matrix(tokens, 2 * intermediate)?;
        let product = self.matrix(tokens, intermediate)?;
        let wide = product.get(0).bytes();
        self.time("SwiGLU", 3 * wide, |i| ops::swiglu(s, gate_up.get(i), product.get(i)))?;
        self.time("SwiGLU backward, with its output", 6 * wide, |i| {
            ops::swiglu_backward(s, gate_up.get(i), product.get(i), Some(product.get(i)))
        })?;
        self.time("GELU", 2 * wide, |i| ops::gelu(s, product.get(i), product.get(i)))?;

        // Zipf's law, as in text: the commonest ids come hundreds of times.
        let rank = |token: usize| (vocabulary as f64).powf((token as f64 * 0.618_034).fract()) as u32 - 1;
        let ids = self.device.tensor(&(0..tokens).map(rank).collect::<Vec<_>>(), 1, tokens)?;
        let d_table = self.device.zeros(DType::F32, vocabulary, hidden)?;
        self.time("embedding backward", bytes + 8 * tokens * hidden, |i| {
            ops::embedding_backward(s, x.get(i), ids.view(), d_table.view())
        })?;
        let targets = ids.view().slice(0..tokens / 4)?;
        let losses = self.device.zeros(DType::F32, 1, tokens / 4)?;
        self.time("cross-entropy and its gradient", 2 * logits.get(0).bytes(), |i| {
            ops::cross_entropy(s, logits.get(i), targets, None, losses.view(), Some(1.0))
        })
    }

    fn updates(&mut self, len: usize) -> Result<()> {
        let s = &self.device.stream().clone();
        let grad = self.random(DType::F32, 1, len)?;
        let main = self.random(DType::F32, 1, len)?;
        let compute = self.matrix(1, len)?;
        let m = self.device.zeros(DType::F32, 1, len)?;
        let v = self.device.zeros(DType::F32, 1, len)?;
        let acc = self.device.zeros(DType::I64, 1, ExactSum::LEN)?;
        let narrow = compute.get(0).bytes();
        let step = AdamWStep {
            lr: 1e-4,
            beta1: 0.9,
            beta2: 0.95,
            eps: 1e-8,
            weight_decay: 0.1,
            step: 9,
            grad_scale: 1.0,
            rounding: ops::Rounding::default(),
        };
        self.time("AdamW", 28 * len + narrow, |i| {
            ops::adamw(s, grad.get(i), main.get(i), m.view(), v.view(), Some(compute.get(i)), step)
        })?;
        self.time("gradient norm", 4 * len, |i| ops::add_squares(s, grad.get(i), acc.view()))?;
        self.time("add to fp32", 8 * len + narrow, |i| ops::convert(s, compute.get(i), main.get(i), Write::Add))?;
        self.time("sum of 8 slices", 5 * len, |i| {
            ops::sum_slices(s, grad.get(i).reshape(8, len / 8)?, main.get(i).slice(0..len / 8)?, Write::Add, 8)
        })
    }

    fn matmuls(&mut self, Sizes { tokens, hidden, intermediate, vocabulary }: Sizes) -> Result<()> {
        let s = &self.device.stream().clone();
        let side = if self.device.is_cuda() { 8192 } else { 1536 };
        let a = self.matrix(side, side)?;
        let out = self.matrix(side, side)?;
        self.time("square", 2 * side.pow(3), |i| ops::matmul(s, a.get(i), a.get(i + 1).t(), out.get(i), Write::Set))?;
        let layers = [
            ("attention output", tokens, hidden, hidden),
            ("gate and up", tokens, hidden, 2 * intermediate),
            ("down", tokens, intermediate, hidden),
            ("head", tokens / 2, hidden, vocabulary),
        ];
        for (name, tokens, inputs, outputs) in layers {
            let x = self.matrix(tokens, inputs)?;
            let y = self.matrix(tokens, outputs)?;
            let w = self.matrix(outputs, inputs)?;
            let dx = self.device.zeros(self.dtype, tokens, inputs)?;
            let dw = self.device.zeros(DType::F32, outputs, inputs)?;
            let mut time = |pass: &str, run: &dyn Fn(usize) -> Result<()>| {
                self.time(&format!("{name}, {pass}"), 2 * tokens * inputs * outputs, run)
            };
            time("forward", &|i| ops::matmul(s, x.get(i), w.get(i).t(), y.get(i), Write::Set))?;
            time("input gradient", &|i| ops::matmul(s, y.get(i), w.get(i), dx.view(), Write::Set))?;
            time("weight gradient added to fp32", &|i| ops::matmul(s, y.get(i).t(), x.get(i), dw.view(), Write::Add))?;
        }
        let x = self.matrix(tokens, hidden)?;
        let gate_up = self.matrix(tokens, 2 * intermediate)?;
        let out = self.matrix(tokens, intermediate)?;
        let work = 2 * tokens * hidden * intermediate;
        let up = self.matrix(2 * intermediate, hidden)?;
        let down = self.matrix(hidden, intermediate)?;
        self.time("gate and up, forward with SwiGLU", 2 * work, |i| {
            ops::matmul_glu(s, Activation::Silu, x.get(i).into(), up.get(i).t(), gate_up.get(i), out.get(i))
        })?;
        self.time("down, input gradient with SwiGLU's", work, |i| {
            ops::matmul_glu_backward(
                s,
                Activation::Silu,
                x.get(i).into(),
                down.get(i).into(),
                gate_up.get(i),
                out.get(i),
            )
        })
    }

    /// Those of Qwen3-30B-A3B's experts, each beside one matmul of the same work. Runs differ by up to a half.
    fn grouped_matmuls(&mut self, Sizes { tokens, hidden, .. }: Sizes) -> Result<()> {
        let s = &self.device.stream().clone();
        let experts = if self.device.is_cuda() { 128 } else { 8 };
        let alignment = Groups::alignment(s);
        let mut offsets = vec![0];
        for expert in 0..experts {
            let picks = 16 * tokens * (24 + expert * 7 % 17) / (32 * experts);
            offsets.push(offsets[expert] + picks.next_multiple_of(alignment) as u32);
        }
        let rows = offsets[experts] as usize;
        let offsets = self.device.tensor(&offsets, 1, experts + 1)?;
        let groups = Groups { offsets: offsets.view() };
        let intermediate = 3 * hidden / 8;
        for (name, inputs, outputs) in [("gate and up", hidden, 2 * intermediate), ("down", intermediate, hidden)] {
            let x = self.matrix(rows, inputs)?;
            let y = self.matrix(rows, outputs)?;
            let w = self.matrix(experts * outputs, inputs)?;
            let dx = self.device.zeros(self.dtype, rows, inputs)?;
            let dw = self.device.zeros(DType::F32, experts * outputs, inputs)?;
            let one_w = w.get(0).slice_rows(0..outputs)?;
            let one_dw = dw.view().slice_rows(0..outputs)?;
            let mut time = |pass: &str, dense: &dyn Fn(usize) -> Result<()>, grouped: &dyn Fn(usize) -> Result<()>| {
                self.limit = None;
                self.time(&format!("{name}, {pass}, dense"), 2 * rows * inputs * outputs, dense)?;
                self.time(&format!("{name}, {pass}, grouped"), 2 * rows * inputs * outputs, grouped)
            };
            time("forward", &|i| ops::matmul(s, x.get(i), one_w.t(), y.get(i), Write::Set), &|i| {
                groups.matmul(s, x.get(i), w.get(i).t(), y.get(i))
            })?;
            time("input gradient", &|i| ops::matmul(s, y.get(i), one_w, dx.view(), Write::Set), &|i| {
                groups.matmul(s, y.get(i), w.get(i).into(), dx.view())
            })?;
            time("weight gradient", &|i| ops::matmul(s, y.get(i).t(), x.get(i), one_dw, Write::Add), &|i| {
                groups.weight_grad(s, y.get(i), x.get(i), dw.view(), Write::Add)
            })?;
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let on_gpu = cuda::gpu_count().is_ok_and(|count| count > 0);
    let given = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let given: Vec<usize> = given.map(|size| size.parse().map_err(Error::invalid)).collect::<Result<_>>()?;
    let [tokens, hidden, intermediate, vocabulary] = match given[..] {
        [] if on_gpu => [8192, 2048, 8192, 128_256],
        [] => [512, 576, 1536, 49_152],
        [a, b, c, d] if given.iter().all(|&size| size >= 4) => [a, b, c, d],
        _ => return Err(Error::invalid("give four sizes of at least 4: TOKENS HIDDEN INTERMEDIATE VOCABULARY")),
    };
    let sizes = Sizes { tokens, hidden, intermediate, vocabulary };
    let (device, dtype) = if on_gpu { (Device::cuda(0)?, DType::BF16) } else { (Device::cpu(), DType::F32) };
    println!(
        "{device}, {dtype}: {tokens} tokens, hidden {hidden}, intermediate {intermediate}, vocabulary {vocabulary}"
    );

    let mut bench = Bench { device, dtype, limit: None };
    bench.section("kernel", "GB/s");
    bench.activations(sizes)?;
    bench.updates((4 * hidden * intermediate).next_multiple_of(8 * ops::BLOCK))?;
    bench.section("matmul", "GFLOP/s");
    bench.matmuls(sizes)?;
    bench.section("matmul of experts", "GFLOP/s");
    bench.grouped_matmuls(sizes)
}
