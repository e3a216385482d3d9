//! The norms on a CPU.

use super::args::{Norm, NormGrads, Residual};
use crate::ops::rows::{Rows, on_cpu};
use crate::ops::simd::{self, vectorised};
use crate::{Result, Stream, View};

/// A norm's parameters in fp32. The bias of RMSNorm is zero.
struct Parameters {
    weight: Vec<f32>,
    bias: Vec<f32>,
    is_layer_norm: bool,
    eps: f32,
}

impl Parameters {
    /// Returns a function that reads them when the stream gets there.
    fn later(norm: Norm) -> impl FnOnce() -> Self + Send + use<> {
        let weight_row = Rows::new(norm.weight);
        let bias_row = Rows::optional(norm.bias);
        let width = norm.width();
        let Norm { eps, zero_centered, .. } = norm;
        move || {
            let mut weight = vec![0.0; width];
            let mut bias = vec![0.0; width];
            weight_row.load(0, 0, &mut weight);
            if zero_centered {
                weight.iter_mut().for_each(|weight| *weight += 1.0);
            }
            if let Some(row) = &bias_row {
                row.load(0, 0, &mut bias);
            }
            Self { weight, bias, is_layer_norm: bias_row.is_some(), eps }
        }
    }
}

#[inline(always)]
fn mean_product(a: &[f32], b: &[f32]) -> f32 {
    (simd::long_dot(a, b) / a.len() as f64) as f32
}

vectorised! {
    /// Normalises `x` in place, without the weight, and returns the factor that it applied.
    fn normalise(x: &mut [f32], parameters: &Parameters) -> f32 {
        if parameters.is_layer_norm {
            let mean = simd::sum(x) / x.len() as f32;
            x.iter_mut().for_each(|x| *x -= mean);
        }
        let scale = (mean_product(x, x) + parameters.eps).sqrt().recip();
        x.iter_mut().for_each(|x| *x *= scale);
        scale
    }

    fn apply_weight(normal: &mut [f32], parameters: &Parameters) {
        for ((value, weight), bias) in normal.iter_mut().zip(&parameters.weight).zip(&parameters.bias) {
            *value = value.mul_add(*weight, *bias);
        }
    }

    /// Turns `d` from the output's gradient into the input's, and adds to the weight's.
    fn gradients(normal: &[f32], scale: f32, d: &mut [f32], d_weight: &mut [f32], parameters: &Parameters) {
        for (((d, d_weight), normal), weight) in d.iter_mut().zip(d_weight).zip(normal).zip(&parameters.weight) {
            *d_weight = d.mul_add(*normal, *d_weight);
            *d *= weight;
        }
        let along = mean_product(d, normal);
        let shift = if parameters.is_layer_norm { simd::sum(d) / d.len() as f32 } else { 0.0 };
        for (d, normal) in d.iter_mut().zip(normal) {
            *d = normal.mul_add(-along, *d - shift) * scale;
        }
    }
}

pub(super) fn forward(stream: &Stream, norm: Norm, x: View, residual: Option<Residual>, out: View) -> Result<()> {
    let parameters = Parameters::later(norm);
    let [x, out] = Rows::all([x, out]);
    let residual = residual.map(|r| Rows::all([r.other, r.sum]));
    on_cpu(stream, move |pool| {
        let parameters = parameters();
        pool.for_pieces(x.shape(), parameters.weight.len(), |row, cols, [values, buffer]| {
            x.load(row, cols.start, values);
            if let Some([other, sum]) = &residual {
                simd::add_to(values, other.read(row, cols.start, buffer));
                // The rounded sum is normalised, since that is what the backward pass reads.
                sum.store(row, cols.start, values);
                sum.load(row, cols.start, values);
            }
            normalise(values, &parameters);
            apply_weight(values, &parameters);
            out.store(row, cols.start, values);
        });
        Ok(())
    })
}

pub(super) fn backward(stream: &Stream, norm: Norm, x: View, dy: View, grads: NormGrads) -> Result<()> {
    let width = norm.width();
    let teams = grads.partials.rows();
    let per_row = x.cols() / norm.width();
    let groups = x.rows() * per_row;
    let share = groups.div_ceil(teams);
    let parameters = Parameters::later(norm);
    let [x, dy, dx, partials] = Rows::all([x, dy, grads.dx, grads.partials]);
    let residual = Rows::optional(grads.residual);
    let output = Rows::optional(grads.output);
    on_cpu(stream, move |pool| {
        let parameters = parameters();
        pool.for_tasks(teams, share * width, width, |team, [normal, d, d_weight, buffer]| {
            d_weight.fill(0.0);
            for group in team * share..groups.min((team + 1) * share) {
                let row = group / per_row;
                let col = group % per_row * width;
                x.load(row, col, normal);
                dy.load(row, col, d);
                let scale = normalise(normal, &parameters);
                gradients(normal, scale, d, d_weight, &parameters);
                if let Some(residual) = &residual {
                    simd::add_to(d, residual.read(row, col, buffer));
                }
                dx.store(row, col, d);
                if let Some(output) = &output {
                    apply_weight(normal, &parameters);
                    output.store(row, col, normal);
                }
            }
            partials.store(team, 0, d_weight);
        });
        Ok(())
    })
}
