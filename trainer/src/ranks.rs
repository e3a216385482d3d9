//! Small values that the ranks of a run tell each other.

use std::any::Any;
use std::path::PathBuf;

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldExchange;
use flatshard_data::hashes::{Combine, Hasher, Ranks};
use flatshard_data::model::trusting_the_cache;
use flatshard_kernels::{Error, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Runs `work` on rank 0, and gives every rank its value. Its error is for the caller to end the job with.
pub(crate) fn on_rank_zero<T: Serialize + DeserializeOwned>(
    world: &World,
    what: &str,
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let own = match world.rank() {
        0 => serde_json::to_vec(&while_busy(world, what, work)?).map_err(Error::invalid)?,
        _ => Vec::new(),
    };
    let first: Vec<u8> = world.reduce(what, &own, |mut all| all.swap_remove(0))?;
    serde_json::from_slice(&first).map_err(Error::invalid)
}

/// Runs `work`, which may ask the hub, on every rank. Each node's first goes ahead, and the others use what it has cached.
pub(crate) fn fetch_once_a_node<T>(world: &World, what: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    if world.local_rank() == 0 {
        let fetched = while_busy(world, what, work)?;
        return world.barrier(what).map(|()| fetched);
    }
    world.barrier(what)?;
    while_busy(world, what, || trusting_the_cache(work))
}

/// Runs `work`, for which the other ranks wait however long it takes.
pub(crate) fn while_busy<T>(world: &World, what: &str, work: impl FnOnce() -> T) -> T {
    let _busy = world.busy(what);
    work()
}

/// A hasher whose work the ranks of `world` share.
pub(crate) fn hasher(world: &World, cache: PathBuf) -> Hasher {
    Hasher::new(HashingRanks(world.clone()), cache)
}

struct HashingRanks(World);

impl Ranks for HashingRanks {
    fn rank(&self) -> usize {
        self.0.rank()
    }

    fn reduce(&self, what: &str, group: u128, bytes: Vec<u8>, combine: Combine) -> Result<Vec<u8>> {
        self.0.reduce_in_team(what, group, &bytes, combine)
    }

    fn busy(&self, what: &str) -> Box<dyn Any> {
        Box::new(self.0.busy(what))
    }

    fn check(&self) -> Result<()> {
        self.0.check()
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::os::unix::fs::FileExt;

    use flatshard_data::hashes;

    use super::*;

    #[test]
    fn ranks_that_share_a_file_get_the_hash_of_one_alone_and_a_rank_with_another_file_does_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = |name: &str| folder.path().join(name);
        for (name, last) in [("shared", b"a"), ("other", b"b")] {
            File::create(path(name)).unwrap().write_all_at(last, hashes::BLOCK_BYTES + 5).unwrap();
        }
        fs::write(path("empty"), "").unwrap();
        let hash = |world: &World, name| {
            let hashed =
                hasher(world, path(&format!("cache of {}", world.size()))).hash(&[path("empty"), path(name)])?;
            Ok(hashed[1].hash.clone())
        };
        let alone = hash(&World::alone(), "shared");
        let together = World::run_threads(3, |world| hash(world, ["shared", "other", "shared"][world.rank()]));
        assert!(together[0] == alone && together[2] == alone && together[1] != alone, "{together:?}");
    }
}
