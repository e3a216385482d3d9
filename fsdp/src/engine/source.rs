//! Values that the caller supplies for weights or optimizer state, and the check that all ranks got the same.

use std::ops::Range;

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldExchange;
use flatshard_kernels::{Error, ErrorKind, Result, Stream};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::weights::RangeToSet;
use crate::hash::mix;

/// A NaN that no arithmetic or conversion gives. It marks what a source has not written.
const UNFILLED: u32 = 0x7fd5_a7e1;

/// What is being loaded.
#[derive(Clone, Copy)]
pub(super) enum Target<'a> {
    Weights,
    State(&'a str),
}

impl Target<'_> {
    /// Refuses a value that cannot be right. `values` begin at the parameter's element `start`.
    pub(super) fn check(self, param: &str, start: usize, values: &[f32]) -> Result<()> {
        let is_bad = |value: &f32| match self {
            Self::Weights => !value.is_finite(),
            // An optimizer may start a state at infinity.
            Self::State(_) => value.is_nan(),
        };
        let Some(at) = values.iter().position(|value| is_bad(value) && value.to_bits() != UNFILLED) else {
            return Ok(());
        };
        let fault = format!("{param} is {} at element {}", values[at], start + at);
        Err(Error::invalid(match self {
            Self::Weights => format!("{fault}, and weights must be finite; check the file that they come from"),
            Self::State(state) => format!("the {state} of {fault}; check the file that it comes from"),
        }))
    }

    fn describe(self) -> String {
        match self {
            Self::Weights => "weights".into(),
            Self::State(state) => format!("values of {state}"),
        }
    }
}

/// A caller's function that fills ranges of parameters.
pub(super) struct Source<'a, F> {
    world: World,
    target: Target<'a>,
    fill: F,
    values: Vec<f32>,
    ranges_digest: u64,
    values_digest: u64,
}

impl<'a, F: FnMut(&str, Range<usize>, &mut [f32]) -> Result<()>> Source<'a, F> {
    /// Collective.
    pub(super) fn start(world: &World, target: Target<'a>, fill: F) -> Result<Self> {
        world.barrier(&format!("loading {}", target.describe()))?;
        Ok(Self { world: world.clone(), target, fill, values: Vec::new(), ranges_digest: 0, values_digest: 0 })
    }

    /// Elements that the caller's function leaves alone keep their values.
    pub(super) fn set(&mut self, stream: &Stream, part: RangeToSet<'_>) -> Result<()> {
        let RangeToSet { param, to, current, .. } = part;
        let values = &mut self.values;
        values.clear();
        values.resize(to.len(), f32::from_bits(UNFILLED));
        let forbidden = self.world.forbid_communication(match self.target {
            Target::Weights => "the source of `load_weights`",
            Target::State(_) => "the source of `load_state`",
        });
        let busy = self.world.busy(&format!("reading {}", self.target.describe()));
        for run in part.runs() {
            for number in [param.index, run.in_tensor.start, run.in_tensor.end] {
                self.ranges_digest = mix(self.ranges_digest ^ number as u64);
            }
            (self.fill)(&param.name, run.in_tensor, &mut values[run.offsets])?;
        }
        drop(busy);
        drop(forbidden);

        self.values_digest = digest(self.values_digest, values);
        // `UNFILLED` is a NaN, so one pass shows that a source has filled all, and rightly.
        if values.iter().any(|value| !value.is_finite()) {
            part.runs()
                .try_for_each(|run| self.target.check(&param.name, run.in_tensor.start, &values[run.offsets]))?;
            let unfilled = values.iter_mut().zip(current()?).filter(|(value, _)| value.to_bits() == UNFILLED);
            for (value, current) in unfilled {
                *value = current;
            }
        }
        stream.write(to, values)?;
        // A CPU stream keeps a copy of all that it has not written yet.
        if stream.cuda_handle().is_none() { stream.synchronize() } else { Ok(()) }
    }

    /// Checks that ranks which keep the same ranges got the same values. Collective.
    pub(super) fn finish(self) -> Result<()> {
        let Self { world, target, ranges_digest, values_digest, .. } = self;
        let what = target.describe();
        let pair = world.reduce_in_team(
            &format!("the loaded {what}"),
            ranges_digest.into(),
            &values_digest,
            first_to_differ,
        )?;
        let check = format!("the check of the loaded {what}");
        let pair = world.reduce(&check, &pair, |all| all.into_iter().flatten().next())?;
        let Some((first, second)) = pair else { return Ok(()) };
        let message = format!("ranks {first} and {second} loaded different {what}: give all the same source");
        Err(Error::new(ErrorKind::Mismatch, message))
    }
}

/// Each rank keeps only its own part of a whole tensor, so values that differ would be mixed in silence. Collective.
pub(super) fn check_same_values(world: &World, name: &str, values: &[f32]) -> Result<()> {
    let pair = world.reduce_in_team(&format!("writing {name}"), 0, &digest(0, values), first_to_differ)?;
    let Some((first, second)) = pair else { return Ok(()) };
    let message = format!("ranks {first} and {second} write different values to {name}: give all the whole parameter");
    Err(Error::new(ErrorKind::Mismatch, message))
}

fn digest(earlier: u64, values: &[f32]) -> u64 {
    xxh3_64_with_seed(bytemuck::cast_slice(values), earlier)
}

/// The first rank, and the first with another digest.
fn first_to_differ(digests: Vec<(usize, u64)>) -> Option<(usize, usize)> {
    let (first, expected) = digests[0];
    digests.iter().find(|(_, digest)| *digest != expected).map(|&(other, _)| (first, other))
}
