//! The hashes of users' files: each is read once, by the ranks together, and again only if its size or times differ.

use std::any::Any;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Metadata};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use flatshard_base::{Error, ErrorKind, IoContext, Result};
use rayon::prelude::*;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_128};

use crate::{files, memo, progress, threads};

/// A file's hash is that of its blocks' hashes, so that ranks and threads can share a file. Checkpoints hold such
/// hashes, so this size never changes.
pub const BLOCK_BYTES: u64 = 64 << 20;
const READ_BYTES: u64 = 1 << 20;

/// What the file system says of a file. Any write changes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Stamp {
    /// The size.
    pub bytes: u64,
    /// Seconds and nanoseconds.
    modified: [i64; 2],
    /// Unlike the time above, no program can set this one back.
    changed: [i64; 2],
}

impl Stamp {
    pub(crate) fn of(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).to("open", path)?;
        Ok(Self {
            bytes: metadata.len(),
            modified: [metadata.mtime(), metadata.mtime_nsec()],
            changed: [metadata.ctime(), metadata.ctime_nsec()],
        })
    }

    /// Refuses a file that was written since. A new name, link or mode does not count.
    pub(crate) fn check(self, path: &Path, now: &Metadata) -> Result<()> {
        if now.len() == self.bytes && [now.mtime(), now.mtime_nsec()] == self.modified {
            return Ok(());
        }
        Err(changed(path))
    }

    /// How long a write could still get the times that the file has now, as the file system's clock moves in ticks.
    pub(crate) fn time_to_settle(self) -> Duration {
        let [seconds, nanos] = self.changed;
        let tick = if nanos == 0 { Duration::from_secs(2) } else { Duration::from_millis(20) };
        let changed = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanos as u32);
        tick.saturating_sub(SystemTime::now().duration_since(changed).unwrap_or_default())
    }
}

/// A file's hash, which holds for as long as its stamp does.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Hashed {
    /// Absolute.
    path: String,
    /// Of the file when it was read.
    pub(crate) stamp: Stamp,
    /// Of its bytes.
    pub hash: String,
}

impl Hashed {
    /// Refuses a file whose bytes are no longer these, even if its time was set back.
    pub(crate) fn check_unchanged(&self, path: &Path) -> Result<()> {
        self.stamp.check(path, &fs::metadata(path).to("read", path)?)?;
        let stamp = Stamp::of(path)?;
        // A new name or mode changes the stamp too.
        if stamp == self.stamp
            || Hasher::alone(PathBuf::new()).read(&[(path, stamp)], &HashGroup::alone())? == [&*self.hash]
        {
            return Ok(());
        }
        Err(changed(path))
    }
}

fn changed(path: &Path) -> Error {
    let message = format!("{} was changed while it was in use; leave data alone until the run ends", path.display());
    Error::new(ErrorKind::Io, message)
}

/// The ranks that see the very same files.
struct HashGroup {
    key: u128,
    size: usize,
    /// This rank's.
    place: usize,
}

impl HashGroup {
    fn alone() -> Self {
        Self { key: 0, size: 1, place: 0 }
    }
}

/// Gets the ranks and bytes of a group's members, in rank order.
pub type Combine<'a> = &'a mut dyn FnMut(Vec<(usize, Vec<u8>)>) -> Vec<u8>;

/// The ranks that share the hashing, as one of them sees them.
pub trait Ranks: Send + Sync {
    /// This rank's number.
    fn rank(&self) -> usize;

    /// Gives the ranks that name the same `group` what `combine` makes of their bytes. All ranks call it together.
    fn reduce(&self, what: &str, group: u128, bytes: Vec<u8>, combine: Combine) -> Result<Vec<u8>>;

    /// Until the result is dropped, the others wait for this rank however long it takes.
    fn busy(&self, what: &str) -> Box<dyn Any>;

    /// Fails once the job has.
    fn check(&self) -> Result<()>;
}

/// Hashes files, and remembers the results in the data cache.
pub struct Hasher {
    /// `None` for a process on its own.
    ranks: Option<Box<dyn Ranks>>,
    cache: PathBuf,
    known: HashMap<(String, Stamp), String>,
    /// All that was asked for, by path.
    asked: BTreeMap<String, Hashed>,
}

impl Hasher {
    /// For one of several ranks.
    pub fn new(ranks: impl Ranks + 'static, cache: PathBuf) -> Self {
        Self { ranks: Some(Box::new(ranks)), ..Self::alone(cache) }
    }

    /// For a process on its own.
    pub fn alone(cache: PathBuf) -> Self {
        Self { ranks: None, cache, known: HashMap::new(), asked: BTreeMap::new() }
    }

    fn rank(&self) -> usize {
        self.ranks.as_ref().map_or(0, |ranks| ranks.rank())
    }

    fn busy(&self, what: &str) -> Option<Box<dyn Any>> {
        self.ranks.as_ref().map(|ranks| ranks.busy(what))
    }

    fn reduce<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
        &self,
        what: &str,
        group: u128,
        own: T,
        combine: impl Fn(Vec<(usize, T)>) -> R,
    ) -> Result<R> {
        let Some(ranks) = &self.ranks else { return Ok(combine(vec![(0, own)])) };
        let answer = ranks.reduce(what, group, serde_json::to_vec(&own).map_err(Error::invalid)?, &mut |all| {
            let values = all.into_iter().map(|(rank, bytes)| Some((rank, serde_json::from_slice(&bytes).ok()?)));
            values.collect::<Option<_>>().and_then(|all| serde_json::to_vec(&combine(all)).ok()).unwrap_or_default()
        })?;
        serde_json::from_slice(&answer).map_err(Error::invalid)
    }

    fn find_group(&self, key: u128) -> Result<HashGroup> {
        let members: Vec<Range<usize>> = self.reduce("the files to hash", key, (), |all| {
            let runs = all.chunk_by(|a, b| a.0 + 1 == b.0);
            runs.map(|run| run[0].0..run[0].0 + run.len()).collect()
        })?;
        let members = members.into_iter().flatten();
        Ok(HashGroup {
            key,
            size: members.clone().count(),
            place: members.take_while(|&rank| rank < self.rank()).count(),
        })
    }

    /// Takes over earlier results, such as a checkpoint's.
    pub fn learn(&mut self, results: &[Hashed]) {
        self.known.extend(results.iter().map(|file| ((file.path.clone(), file.stamp), file.hash.clone())));
    }

    /// The results so far.
    pub fn results(&self) -> Vec<Hashed> {
        self.asked.values().cloned().collect()
    }

    /// Collective. Ranks that see the very same files share the work; those with copies of their own read those.
    pub fn hash(&mut self, paths: &[PathBuf]) -> Result<Vec<Hashed>> {
        let busy = self.busy("looking at files");
        let stamps: Vec<Stamp> = paths.iter().map(|path| Stamp::of(path)).collect::<Result<_>>()?;
        let names: Vec<String> = paths.iter().map(|path| files::absolute(path)).collect();
        drop(busy);
        let group = self.find_group(hash_of(&(&names, &stamps)))?;
        let leads = group.place == 0;

        let known = if leads { self.look_up(&names, &stamps) } else { Vec::new() };
        let mut hashes = self.reduce("the hashes that are known", group.key, known, |mut all| all.swap_remove(0).1)?;
        let unknown: Vec<usize> = (0..paths.len()).filter(|&file| hashes[file].is_none()).collect();
        let to_read: Vec<_> = unknown.iter().map(|&file| (paths[file].as_path(), stamps[file])).collect();
        for (&file, hash) in unknown.iter().zip(self.read(&to_read, &group)?) {
            hashes[file] = Some(hash);
        }

        let results = names.into_iter().zip(stamps).zip(hashes.into_iter().flatten());
        let results: Vec<Hashed> = results.map(|((path, stamp), hash)| Hashed { path, stamp, hash }).collect();
        if leads {
            self.remember(unknown.iter().map(|&file| &results[file]));
        }
        self.learn(&results);
        self.asked.extend(results.iter().map(|file| (file.path.clone(), file.clone())));
        Ok(results)
    }

    fn look_up(&mut self, names: &[String], stamps: &[Stamp]) -> Vec<Option<String>> {
        let mut memos: Vec<PathBuf> = names.iter().map(|name| self.memo_of(name)).collect();
        memos.sort();
        memos.dedup();
        for memo in memos {
            self.learn(&read_memo(&memo));
        }
        names.iter().zip(stamps).map(|(name, &stamp)| self.known.get(&(name.clone(), stamp)).cloned()).collect()
    }

    /// The files of one folder share a memo.
    fn memo_of(&self, name: &str) -> PathBuf {
        let folder = name.rsplit_once('/').map_or("", |(folder, _)| folder);
        self.cache.join(format!("hashes-{}.json", digest(&folder)))
    }

    fn remember<'a>(&self, results: impl Iterator<Item = &'a Hashed>) {
        let mut by_memo: HashMap<PathBuf, Vec<Hashed>> = HashMap::new();
        for file in results {
            by_memo.entry(self.memo_of(&file.path)).or_default().push(file.clone());
        }
        for (path, new) in by_memo {
            let all: BTreeMap<_, _> =
                read_memo(&path).into_iter().chain(new).map(|file| (file.path.clone(), file)).collect();
            memo::write(&path, &Vec::from_iter(all.values()));
        }
    }

    /// The group's members take the blocks of all files in turn.
    fn read(&self, files: &[(&Path, Stamp)], group: &HashGroup) -> Result<Vec<String>> {
        let count_blocks = |stamp: Stamp| stamp.bytes.div_ceil(BLOCK_BYTES);
        let blocks = files
            .iter()
            .enumerate()
            .flat_map(|(file, &(_, stamp))| (0..count_blocks(stamp)).map(move |block| (file, block)));
        let mine: Vec<_> = blocks.skip(group.place).step_by(group.size).collect();

        let busy = self.busy("hashing files");
        std::thread::sleep(files.iter().map(|(_, stamp)| stamp.time_to_settle()).max().unwrap_or_default());
        let bytes = |&(file, block): &(usize, u64)| BLOCK_BYTES.min(files[file].1.bytes - block * BLOCK_BYTES);
        let bar = match self.rank() {
            0 => progress::bytes("hashing", mine.iter().map(bytes).sum()),
            _ => indicatif::ProgressBar::hidden(),
        };
        let hash = |job: &(usize, u64)| {
            self.ranks.as_ref().map_or(Ok(()), |ranks| ranks.check())?;
            let (path, stamp) = files[job.0];
            let hash = hash_block(path, stamp, job.1 * BLOCK_BYTES, bytes(job))?;
            bar.inc(bytes(job));
            Ok((*job, hash))
        };
        let own: Vec<_> = match mine.len() {
            0 | 1 => mine.iter().map(hash).collect::<Result<_>>(),
            _ => threads::pool()?.install(|| mine.par_iter().map(hash).collect()),
        }?;
        drop(busy);

        self.reduce("the hashes of blocks", group.key, (files.len(), own), |all| {
            let mut by_file = vec![Vec::new(); all[0].1.0];
            let in_order: BTreeMap<_, _> = all.into_iter().flat_map(|(_, (_, blocks))| blocks).collect();
            for ((file, _), hash) in in_order {
                by_file[file].push(hash);
            }
            by_file.iter().map(digest).collect()
        })
    }
}

fn hash_block(path: &Path, stamp: Stamp, start: u64, bytes: u64) -> Result<String> {
    let file = File::open(path).to("open", path)?;
    let mut hash = Xxh3::new();
    let mut buffer = vec![0; bytes.min(READ_BYTES) as usize];
    for offset in (0..bytes).step_by(READ_BYTES as usize) {
        let part = &mut buffer[..(bytes - offset).min(READ_BYTES) as usize];
        file.read_exact_at(part, start + offset).to("read", path)?;
        hash.update(part);
    }
    stamp.check(path, &file.metadata().to("read", path)?)?;
    Ok(format!("{:032x}", hash.digest128()))
}

fn read_memo(path: &Path) -> Vec<Hashed> {
    memo::read(path).unwrap_or_default()
}

/// A hash of a value's JSON.
pub fn digest(value: &impl Serialize) -> String {
    format!("{:032x}", hash_of(value))
}

fn hash_of(value: &impl Serialize) -> u128 {
    xxh3_128(&serde_json::to_vec(value).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hash_is_reused_until_the_file_is_written_even_with_its_time_set_back() {
        let folder = tempfile::tempdir().unwrap();
        let paths = [folder.path().join("data")];
        let hasher = || Hasher::alone(folder.path().join("cache"));
        fs::write(&paths[0], "first").unwrap();
        let first = hasher().hash(&paths).unwrap().remove(0);
        hasher().remember([Hashed { hash: "remembered".into(), ..first.clone() }].iter());
        assert_eq!(hasher().hash(&paths).unwrap()[0].hash, "remembered");

        let time = fs::metadata(&paths[0]).unwrap().modified().unwrap();
        for (text, is_same) in [("other", false), ("first", true)] {
            fs::write(&paths[0], text).unwrap();
            File::options().write(true).open(&paths[0]).unwrap().set_modified(time).unwrap();
            let hash = hasher().hash(&paths).unwrap().remove(0).hash;
            assert!(hash != "remembered" && (hash == first.hash) == is_same);
        }
    }
}
