use crate::ops::simd::{self, vectorised};

/// tanh-GELU is `x * sigmoid(LINEAR * x + CUBIC * x³)`.
const LINEAR: f32 = 1.595_769_2;
const CUBIC: f32 = 0.071_354_814;

#[inline(always)]
fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + simd::exp(-x))
}

#[inline(always)]
fn gelu_gate(x: f32) -> f32 {
    sigmoid(x * (CUBIC * x).mul_add(x, LINEAR))
}

/// The derivative of `y = x * open`, where `open` is the gate of `x`.
#[inline(always)]
fn gelu_slope(x: f32, open: f32, y: f32) -> f32 {
    (y * (1.0 - open)).mul_add((3.0 * CUBIC * x).mul_add(x, LINEAR), open)
}

vectorised! {
    pub(super) fn swiglu(gate: &[f32], up: &[f32], out: &mut [f32]) {
        for ((gate, up), out) in gate.iter().zip(up).zip(out) {
            *out = gate * sigmoid(*gate) * up;
        }
    }

    /// Turns `gate` and `up` into their gradients, and `d` from the output's gradient into the output.
    pub(super) fn swiglu_backward(gate: &mut [f32], up: &mut [f32], d: &mut [f32]) {
        for ((gate, up), d) in gate.iter_mut().zip(up).zip(d) {
            let s = sigmoid(*gate);
            let silu = *gate * s;
            (*gate, *up, *d) = (*d * *up * silu.mul_add(1.0 - s, s), *d * silu, silu * *up);
        }
    }

    pub(super) fn geglu(gate: &[f32], up: &[f32], out: &mut [f32]) {
        for ((gate, up), out) in gate.iter().zip(up).zip(out) {
            *out = gate * gelu_gate(*gate) * up;
        }
    }

    pub(super) fn geglu_backward(gate: &mut [f32], up: &mut [f32], d: &mut [f32]) {
        for ((gate, up), d) in gate.iter_mut().zip(up).zip(d) {
            let s = gelu_gate(*gate);
            let gelu = *gate * s;
            (*gate, *up, *d) = (*d * *up * gelu_slope(*gate, s, gelu), *d * gelu, gelu * *up);
        }
    }

    pub(super) fn gelu(values: &mut [f32]) {
        for x in values {
            *x *= gelu_gate(*x);
        }
    }

    /// Turns `x` into its gradient, and `d` from the output's gradient into the output.
    pub(super) fn gelu_backward(x: &mut [f32], d: &mut [f32]) {
        for (x, d) in x.iter_mut().zip(d) {
            let s = gelu_gate(*x);
            let y = *x * s;
            (*x, *d) = (*d * gelu_slope(*x, s, y), y);
        }
    }
}
