//! The same roundings as kernel.cu.

use super::args::{AdamW, Momentum, Sgd};
use crate::ops::simd::vectorised;

vectorised! {
    pub(super) fn adamw(grad: &[f32], weights: &mut [f32], m: &mut [f32], v: &mut [f32], c: AdamW) {
        for (((grad, weight), m), v) in grad.iter().zip(weights).zip(m).zip(v) {
            let scaled = grad * c.grad_scale;
            *m = (scaled - *m).mul_add(c.one_minus_beta1, *m);
            *v = (c.one_minus_beta2 * scaled).mul_add(scaled, c.beta2 * *v);
            let denominator = v.sqrt().mul_add(c.inverse_root_correction2, c.eps);
            *weight = (-c.step_size).mul_add(*m / denominator, *weight * c.decay);
        }
    }

    pub(super) fn momentum(grad: &[f32], average: &mut [f32], direction: &mut [f32], c: Momentum) {
        for ((grad, average), direction) in grad.iter().zip(average).zip(direction) {
            let scaled = grad * c.grad_scale;
            *average = (scaled - *average).mul_add(c.one_minus_momentum, *average);
            *direction = (scaled - *average).mul_add(c.ahead, *average);
        }
    }

    pub(super) fn descend(direction: &[f32], weights: &mut [f32], decay: f32, lr: f32) {
        for (step, weight) in direction.iter().zip(weights) {
            *weight = (-lr).mul_add(*step, *weight * decay);
        }
    }

    pub(super) fn sgd(grad: &[f32], weights: &mut [f32], c: Sgd) {
        for (grad, weight) in grad.iter().zip(weights) {
            *weight = (-c.lr).mul_add(c.weight_decay.mul_add(*weight, grad * c.grad_scale), *weight);
        }
    }

    pub(super) fn sgd_with_momentum(grad: &[f32], weights: &mut [f32], velocity: &mut [f32], c: Sgd) {
        for ((grad, weight), velocity) in grad.iter().zip(weights).zip(velocity) {
            *velocity = c.momentum.mul_add(*velocity, c.weight_decay.mul_add(*weight, grad * c.grad_scale));
            *weight = (-c.lr).mul_add(*velocity, *weight);
        }
    }
}
