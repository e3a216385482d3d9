//! The activation functions on a CPU. math.cuh has them for a GPU.

use super::Activation;
use crate::ops::simd::{self, vectorised};

/// A function's value at some `x`, and its derivative there. A forward pass leaves the slope to be optimised away.
struct Point {
    y: f32,
    slope: f32,
}

#[inline(always)]
fn logistic(x: f32) -> f32 {
    1.0 / (1.0 + simd::exp(-x))
}

#[inline(always)]
fn relu(x: f32) -> Point {
    // Unlike `max`, this keeps a NaN.
    let y = if x < 0.0 { 0.0 } else { x };
    Point { y, slope: if x > 0.0 { 1.0 } else { 0.0 } }
}

/// `x * Φ(x)`, where Φ is the standard normal distribution. libm's `erf` would not be vectorised.
#[inline(always)]
fn gelu(x: f32) -> Point {
    /// `Φ(-|x|) = exp(-x²/2) * t * P(t)`, where `t = 1 / (1 + |x|/4)`. This is P from its highest power down: a
    /// least-squares fit for `|x| < 13.5`, beyond which the exponential is zero.
    const TAIL: [f32; 9] = [
        0.026_743_12,
        -0.157_750_04,
        0.306_310_36,
        -0.217_438_04,
        0.209_831_06,
        0.029_467_275,
        0.104_641_86,
        0.098_389_246,
        0.099_805_15,
    ];
    const FRAC_1_SQRT_2PI: f32 = 0.398_942_3;
    let bell = simd::exp(-0.5 * x * x);
    let t = 1.0 / x.abs().mul_add(0.25, 1.0);
    let tail = bell * t * polynomial(TAIL, t);
    let cdf = if x < 0.0 { tail } else { 1.0 - tail };
    Point { y: x * cdf, slope: (x * FRAC_1_SQRT_2PI).mul_add(bell, cdf) }
}

/// `x * sigmoid(LINEAR * x + CUBIC * x³)`, which equals the usual form with tanh.
#[inline(always)]
fn gelu_tanh(x: f32) -> Point {
    const LINEAR: f32 = 1.595_769_2;
    const CUBIC: f32 = 0.071_354_814;
    let open = logistic(x * (CUBIC * x).mul_add(x, LINEAR));
    let y = x * open;
    Point { y, slope: (y * (1.0 - open)).mul_add((3.0 * CUBIC * x).mul_add(x, LINEAR), open) }
}

#[inline(always)]
fn silu(x: f32) -> Point {
    let open = logistic(x);
    let y = x * open;
    Point { y, slope: y.mul_add(1.0 - open, open) }
}

#[inline(always)]
fn sigmoid(x: f32) -> Point {
    let y = logistic(x);
    Point { y, slope: y * (1.0 - y) }
}

#[inline(always)]
fn tanh(x: f32) -> Point {
    const TAYLOR: [f32; 5] = [62.0 / 2835.0, -17.0 / 315.0, 2.0 / 15.0, -1.0 / 3.0, 1.0];
    // Near zero, the form with an exponential loses its digits to cancellation.
    let near = x * polynomial(TAYLOR, x * x);
    let far = logistic(-2.0 * x.abs()).mul_add(-2.0, 1.0).copysign(x);
    let y = if x.abs() < 0.25 { near } else { far };
    Point { y, slope: y.mul_add(-y, 1.0) }
}

#[inline(always)]
fn polynomial<const N: usize>(highest_first: [f32; N], x: f32) -> f32 {
    let mut value = highest_first[0];
    for &coefficient in &highest_first[1..] {
        value = value.mul_add(x, coefficient);
    }
    value
}

/// Makes a copy of a loop for each kind, with `$function` inlined. A `match` inside the loop would not be vectorised.
macro_rules! for_kind {
    ($kind:ident, |$function:ident| $body:block) => {
        for_kind!($kind, $function, $body:
            Relu => relu, Gelu => gelu, GeluTanh => gelu_tanh, Silu => silu, Sigmoid => sigmoid, Tanh => tanh)
    };
    ($kind:ident, $function:ident, $body:block: $($variant:ident => $chosen:ident),+) => {
        match $kind {
            $(Activation::$variant => {
                let $function = $chosen;
                $body
            })+
        }
    };
}

vectorised! {
    pub(super) fn activation(kind: Activation, values: &mut [f32]) {
        for_kind!(kind, |function| {
            for x in values {
                *x = function(*x).y;
            }
        });
    }

    pub(super) fn activation_backward(kind: Activation, x: &[f32], dy: &[f32], dx: &mut [f32], y: &mut [f32]) {
        for_kind!(kind, |function| {
            for (((x, dy), dx), y) in x.iter().zip(dy).zip(dx).zip(y) {
                let point = function(*x);
                *dx = dy * point.slope;
                *y = point.y;
            }
        });
    }

    pub(super) fn glu(kind: Activation, gate: &[f32], up: &[f32], out: &mut [f32]) {
        for_kind!(kind, |function| {
            for ((gate, up), out) in gate.iter().zip(up).zip(out) {
                *out = function(*gate).y * up;
            }
        });
    }

    /// Turns `gate` and `up` into their gradients, and `d` from the output's gradient into the output.
    pub(super) fn glu_backward(kind: Activation, gate: &mut [f32], up: &mut [f32], d: &mut [f32]) {
        for_kind!(kind, |function| {
            for ((gate, up), d) in gate.iter_mut().zip(up).zip(d) {
                let point = function(*gate);
                let out = point.y * *up;
                *gate = *d * *up * point.slope;
                *up = *d * point.y;
                *d = out;
            }
        });
    }
}
