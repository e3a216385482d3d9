//! Optimizer updates of fp32 main weights, which also write the rounded compute weights.

mod args;
mod cpu;
mod muon;
mod rounding;
#[cfg(test)]
mod tests;

use self::args::{AdamW, Sgd};
pub use self::muon::{MomentumStep, descend, momentum};
pub use self::rounding::Rounding;
use super::check::Check;
use super::launch::{Source, address, source};
use super::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("optimizer");

/// The settings of one [`adamw`] update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdamWStep {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the gradient's running mean.
    pub beta1: f64,
    /// The decay of the squared gradient's running mean.
    pub beta2: f64,
    /// Added to the denominator.
    pub eps: f64,
    /// Decoupled weight decay.
    pub weight_decay: f64,
    /// The number of this update, from 1.
    pub step: u64,
    /// Multiplies the gradient before all else.
    pub grad_scale: f64,
    /// Of state in bf16.
    pub rounding: Rounding,
}

/// The settings of one [`sgd`] update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SgdStep {
    /// The learning rate.
    pub lr: f64,
    /// The decay of the velocity, if there is one.
    pub momentum: f64,
    /// This multiple of the weights is added to the gradient.
    pub weight_decay: f64,
    /// Multiplies the gradient before all else.
    pub grad_scale: f64,
    /// Of state in bf16.
    pub rounding: Rounding,
}

/// One AdamW update with PyTorch's math. `grad` and `main` are fp32, and `m` and `v` both fp32 or both bf16;
/// `compute` gets the new weights too.
pub fn adamw(
    stream: &Stream,
    grad: View,
    main: View,
    m: View,
    v: View,
    compute: Option<View>,
    step: AdamWStep,
) -> Result<()> {
    let check = &Check::new("adamw", stream);
    ensure!(step.step > 0, "adamw: steps count from 1");
    let len = main.len();
    let compute = compute_weights(check, main, compute)?;
    let grad = check.flat("grad", grad, DType::F32, len)?;
    let main = main_weights(check, main)?;
    let m = state(check, "m", m, len)?;
    check.output("v", v)?;
    let v = check.flat("v", v, m.dtype(), len)?;
    check.apart(&[("grad", grad), ("main", main), ("m", m), ("v", v)])?;
    let constants = AdamW {
        grad_scale: step.grad_scale as f32,
        decay: (1.0 - step.lr * step.weight_decay) as f32,
        one_minus_beta1: (1.0 - step.beta1) as f32,
        beta2: step.beta2 as f32,
        one_minus_beta2: (1.0 - step.beta2) as f32,
        inverse_root_correction2: (1.0 - step.beta2.powf(step.step as f64)).sqrt().recip() as f32,
        eps: step.eps as f32,
        step_size: (step.lr / (1.0 - step.beta1.powf(step.step as f64))) as f32,
    };
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("adamw", compute.map_or(DType::F32, View::dtype)).second_type(m.dtype());
        let [grad, weights, m, v] = [grad, main, m, v].map(address);
        return kernel.over(
            cuda,
            main,
            4,
            &[&grad, &weights, &m, &v, &address(compute), &len, &constants, &step.rounding],
        );
    }
    let [grad, main, m, v] = Rows::all([grad, main, m, v]);
    let compute = Rows::optional(compute);
    on_cpu(stream, move |pool| {
        pool.for_pieces(main.shape(), 4 * PIECE, |_, cols, [of_m, of_v]| {
            main.modify(0, cols.clone(), |weights| {
                let grad = grad.slice(0, cols.clone());
                step.rounding.update(&m, 0, cols.clone(), of_m, |m| {
                    step.rounding.update(&v, 1, cols.clone(), of_v, |v| cpu::adamw(grad, weights, m, v, constants));
                });
                if let Some(compute) = &compute {
                    compute.store(0, cols.start, weights);
                }
            });
        });
        Ok(())
    })
}

/// One SGD update with PyTorch's math. `grad` and `main` are fp32, and `momentum` fp32 or bf16; `compute` gets the
/// new weights too.
pub fn sgd(
    stream: &Stream,
    grad: View,
    main: View,
    momentum: Option<View>,
    compute: Option<View>,
    step: SgdStep,
) -> Result<()> {
    let check = &Check::new("sgd", stream);
    let len = main.len();
    let compute = compute_weights(check, main, compute)?;
    let grad = check.flat("grad", grad, DType::F32, len)?;
    let main = main_weights(check, main)?;
    let velocity = momentum.map(|view| state(check, "momentum", view, len)).transpose()?;
    match velocity {
        Some(velocity) => check.apart(&[("grad", grad), ("main", main), ("momentum", velocity)])?,
        None => check.apart(&[("grad", grad), ("main", main)])?,
    }
    let constants = Sgd {
        grad_scale: step.grad_scale as f32,
        weight_decay: step.weight_decay as f32,
        momentum: step.momentum as f32,
        lr: step.lr as f32,
    };
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("sgd", compute.map_or(DType::F32, View::dtype));
        let kernel = kernel.second_type(velocity.map_or(DType::F32, View::dtype));
        let [grad, weights, velocity, compute] = [Some(grad), Some(main), velocity, compute].map(address);
        return kernel.over(cuda, main, 4, &[&grad, &weights, &velocity, &compute, &len, &constants, &step.rounding]);
    }
    let [grad, main] = Rows::all([grad, main]);
    let velocity = Rows::optional(velocity);
    let compute = Rows::optional(compute);
    on_cpu(stream, move |pool| {
        pool.for_pieces(main.shape(), 4 * PIECE, |_, cols, [buffer]| {
            main.modify(0, cols.clone(), |weights| {
                let grad = grad.slice(0, cols.clone());
                match &velocity {
                    Some(all) => step
                        .rounding
                        .update(all, 0, cols.clone(), buffer, |v| cpu::sgd_with_momentum(grad, weights, v, constants)),
                    None => cpu::sgd(grad, weights, constants),
                }
                if let Some(compute) = &compute {
                    compute.store(0, cols.start, weights);
                }
            });
        });
        Ok(())
    })
}

fn state<'a>(check: &Check, name: &str, view: View<'a>, len: usize) -> Result<View<'a>> {
    check.output(name, view)?;
    check.flat(name, view, if view.dtype() == DType::BF16 { DType::BF16 } else { DType::F32 }, len)
}

fn main_weights<'a>(check: &Check, main: View<'a>) -> Result<View<'a>> {
    check.output("main", main)?;
    check.flat("main", main, DType::F32, main.len())
}

/// The compute weights as one row, unless they are the main weights themselves.
fn compute_weights<'a>(check: &Check, main: View, compute: Option<View<'a>>) -> Result<Option<View<'a>>> {
    let Some(compute) = compute else { return Ok(None) };
    check.float("compute", compute)?;
    check.output("compute", compute)?;
    let compute = check.flat("compute", compute, compute.dtype(), main.len())?;
    if compute.dtype() == DType::F32 && address(compute) == address(main) {
        return Ok(None);
    }
    check.apart(&[("main", main), ("compute", compute)])?;
    Ok(Some(compute))
}
