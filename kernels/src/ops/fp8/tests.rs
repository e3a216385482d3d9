use super::*;
use crate::ops::testing::{Fixture, Sample, in_every_setting, results, scale_for};
use crate::ops::{self, Norm, NormGrads, Positions, matmul};
use crate::tensor::ViewInternals;
use crate::test_support::on_both_devices;
use crate::{Device, Tensor, Write, bf16};

/// E4M3 as its specification words it.
fn value_of(code: u8) -> f64 {
    let exponent = i32::from(code >> 3 & 15);
    let mantissa = f64::from(code & 7) / 8.0;
    let size = if exponent == 0 { mantissa / 64.0 } else { (1.0 + mantissa) * 2f64.powi(exponent - 7) };
    if code >= 128 { -size } else { size }
}

/// The nearest value, and of two the one with the even code.
fn nearest(value: f64) -> f64 {
    let above = (1..127).find(|&code| value_of(code) >= value.abs()).unwrap_or(126);
    let [down, up] = [above - 1, above].map(|code| (value_of(code) - value.abs()).abs());
    value_of(if down < up || (down == up && above % 2 == 1) { above - 1 } else { above }).copysign(value)
}

/// FP8 tensors, whose transpose starts as NaN.
struct Quantized {
    scale: Tensor,
    plain: Tensor,
    transposed: Tensor,
}

fn quantized(device: &Device, src: View) -> Quantized {
    let rows = src.rows();
    let cols = src.cols();
    let padded = src.rows().next_multiple_of(FP8_MULTIPLE);
    let scale = device.zeros(DType::F32, 1, 1).unwrap();
    let plain = device.zeros(DType::F8E4M3, rows, cols).unwrap();
    let stream = device.stream();
    let transposed = device.zeros(DType::F8E4M3, cols, padded).unwrap();
    stream.write(transposed.view().reinterpret(DType::U8).unwrap(), &vec![u8::MAX; cols * padded]).unwrap();
    fit_scale(stream, src, DType::F8E4M3, scale.view()).unwrap();
    quantize(stream, src, scale.view(), plain.view(), Some(transposed.view())).unwrap();
    Quantized { scale, plain, transposed }
}

fn values(fixture: &mut Fixture, codes: View, scale: &Tensor) -> Vec<f64> {
    let out = fixture.blank(DType::F32, [codes.rows(), codes.cols()]);
    dequantize(fixture.device.stream(), codes, scale.view(), out.view()).unwrap();
    fixture.read(&out)
}

fn every_code_and_every_tie_rounds_as_specified(device: &Device) {
    let steps = (0..126)
        .flat_map(|code| [0.0, 0.49, 0.5, 0.51].map(|part| value_of(code) * (1.0 - part) + value_of(code + 1) * part));
    let inputs: Vec<f32> = steps.chain([448.0, 470.0, 1e30]).flat_map(|value| [value as f32, -value as f32]).collect();
    let src = device.tensor(&inputs, 1, inputs.len()).unwrap();
    let one = device.tensor(&[1.0f32], 1, 1).unwrap();
    let stream = device.stream();
    let codes = device.zeros(DType::F8E4M3, 1, inputs.len()).unwrap();
    quantize(stream, src.view(), one.view(), codes.view(), None).unwrap();
    dequantize(stream, codes.view(), one.view(), src.view()).unwrap();
    let codes = stream.read::<u8>(codes.view().reinterpret(DType::U8).unwrap()).unwrap();
    for ((input, code), back) in inputs.into_iter().zip(codes).zip(stream.read::<f32>(src.view()).unwrap()) {
        assert_eq!([value_of(code), back.into()], [nearest(f64::from(input).clamp(-448.0, 448.0)); 2], "{input}");
    }
}

fn a_tensor_and_its_transpose_share_the_fitted_scale(device: &Device) {
    in_every_setting(device, |fixture| {
        for ([rows, cols], size) in
            [([1, 1], 448.0), ([5, 37], 1e-3), ([131, 136], 900.0), ([152, 272], 7.0), ([2176, 16], 1.0)]
        {
            let src = fixture.random([rows, cols], size);
            let Quantized { scale, plain, transposed } = quantized(&fixture.device, src.view());
            let factor = scale_for(&src.values);
            assert_eq!(fixture.device.stream().read::<f32>(scale.view()).unwrap(), [factor as f32]);
            let expected: Vec<f64> = src.values.iter().map(|value| nearest(value / factor) * factor).collect();
            assert!(values(fixture, plain.view(), &scale) == expected);

            let flipped = |width: usize| {
                let at = |i: usize| expected.get(i % width * cols + i / width).copied().unwrap_or(0.0);
                (0..cols * width).map(at).collect::<Vec<_>>()
            };
            assert!(values(fixture, transposed.view(), &scale) == flipped(transposed.view().cols()));
            let copy = fixture.device.zeros(DType::F8E4M3, cols, rows).unwrap();
            transpose(fixture.device.stream(), plain.view(), copy.view()).unwrap();
            assert!(values(fixture, copy.view(), &scale) == flipped(rows));
        }
    });
}

fn dither_keeps_zeros_and_the_mean_of_values_below_the_smallest_step(device: &Device) {
    const COLS: usize = 4000;
    let fixture = &mut Fixture::new(device, DType::BF16, 8);
    let step = value_of(1);
    let sizes = [0.0, step / 16.0, -0.375 * step, 2.25 * step, 3.0];
    let src = fixture.matrix(DType::BF16, [5, COLS], &sizes.map(|size| [4.0 * size; COLS]).concat());
    let factors = device.tensor(&[0.25f32; 5], 1, 5).unwrap();
    let Quantized { plain, transposed, .. } = quantized(device, src.view());
    let one = device.tensor(&[1.0f32], 1, 1).unwrap();
    let room = super::Quantized { scale: one.view(), plain: plain.view(), transposed: Some(transposed.view()) };
    room.write_with_dither(device.stream(), src.view(), Some(factors.view())).unwrap();

    let flipped = values(fixture, transposed.view(), &one);
    for (row, (found, size)) in values(fixture, plain.view(), &one).chunks(COLS).zip(sizes).enumerate() {
        assert!(found.iter().all(|value| (value - size).abs() < step), "{size}");
        assert!((found.iter().sum::<f64>() / COLS as f64 - size).abs() < step / 100.0, "{size}");
        assert!(flipped[row..].iter().step_by(FP8_MULTIPLE).eq(found));
    }
}

fn all_three_products_of_a_layer_match_f64(device: &Device) {
    results(device, |fixture| {
        let tokens = 21;
        let inputs = 48;
        let outputs = 32;
        let stream = &fixture.device.stream().clone();
        let samples = [([tokens, inputs], 30.0), ([outputs, inputs], 0.01), ([tokens, outputs], 2.0)];
        let [x, w, dy] =
            samples.map(|(shape, size)| quantized(&fixture.device.clone(), fixture.random(shape, size).view()));
        let products = [
            ([&x.plain, &w.plain], [&x.scale, &w.scale], fixture.dtype, Write::Set),
            ([&dy.plain, &w.transposed], [&dy.scale, &w.scale], fixture.dtype, Write::Set),
            ([&dy.transposed, &x.transposed], [&dy.scale, &x.scale], DType::F32, Write::Add),
        ];
        for ([a, b], [a_scale, b_scale], dtype, write) in products {
            let a = a.view();
            let b = b.view();
            let left = values(fixture, a, a_scale);
            let right = values(fixture, b, b_scale);
            let n = b.rows();
            let k = b.cols();
            let out = fixture.random_of(dtype, [a.rows(), n], 1.0);
            let queued = matmul(stream, a.scaled(a_scale.view()), b.scaled(b_scale.view()).t(), out.view(), write);
            if fixture.device.is_cuda() && !out.view().is_contiguous() {
                assert!(queued.unwrap_err().to_string().contains("multiple of 16 bytes"));
                continue;
            }
            queued.unwrap();
            let terms = |i: usize| left[i / n * k..][..k].iter().zip(&right[i % n * k..]).map(|(a, b)| a * b);
            let old = |i: usize| if write == Write::Add { out.values[i] } else { 0.0 };
            let expected: Vec<f64> = (0..out.values.len()).map(|i| old(i) + terms(i).sum::<f64>()).collect();
            let largest = (0..expected.len()).flat_map(terms).fold(0.0, |largest: f64, term| largest.max(term.abs()));
            // FP8 tensor cores keep 14 bits, not 24, of each term beside the largest.
            fixture.expect(&out, &expected, largest * if fixture.device.is_cuda() { k as f64 * 128.0 } else { 4.0 });
        }
    });
}

fn zeros_and_a_lone_huge_value_give_no_nan_and_infinity_does(device: &Device) {
    let ones = quantized(device, device.tensor(&[1.0f32; 256], 16, 16).unwrap().view());
    let first_sums = |first: f32, rest: f32| {
        let values: [f32; 256] = std::array::from_fn(|i| if i == 0 { first } else { rest });
        let x = quantized(device, device.tensor(&values, 16, 16).unwrap().view());
        let a = x.plain.view().scaled(x.scale.view());
        let b = ones.plain.view().scaled(ones.scale.view());
        let out = device.zeros(DType::F32, 16, 16).unwrap();
        matmul(device.stream(), a, b.t(), out.view(), Write::Set).unwrap();
        device.stream().read::<f32>(out.view().slice_cols(0..1).unwrap()).unwrap()
    };
    assert_eq!(first_sums(0.0, 0.0), [0.0; 16]);
    assert_eq!(first_sums(2f32.powi(126), 1.0)[..2], [2f32.powi(126), 0.0]);
    assert!(first_sums(f32::INFINITY, 1.0).iter().chain(&first_sums(f32::NAN, 1.0)).all(|sum| sum.is_nan()));
}

/// Runs `write` on `out` with a scale to fit, and checks that scale.
#[track_caller]
fn expect_fit(fixture: &mut Fixture, out: &Sample, write: impl FnOnce(&Stream, View) -> Result<()>) {
    let stream = &fixture.device.stream().clone();
    let scale = fixture.device.zeros(DType::F32, 1, 1).unwrap();
    write(stream, out.view().fitting(scale.view()).unwrap()).unwrap();
    assert_eq!(stream.read::<f32>(scale.view()).unwrap(), [scale_for(&fixture.read(out)) as f32]);
}

/// Attention's own tests check its scales.
fn producers_fit_the_scale_of_what_they_write(device: &Device) {
    const ROWS: usize = 19;
    const COLS: usize = 6 * 50;
    in_every_setting(device, |fixture| {
        // One element decides each scale: the first, one at the ragged end, and some between.
        for peak in [0, 1234, 3 * COLS + 37, 5555, ROWS * COLS - 1] {
            let mut peaked = |parts: usize| {
                let size = |i: usize| if i / (parts * COLS) * COLS + i % COLS == peak { 40.0 } else { 0.5 };
                let values: Vec<f64> = (0..ROWS * parts * COLS).map(|i| size(i) + fixture.uniform()).collect();
                fixture.matrix(fixture.dtype, [ROWS, parts * COLS], &values)
            };
            let [gate_up, x, d] = [2, 1, 1].map(&mut peaked);
            let out = fixture.blank(fixture.dtype, [ROWS, COLS]);
            let plain = fixture.random([ROWS, COLS], 1.0);
            expect_fit(fixture, &out, |stream, out| ops::swiglu(stream, gate_up.view(), out));
            expect_fit(fixture, &out, |stream, out| ops::gelu(stream, x.view(), out));

            let [weight, bias] = [1.0, 0.1].map(|value| fixture.matrix(fixture.dtype, [1, COLS], &[value; COLS]));
            let partials = fixture.blank(DType::F32, [Norm::partial_rows(ROWS, COLS, COLS), COLS]);
            for norm in [Norm::rms(weight.view(), 1e-5), Norm::layer(weight.view(), bias.view(), 1e-5)] {
                expect_fit(fixture, &out, |stream, out| norm.forward(stream, x.view(), out));
                expect_fit(fixture, &out, |stream, dx| {
                    let grads = NormGrads { residual: Some(d.view()), dx, output: None, partials: partials.view() };
                    norm.backward(stream, plain.view(), plain.view(), grads)
                });
            }

            let table = fixture.random_of(DType::F32, [ROWS, 50], 1.0);
            expect_fit(fixture, &gate_up, |stream, gate_up| ops::swiglu_backward(stream, gate_up, d.view(), None));
            expect_fit(fixture, &x, |stream, x| ops::gelu_backward(stream, x, d.view(), None));
            expect_fit(fixture, &d, |stream, d| {
                ops::rope_backward(stream, d, 50, table.view(), Positions::Sequences(ROWS))
            });
        }
    });
}

fn a_scale_fits_the_rounded_value_and_never_falls(device: &Device) {
    let stream = device.stream();
    let scale = device.zeros(DType::F32, 1, 1).unwrap();
    let fitted = |gate: f32, up: f32| {
        let gate_up = device.tensor(&[gate, up].map(bf16::from_f32), 1, 2).unwrap();
        let out = device.zeros(DType::BF16, 1, 1).unwrap();
        ops::swiglu(stream, gate_up.view(), out.view().fitting(scale.view()).unwrap()).unwrap();
        stream.read::<f32>(scale.view()).unwrap()[0]
    };
    // 448.5 is stored as 448.
    assert_eq!([fitted(23.0, 19.5), fitted(1.0, 1.0), fitted(30.0, -15.0)], [1.0, 1.0, 2.0]);
    assert!(fitted(1.0, f32::NAN).is_nan() && fitted(1.0, 1.0).is_nan());
}

#[test]
fn an_operation_that_cannot_fit_a_scale_refuses_it() {
    let device = Device::cpu_with_threads(1);
    let [x, y, scale] = [2, 2, 1].map(|cols| device.zeros(DType::F32, 1, cols).unwrap());
    let stream = device.stream();
    let x = x.view();
    let out = y.view().fitting(scale.view()).unwrap();
    for refused in [ops::fill(stream, out, 1.0), ops::convert(stream, x, out, Write::Set), stream.copy(x, out)] {
        assert!(refused.unwrap_err().to_string().contains("cannot fit an FP8 scale"));
    }
    for scale in [y.view(), scale.view().read_only(), x.slice(0..1).unwrap()] {
        assert!(fit_scale(stream, x, DType::F8E4M3, scale).unwrap_err().to_string().contains("one writable fp32"));
    }
    assert!(fit_scale(stream, x, DType::BF16, scale.view()).unwrap_err().to_string().contains("format"));
}

#[test]
fn a_gpu_before_ada_is_refused_by_name() {
    let zeros = |dtype, side| Device::cpu_with_threads(1).zeros(dtype, side, side).unwrap();
    let codes = zeros(DType::F8E4M3, 16);
    let scale = zeros(DType::F32, 1);
    let out = zeros(DType::BF16, 16);
    let scaled = codes.view().scaled(scale.view());
    let check = |gpu| check_gpu_matmul(gpu, scaled, scaled.t(), out.view()).map_err(|error| error.to_string());
    let refusal = "NVIDIA A100 (sm_80) cannot multiply in FP8, which needs Ada, Hopper or later: use bf16";
    assert_eq!(check(("NVIDIA A100", 80)), Err(refusal.into()));
    assert_eq!([86, 89, 90, 100, 120].map(|gpu| check(("", gpu)).is_ok()), [false, true, true, true, true]);
}

fn the_largest_scale_of_each_column_wins_and_nan_beats_all(device: &Device) {
    let candidates = device.tensor(&[1.0, 0.0, f32::NAN, 0.5, 4.0, 8.0], 2, 3).unwrap();
    let scales = device.tensor(&[64.0f32; 3], 1, 3).unwrap();
    largest_scales(device.stream(), candidates.view(), scales.view()).unwrap();
    let scales = device.stream().read::<f32>(scales.view()).unwrap();
    assert!(scales[..2] == [1.0, 4.0] && scales[2].is_nan());
}

fn fp8_operands_need_scales_and_on_a_gpu_round_sizes(device: &Device) {
    let codes = device.zeros(DType::F8E4M3, 3, 3).unwrap();
    let scale = device.zeros(DType::F32, 1, 1).unwrap();
    let scaled = codes.view().scaled(scale.view());
    let out = device.zeros(DType::F32, 3, 3).unwrap();
    let error = matmul(device.stream(), codes.view(), scaled.t(), out.view(), Write::Set).unwrap_err();
    assert!(error.to_string().contains("needs its scale"), "{error}");
    match matmul(device.stream(), scaled, scaled.t(), out.view(), Write::Set) {
        Ok(()) => assert!(!device.is_cuda()),
        Err(error) => assert!(device.is_cuda() && error.to_string().contains("multiples of 16"), "{error}"),
    }
}

on_both_devices!(
    every_code_and_every_tie_rounds_as_specified,
    a_tensor_and_its_transpose_share_the_fitted_scale,
    dither_keeps_zeros_and_the_mean_of_values_below_the_smallest_step,
    all_three_products_of_a_layer_match_f64,
    zeros_and_a_lone_huge_value_give_no_nan_and_infinity_does,
    producers_fit_the_scale_of_what_they_write,
    a_scale_fits_the_rounded_value_and_never_falls,
    the_largest_scale_of_each_column_wins_and_nan_beats_all,
    fp8_operands_need_scales_and_on_a_gpu_round_sizes
);
