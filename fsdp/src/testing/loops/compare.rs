//! Finds the first parameter in which two runs differ.

use flatshard_kernels::{Error, Result};

use super::trial::{ParamRecord, StepRecord};

/// A gradient that should be zero, as a key's bias does, holds rounding errors of up to this share of the whole gradient.
const NOISE: f64 = 1e-2;

pub(super) fn norm(values: impl IntoIterator<Item = f32>) -> f64 {
    values.into_iter().map(|value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

pub(super) fn check_finite(steps: &[StepRecord]) -> Result<()> {
    for (number, step) in steps.iter().enumerate() {
        let is_bad = |param: &&ParamRecord| param.gradient.iter().any(|value| !value.is_finite());
        if let Some(ParamRecord { name, .. }) = step.params.iter().rfind(is_bad) {
            return Err(Error::caller(format_args!("in step {number}, the gradient of {name} is not finite")));
        }
    }
    Ok(())
}

/// Without a `tolerance`, weights and gradients must have the same bits.
pub(super) fn check_steps(found: &[StepRecord], expected: &[StepRecord], tolerance: Option<f64>) -> Result<()> {
    for (number, (found, expected)) in found.iter().zip(expected).enumerate() {
        check_step(found, expected, tolerance)
            .map_err(|what| Error::caller(format_args!("in step {number}, {what}")))?;
    }
    Ok(())
}

fn check_step(found: &StepRecord, expected: &StepRecord, tolerance: Option<f64>) -> Result<(), String> {
    let pairs = || found.params.iter().zip(&expected.params);
    if let Some((param, _)) = pairs().find(|(found, expected)| found.weights != expected.weights) {
        return Err(format!("the weights of {} are not those of one plain rank", param.name));
    }

    let tolerance = tolerance.unwrap_or(0.0);
    let whole = norm(expected.params.iter().flat_map(|param| param.gradient.iter().copied()));
    // From the last parameter on, as the backward pass goes, since a fault spreads to those before it.
    for (found, expected) in pairs().rev() {
        let name = &found.name;
        let size = norm(expected.gradient.iter().copied());
        let gap = norm(found.gradient.iter().zip(&expected.gradient).map(|(found, expected)| found - expected));
        if !gap.is_finite() {
            return Err(format!("the gradient of {name} is not finite, but is on one plain rank"));
        }
        if gap > tolerance * size.max(NOISE * whole) {
            return Err(format!(
                "the gradient of {name} is {gap:.3e} from that of one plain rank, whose norm is {size:.3e}"
            ));
        }
    }

    let is_close = (found.loss - expected.loss).abs() <= tolerance * expected.loss.abs();
    if !is_close {
        return Err(format!("the summed loss is {}, and {} on one plain rank", found.loss, expected.loss));
    }
    Ok(())
}
