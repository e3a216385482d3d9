//! Compares each parameter's gradient with the slope of the loss, on one plain rank in fp32.

use flatshard_kernels::{Error, Result};

use super::compare::{check_finite, norm};
use super::setting::Launch;
use super::trial::{Job, Start, StepRecord};
use crate::Options;
use crate::hash::mix;

/// How far each weight moves, in turn. A long step meets the loss's curvature and a short one its rounding, so it is
/// enough that one of them agrees.
const STEP_SIZES: [f32; 4] = [1e-3, 1e-2, 1e-4, 1e-5];

/// As a share of the gradient's norm, which is the typical slope along a direction of random signs.
const TOLERANCE: f64 = 2e-2;

/// A random direction can miss an error by chance.
const DIRECTIONS: u64 = 3;

pub(super) fn check(job: Job, seed: u64) -> Result<()> {
    let launch = Launch::plain(Options::new(), 1);
    let base = job.run(&launch, 0..1, Start::Fresh)?;
    check_finite(&base)?;
    let base = &base[0];
    let loss_with = |index: usize, direction: &[f32], distance: f32| -> Result<f64> {
        let mut moved = base.clone();
        for (weight, sign) in moved.params[index].weights.iter_mut().zip(direction) {
            *weight += distance * sign;
        }
        Ok(job.run(&launch, 0..1, Start::From(&[moved]))?[0].loss)
    };

    // From the last parameter on, as the backward pass goes, since a fault spreads to those before it.
    for (index, param) in base.params.iter().enumerate().rev().filter(|(_, param)| !param.gradient.is_empty()) {
        let size = norm(param.gradient.iter().copied());
        for turn in 0..DIRECTIONS {
            let direction = random_signs(mix(seed ^ mix(turn)), param.gradient.len());
            let expected: f64 =
                param.gradient.iter().zip(&direction).map(|(value, sign)| f64::from(value * sign)).sum();
            let mut slopes = Vec::new();
            for step in STEP_SIZES {
                let rise = loss_with(index, &direction, step)? - loss_with(index, &direction, -step)?;
                let slope = rise / f64::from(2.0 * step);
                if (slope - expected).abs() <= TOLERANCE * size + rounding_error(base) {
                    break;
                }
                slopes.push(slope);
            }
            if slopes.len() == STEP_SIZES.len() {
                return Err(mismatch(&param.name, expected, slopes[0], base));
            }
        }
    }
    Ok(())
}

/// What fp32's rounding of the loss does to a slope over the longest step.
fn rounding_error(base: &StepRecord) -> f64 {
    let longest = STEP_SIZES.into_iter().fold(0.0, f32::max);
    base.loss.abs() * f64::from(f32::EPSILON / longest)
}

fn random_signs(key: u64, len: usize) -> Vec<f32> {
    (0..len as u64).map(|index| if mix(key ^ index).is_multiple_of(2) { 1.0 } else { -1.0 }).collect()
}

fn mismatch(name: &str, expected: f64, slope: f64, base: &StepRecord) -> Error {
    let hint = if base.loss == 0.0 {
        "report the loss with `add_loss`, or turn `LoopCheck::finite_differences` off"
    } else {
        "check its backward pass, and that the loss is the sum that it differentiates; if the model has kinks, as with \
         ReLU, turn `LoopCheck::finite_differences` off"
    };
    Error::caller(format_args!(
        "the gradient of {name} gives a slope of {expected:.4e} along a random direction, and finite differences give \
         {slope:.4e}: {hint}"
    ))
}
