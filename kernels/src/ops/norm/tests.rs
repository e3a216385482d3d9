use super::*;
use crate::ops::sum_rows;
use crate::ops::testing::{Fixture, in_every_setting, slope};
use crate::test_support::on_both_devices;
use crate::{Device, Write};

const EPS: f32 = 0.01;

fn normalised(x: &[f64], centred: bool) -> Vec<f64> {
    let mean = if centred { x.iter().sum::<f64>() / x.len() as f64 } else { 0.0 };
    let variance = x.iter().map(|x| (x - mean).powi(2)).sum::<f64>() / x.len() as f64;
    x.iter().map(|x| (x - mean) / (variance + f64::from(EPS)).sqrt()).collect()
}

/// The input's gradient for one group, given that of its normalised values.
fn input_gradient(x: &[f64], g: &[f64], centred: bool) -> Vec<f64> {
    let normal = normalised(x, centred);
    let width = x.len() as f64;
    let scale = ((1.0 - normal.iter().map(|n| n * n).sum::<f64>() / width) / f64::from(EPS)).sqrt();
    let along = g.iter().zip(&normal).map(|(g, n)| g * n).sum::<f64>() / width;
    let shift = if centred { g.iter().sum::<f64>() / width } else { 0.0 };
    g.iter().zip(&normal).map(|(g, n)| (g - shift - n * along) * scale).collect()
}

#[test]
fn the_reference_gradient_matches_finite_differences() {
    let x = [0.3, -1.0, 0.8];
    let g = [1.0, 0.5, -2.0];
    for centred in [false, true] {
        for (i, found) in input_gradient(&x, &g, centred).into_iter().enumerate() {
            let loss = |value| {
                let moved: [f64; 3] = std::array::from_fn(|j| if j == i { value } else { x[j] });
                normalised(&moved, centred).iter().zip(g).map(|(n, g)| n * g).sum()
            };
            assert!((found - slope(loss, x[i])).abs() < 1e-8);
        }
    }
}

/// With `fused`, there is a residual connection, and every output that may take an input's place does.
fn check(fixture: &mut Fixture, shape: [usize; 2], width: usize, weight_type: DType, centred: bool, fused: bool) {
    let stream = &fixture.device.stream().clone();
    let len = shape[0] * shape[1];
    let [weight, bias] = [(); 2].map(|()| fixture.random_of(weight_type, [1, width], 1.0));
    let norm = if centred { Norm::layer(weight.view(), bias.view(), EPS) } else { Norm::rms(weight.view(), EPS) };
    let [x, other, dy, skip] = [(); 4].map(|()| fixture.random(shape, 2.0));
    let [out, dx] = [(); 2].map(|()| fixture.blank(fixture.dtype, shape));
    if fused {
        norm.add_forward(stream, x.view(), other.view(), x.view(), out.view()).unwrap();
        fixture.expect(&x, &(0..len).map(|i| x.values[i] + other.values[i]).collect::<Vec<_>>(), 0.1);
    } else {
        norm.forward(stream, x.view(), out.view()).unwrap();
    }
    let input = fixture.read(&x);
    let normal: Vec<f64> = input.chunks(width).flat_map(|group| normalised(group, centred)).collect();
    let shift = |i: usize| if centred { bias.values[i % width] } else { 0.0 };
    fixture.expect(&out, &(0..len).map(|i| normal[i] * weight.values[i % width] + shift(i)).collect::<Vec<_>>(), 2.0);

    let partials = fixture.blank(DType::F32, [Norm::partial_rows(shape[0], shape[1], width), width]);
    let d_weight = fixture.blank(DType::F32, [1, width]);
    let dx = if fused { &skip } else { &dx };
    let residual = fused.then(|| skip.view());
    let output = fused.then(|| dy.view());
    norm.backward(
        stream,
        x.view(),
        dy.view(),
        NormGrads { residual, dx: dx.view(), output, partials: partials.view() },
    )
    .unwrap();
    sum_rows(stream, partials.view(), d_weight.view(), Write::Set).unwrap();

    let g: Vec<f64> = (0..len).map(|i| dy.values[i] * weight.values[i % width]).collect();
    let gradient = input.chunks(width).zip(g.chunks(width)).flat_map(|(x, g)| input_gradient(x, g, centred));
    let expected: Vec<f64> = gradient.zip(&skip.values).map(|(d, skip)| if fused { d + skip } else { d }).collect();
    fixture.expect(dx, &expected, 5.0);
    let sums: Vec<f64> =
        (0..width).map(|col| (col..len).step_by(width).map(|i| dy.values[i] * normal[i]).sum()).collect();
    fixture.expect(&d_weight, &sums, 2.0 + (len / width) as f64 / 2.0);
    fixture.read(&partials);
    if fused {
        assert!(fixture.read(&dy) == fixture.read(&out), "the output made again differs from the first");
    }
}

fn rms_norm_matches_f64(device: &Device) {
    in_every_setting(device, |fixture| {
        check(fixture, [0, 37], 37, fixture.dtype, false, true);
        check(fixture, [131, 577], 577, fixture.dtype, false, true);
        check(fixture, [9, 577], 577, fixture.dtype, false, false);
        check(fixture, [6, 8192], 8192, DType::F32, false, true);
    });
}

fn each_head_is_normalised_alone(device: &Device) {
    in_every_setting(device, |fixture| check(fixture, [41, 3 * 37], 37, fixture.dtype, false, false));
}

fn layer_norm_matches_f64(device: &Device) {
    in_every_setting(device, |fixture| {
        check(fixture, [35, 3], 3, DType::F32, true, false);
        check(fixture, [19, 771], 771, fixture.dtype, true, true);
    });
}

fn a_zero_centered_weight_too_small_for_its_type_still_counts(device: &Device) {
    let stream = device.stream();
    let x = device.tensor(&[1.0f32, -1.0], 1, 2).unwrap();
    let weight = device.tensor(&[0.001, -0.5].map(crate::bf16::from_f32), 1, 2).unwrap();
    Norm::zero_centered_rms(weight.view(), 0.0).forward(stream, x.view(), x.view()).unwrap();
    let out = stream.read::<f32>(x.view()).unwrap();
    assert!((out[0] - 1.001).abs() < 1e-5 && (out[1] + 0.5).abs() < 1e-6, "{out:?}");
}

on_both_devices!(
    a_zero_centered_weight_too_small_for_its_type_still_counts,
    rms_norm_matches_f64,
    each_head_is_normalised_alone,
    layer_norm_matches_f64
);

/// The separate kernels are checked against f64.
fn rope_within_a_norm_gives_the_bits_of_the_separate_kernels(device: &Device) {
    in_every_setting(device, |fixture| {
        let stream = &fixture.device.stream().clone();
        let positions = fixture.indices(&[4, 0, 2, 2, 1, 3]);
        for (width, positions) in [(16, Positions::Sequences(3)), (256, Positions::PerToken(positions.view()))] {
            let shape = [6, 4 * width];
            let x = fixture.random(shape, 2.0);
            let dy = fixture.random(shape, 2.0);
            let weight = fixture.random([1, width], 2.0);
            let table = fixture.random_of(DType::F32, [5, width], 1.0);
            let [fused, apart] = [true, false].map(|is_fused| {
                let y = fixture.blank(fixture.dtype, shape);
                let dx = fixture.matrix(fixture.dtype, shape, &dy.values);
                let partials = fixture.blank(DType::F32, [Norm::partial_rows(6, 4 * width, width), width]);
                let mut norm = Norm::rms(weight.view(), 1e-5);
                if is_fused {
                    norm = norm.then_rope(width, table.view(), positions);
                }
                norm.forward(stream, x.view(), y.view()).unwrap();
                if !is_fused {
                    crate::ops::rope(stream, y.view(), width, table.view(), positions).unwrap();
                    crate::ops::rope_backward(stream, dx.view(), width, table.view(), positions).unwrap();
                }
                let grads = NormGrads { residual: None, dx: dx.view(), output: None, partials: partials.view() };
                norm.backward(stream, x.view(), dx.view(), grads).unwrap();
                [y, dx, partials].map(|result| fixture.read(&result))
            });
            assert!(fused == apart, "heads of {width}");
        }
    });
}

on_both_devices!(rope_within_a_norm_gives_the_bits_of_the_separate_kernels);
