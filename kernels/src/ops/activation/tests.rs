use std::f64::consts::FRAC_2_PI;

use super::*;
use crate::Device;
use crate::ops::testing::{in_every_setting, slope};
use crate::test_support::on_both_devices;

/// Shapes, and the size of their values: the largest overflow a naive exponential.
const CASES: [([usize; 2], f64); 4] = [([0, 4], 1.0), ([5, 37], 4.0), ([3, 64], 120.0), ([33, 2100], 4.0)];

fn tanh_gelu(x: f64) -> f64 {
    0.5 * x * (1.0 + (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh())
}

fn swiglu_and_its_gradient_match_f64(device: &Device) {
    check_glu(device, |x| x / (1.0 + (-x).exp()), swiglu, swiglu_backward);
}

fn geglu_and_its_gradient_match_f64(device: &Device) {
    check_glu(device, tanh_gelu, geglu, geglu_backward);
}

fn check_glu(
    device: &Device,
    activation: fn(f64) -> f64,
    forward: fn(&Stream, View, View) -> Result<()>,
    backward: fn(&Stream, View, View, Option<View>) -> Result<()>,
) {
    in_every_setting(device, |fixture| {
        for ([rows, cols], size) in CASES {
            let gate_up = fixture.random([rows, 2 * cols], size);
            let d = fixture.random([rows, cols], 1.0);
            let out = fixture.blank(fixture.dtype, [rows, cols]);
            let pair = |i: usize| [0, cols].map(|half| gate_up.values[i / cols * 2 * cols + half + i % cols]);
            forward(fixture.device.stream(), gate_up.view(), out.view()).unwrap();
            fixture.expect(
                &out,
                &(0..rows * cols).map(pair).map(|[gate, up]| activation(gate) * up).collect::<Vec<_>>(),
                size * size / 2.0,
            );

            backward(fixture.device.stream(), gate_up.view(), d.view(), Some(d.view())).unwrap();
            let gradient = |at: usize| {
                let i = at / (2 * cols) * cols + at % cols;
                let [gate, up] = pair(i);
                d.values[i] * if at % (2 * cols) < cols { slope(activation, gate) * up } else { activation(gate) }
            };
            fixture.expect(&gate_up, &(0..2 * rows * cols).map(gradient).collect::<Vec<_>>(), 2.0 * size);
            assert!(fixture.read(&d) == fixture.read(&out), "the output made again differs from the first");
        }
    });
}

fn gelu_and_its_gradient_match_f64(device: &Device) {
    in_every_setting(device, |fixture| {
        for (case, (shape, size)) in CASES.into_iter().enumerate() {
            let x = fixture.random(shape, size);
            let d = fixture.random(shape, 1.0);
            let again = case % 2 == 1;
            let out = fixture.blank(fixture.dtype, shape);
            gelu(fixture.device.stream(), x.view(), out.view()).unwrap();
            fixture.expect(&out, &x.values.iter().map(|&x| tanh_gelu(x)).collect::<Vec<_>>(), size);

            gelu_backward(fixture.device.stream(), x.view(), d.view(), again.then(|| d.view())).unwrap();
            let gradient: Vec<f64> = x.values.iter().zip(&d.values).map(|(&x, d)| d * slope(tanh_gelu, x)).collect();
            fixture.expect(&x, &gradient, 4.0);
            assert!(fixture.read(&d) == if again { fixture.read(&out) } else { d.values });
        }
    });
}

on_both_devices!(geglu_and_its_gradient_match_f64, swiglu_and_its_gradient_match_f64, gelu_and_its_gradient_match_f64);
