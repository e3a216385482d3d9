//! The integers that one all-reduce sums at the end of a step.
//!
//! | words | hold |
//! |---|---|
//! | an [`ExactSum`] | the loss |
//! | 1 | the counted tokens |
//! | 1 | zero, if the ranks ran the same collectives inside their visits |
//! | 1 | zero, if ranks that share their micro-batches had the same inputs |
//! | 1 | the ranks that asked to cancel an evaluation |
//! | 1 for each parameter | whether it got a gradient |
//! | an [`ExactSum`] for each unit | the squares of its gradient |

use std::ops::Range;

use flatshard_kernels::ops::ExactSum;

use crate::{ModelSpec, UnitId};

pub(crate) const LOSS: Range<usize> = 0..ExactSum::LEN;
pub(crate) const TOKENS: usize = LOSS.end;
pub(crate) const CHECKSUM: usize = TOKENS + 1;
pub(crate) const INPUTS: usize = CHECKSUM + 1;
pub(crate) const CANCELS: usize = INPUTS + 1;

pub(crate) fn touched(spec: &ModelSpec) -> Range<usize> {
    CANCELS + 1..CANCELS + 1 + spec.params.len()
}

pub(crate) fn squares(spec: &ModelSpec, unit: UnitId) -> Range<usize> {
    let start = touched(spec).end + unit.0 * ExactSum::LEN;
    start..start + ExactSum::LEN
}

pub(crate) fn len(spec: &ModelSpec) -> usize {
    touched(spec).end + spec.units.len() * ExactSum::LEN
}
