//! The optimizer of a case.

use flatshard_kernels::ops::{self, SgdStep};
use flatshard_kernels::{DType, Result, Write};

use crate::{Matrices, Needs, Optimizer, ParamSpec, Shard};

const DIRECTION: DType = DType::BF16;

/// Keeps each pass's `main_grad` as a state, and multiplies the weights by -2.
///
/// With `whole_matrices` it first rotates each matrix's elements by one place. That takes Muon's way through the engine,
/// and unlike Muon's arithmetic it is exact.
#[derive(Debug)]
pub(super) struct Recorder {
    pub(super) passes: usize,
    pub(super) whole_matrices: bool,
}

impl Recorder {
    /// The elements of each of a parameter's matrices, if it rotates those.
    fn matrix_len(&self, param: &ParamSpec) -> Option<usize> {
        let [.., rows, cols] = param.shape[..] else { return None };
        self.whole_matrices.then_some(rows * cols)
    }
}

fn record_gradient(shard: &Shard<'_>) -> Result<()> {
    // The rate carries the number of the pass.
    shard.stream().copy(shard.grad(), shard.state(shard.learning_rate as usize)?)
}

impl Optimizer for Recorder {
    fn state_names(&self) -> Vec<String> {
        (0..self.passes).map(|pass| format!("grad_{pass}")).collect()
    }

    fn needs(&self, param: &ParamSpec) -> Needs {
        match self.matrix_len(param) {
            Some(len) => Needs::new().direction_dtype(DIRECTION).whole_matrices(len * DIRECTION.size()),
            None => Needs::new(),
        }
    }

    fn learning_rate(&self) -> f64 {
        0.0
    }

    fn prepare(&mut self, shard: &Shard<'_>) -> Result<()> {
        record_gradient(shard)?;
        ops::convert(shard.stream(), shard.weights(), shard.direction()?, Write::Set)
    }

    fn transform(&mut self, matrices: &Matrices<'_>) -> Result<()> {
        let stream = matrices.stream();
        let values = matrices.values();
        let before = matrices.workspace().reinterpret(DIRECTION)?;
        stream.copy(values, before)?;
        let len = values.len() / matrices.indices().len();
        for first in (0..values.len()).step_by(len) {
            let last = first + len - 1;
            stream.copy(before.slice(first + 1..last + 1)?, values.slice(first..last)?)?;
            stream.copy(before.slice(first..first + 1)?, values.slice(last..last + 1)?)?;
        }
        Ok(())
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        if self.matrix_len(shard.param()).is_some() {
            ops::convert(shard.stream(), shard.direction()?, shard.weights(), Write::Set)?;
        } else {
            record_gradient(shard)?;
        }
        let step = SgdStep { lr: 1.0, momentum: 0.0, weight_decay: 3.0, grad_scale: 0.0, rounding: shard.rounding() };
        ops::sgd(shard.stream(), shard.grad(), shard.weights(), None, None, step)
    }
}
