//! Small values that the ranks of a run tell each other.

use flatshard_collectives::World;
use flatshard_kernels::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Every rank's value, in the order of ranks.
pub(crate) fn exchange<T: Serialize + DeserializeOwned>(world: &World, what: &str, own: &T) -> Result<Vec<T>> {
    let all = world.exchange(what, &serde_json::to_vec(own).map_err(Error::invalid)?)?;
    all.iter().map(|bytes| serde_json::from_slice(bytes).map_err(Error::invalid)).collect()
}

/// Runs `work` on rank 0, and gives every rank its value. Its error is for the caller to end the job with.
pub(crate) fn on_first<T: Serialize + DeserializeOwned>(
    world: &World,
    what: &str,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // In a list, because JSON cannot tell `Some(())` from `None`.
    let own = if world.rank() == 0 { vec![while_busy(world, what, work)?] } else { Vec::new() };
    let first = exchange(world, what, &own)?.into_iter().flatten().next();
    first.ok_or_else(|| Error::invalid(format_args!("rank 0 took no part in {what}")))
}

/// Runs `work`, for which the other ranks wait however long it takes.
pub(crate) fn while_busy<T>(world: &World, what: &str, work: impl FnOnce() -> T) -> T {
    let _busy = world.busy(what);
    work()
}
