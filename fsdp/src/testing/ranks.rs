//! Ranks as threads, for one test.

use flatshard_collectives::World;
use flatshard_kernels::{ErrorKind, Result};

use crate::Perturbation;

/// Returns rank 0's value. If ranks fail, the error is the cause, and not that of a rank that only heard of it.
pub(super) fn run_ranks<T: Send>(ranks: usize, body: impl Fn(&World) -> Result<T> + Sync) -> Result<T> {
    let mut outcomes = World::run_threads(ranks, body);
    let errors = outcomes.iter().filter_map(|outcome| outcome.as_ref().err());
    match errors.min_by_key(|error| error.kind() == ErrorKind::Peer) {
        Some(cause) => Err(cause.clone()),
        None => outcomes.swap_remove(0),
    }
}

/// Rank r takes entry r, wrapping around.
pub(super) fn perturbation_of(world: &World, perturbations: &[Perturbation]) -> Perturbation {
    perturbations.iter().cycle().nth(world.rank()).cloned().unwrap_or_default()
}
