//! Ranks as threads, and small checkpoints whose every value is known.

use std::fs;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Barrier, Mutex};

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{
    Checkpoint, Contents, DType, Lineage, Piece, Ranks, Result, Retention, Saved, Writer, list,
};
use proptest::test_runner::{Config, RngSeed};

pub const CHUNK: NonZeroUsize = NonZeroUsize::new(64).unwrap();
pub const TENSORS: [(&str, &[u64]); 2] = [("weights/w", &[5, 7]), ("optimizer/exp_avg/w", &[5, 7])];

struct Thread<'a> {
    rank: usize,
    barrier: &'a Barrier,
    slots: &'a Mutex<Vec<Vec<u8>>>,
}

impl Ranks for Thread<'_> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn reduce(&self, _: &str, bytes: Vec<u8>, combine: flatshard_checkpoints::Combine<'_>) -> Result<Vec<u8>> {
        self.slots.lock().unwrap()[self.rank] = bytes;
        self.barrier.wait();
        if self.rank == 0 {
            let mut slots = self.slots.lock().unwrap();
            slots[0] = combine(slots.clone());
        }
        self.barrier.wait();
        let answer = self.slots.lock().unwrap()[0].clone();
        self.barrier.wait();
        Ok(answer)
    }
}

pub fn on_ranks<T: Send>(count: usize, body: impl Fn(&dyn Ranks) -> T + Sync) -> Vec<T> {
    let barrier = &Barrier::new(count);
    let slots = &Mutex::new(vec![Vec::new(); count]);
    let body = &body;
    std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..count).map(|rank| scope.spawn(move || body(&Thread { rank, barrier, slots }))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A seeded property test. `FLATSHARD_TEST_SCALE` multiplies its cases.
pub fn cases(count: u32) -> Config {
    let scale: u32 = std::env::var("FLATSHARD_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap());
    Config { cases: count * scale, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// One save of the two [`TENSORS`]. Every value depends on `mark`, so a mix of two saves shows.
#[derive(Clone, Copy, Debug)]
pub struct Save {
    pub step: u64,
    pub parent: u64,
    pub mark: u8,
    pub ranks: usize,
    pub keep_last: Option<NonZeroUsize>,
}

pub fn values(mark: u8, tensor: usize) -> Vec<f32> {
    (0..35).map(|index| f32::from(mark) * 1000.0 + (tensor * 100 + index) as f32).collect()
}

impl Save {
    pub fn step(step: u64) -> Self {
        Self { step, parent: step, mark: step as u8, ranks: 2, keep_last: None }
    }

    pub fn keep(self, count: usize) -> Self {
        Self { keep_last: NonZeroUsize::new(count), ..self }
    }

    pub fn with(self, writer: &mut Writer, ranks: &dyn Ranks) -> Result<Saved> {
        let range = 35 * ranks.rank() / self.ranks..35 * (ranks.rank() + 1) / self.ranks;
        let data = [values(self.mark, 0), values(self.mark, 1)];
        let pieces = TENSORS.iter().zip(&data).map(|((name, shape), data)| {
            Piece::flat(*name, DType::F32, shape, range.start as u64, bytemuck::cast_slice(&data[range.clone()]))
        });
        let pieces = &pieces.collect::<Vec<_>>();
        let files = &[("mark.bin", &[self.mark][..])];
        let retention = Some(Retention { last: self.keep_last, ..Retention::default() });
        writer.save(ranks, &Contents { step: self.step, pieces, files, retention, ..Contents::default() })
    }

    /// Saves as a run would that has loaded the newest checkpoint up to `parent`, and returns each rank's result.
    pub fn on(self, folder: &Path, disk: &Disk) -> Vec<Result<Saved>> {
        let mut readable = list(folder).unwrap().into_iter().filter_map(|path| Checkpoint::open(path).ok());
        let loaded = readable.rfind(|checkpoint| checkpoint.step() <= self.parent);
        let line = loaded.map_or_else(Lineage::new_run, |checkpoint| checkpoint.lineage().resumed());
        on_ranks(self.ranks, |ranks| {
            let mut writer = Writer::open(folder, ranks, disk.clone())?.chunk_bytes(CHUNK);
            writer.claim(ranks, &line)?;
            self.with(&mut writer, ranks)
        })
    }

    pub fn to(self, folder: &Path) -> Saved {
        self.on(folder, &Disk::default()).swap_remove(0).unwrap()
    }
}

/// The step and mark of a checkpoint, after reading all of it and comparing every value.
pub fn read_back(path: &Path) -> Result<(u64, u8)> {
    let checkpoint = Checkpoint::open(path)?;
    let mark = checkpoint.file("mark.bin")?.unwrap()[0];
    for (index, (name, _)) in TENSORS.iter().enumerate() {
        let mut read = [0.0; 35];
        checkpoint.read_f32(name, 0, &mut read)?;
        assert_eq!(read[..], values(mark, index), "{} is a mix", path.display());
    }
    Ok((checkpoint.step(), mark))
}

pub fn names(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = names.filter(|name| name != ".flatshard-lock").collect();
    names.sort();
    names
}

/// The manifest's text after its first line.
pub fn manifest_body(checkpoint: &Path) -> String {
    fs::read_to_string(checkpoint.join("manifest.json")).unwrap().split_once('\n').unwrap().1.into()
}

/// Writes a manifest with a right checksum, so that the reader has to find the fault in what it says.
pub fn forge_manifest(checkpoint: &Path, body: &[u8]) {
    let first =
        format!("{{\"format\":\"flatshard-checkpoint\",\"version\":1,\"crc32\":\"{:08x}\",\n", crc32fast::hash(body));
    fs::write(checkpoint.join("manifest.json"), [first.as_bytes(), body].concat()).unwrap();
}

/// A temporary folder in memory where there is such a place, for tests that sync thousands of times.
pub fn fast_tempdir() -> tempfile::TempDir {
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}
