//! The element-wise halves of Muon, before and after its orthogonalisation.

use super::args::Momentum;
use super::{Rounding, SOURCE, compute_weights, cpu, main_weights, state};
use crate::ops::check::Check;
use crate::ops::launch::address;
use crate::ops::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View};

/// The settings of one [`momentum`] update.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MomentumStep {
    /// The share of the average that stays.
    pub momentum: f64,
    /// Whether the direction looks one step ahead.
    pub nesterov: bool,
    /// Multiplies the gradient before all else.
    pub grad_scale: f64,
    /// Of a bf16 average.
    pub rounding: Rounding,
}

/// Moves `average` towards the fp32 `grad`, and writes the `direction` that follows, as `torch.optim.Muon` does.
pub fn momentum(stream: &Stream, grad: View, average: View, direction: View, step: MomentumStep) -> Result<()> {
    let check = &Check::new("momentum", stream);
    let len = grad.len();
    let grad = check.flat("grad", grad, DType::F32, len)?;
    let average = state(check, "average", average, len)?;
    check.float("direction", direction)?;
    check.output("direction", direction)?;
    let direction = check.flat("direction", direction, direction.dtype(), len)?;
    check.apart(&[("grad", grad), ("average", average), ("direction", direction)])?;
    let one_minus_momentum = (1.0 - step.momentum) as f32;
    let constants = Momentum {
        grad_scale: step.grad_scale as f32,
        one_minus_momentum,
        ahead: if step.nesterov { one_minus_momentum } else { 0.0 },
    };
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("momentum", direction.dtype()).second_type(average.dtype());
        let [from, average, direction] = &[grad, average, direction].map(address);
        return kernel.over(cuda, grad, 4, &[from, average, direction, &len, &constants, &step.rounding]);
    }
    let [grad, average, direction] = Rows::all([grad, average, direction]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(grad.shape(), PIECE, |_, cols, [buffer, ahead]| {
            let grad = grad.slice(0, cols.clone());
            step.rounding
                .update(&average, 0, cols.clone(), buffer, |average| cpu::momentum(grad, average, ahead, constants));
            direction.store(0, cols.start, ahead);
        });
        Ok(())
    })
}

/// `main = decay · main − lr · direction`, in fp32; `compute` gets the new weights too.
pub fn descend(stream: &Stream, direction: View, main: View, compute: Option<View>, decay: f32, lr: f32) -> Result<()> {
    let check = &Check::new("descend", stream);
    let len = main.len();
    let compute = compute_weights(check, main, compute)?;
    let main = main_weights(check, main)?;
    check.float("direction", direction)?;
    let direction = check.flat("direction", direction, direction.dtype(), len)?;
    check.apart(&[("direction", direction), ("main", main)])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("descend", compute.map_or(DType::F32, View::dtype)).second_type(direction.dtype());
        return kernel.over(
            cuda,
            main,
            4,
            &[&address(direction), &address(main), &address(compute), &len, &decay, &lr],
        );
    }
    let [direction, main] = Rows::all([direction, main]);
    let compute = Rows::optional(compute);
    on_cpu(stream, move |pool| {
        pool.for_pieces(main.shape(), PIECE, |_, cols, [buffer]| {
            main.modify(0, cols.clone(), |weights| {
                cpu::descend(direction.read(0, cols.start, buffer), weights, decay, lr);
                if let Some(compute) = &compute {
                    compute.store(0, cols.start, weights);
                }
            });
        });
        Ok(())
    })
}
