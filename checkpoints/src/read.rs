//! Reading any range of any tensor, and checking every byte that is read.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io::Read;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use crate::OPTIMIZER;
use crate::dtype::{DType, read_widened};
use crate::error::{Error, IoContext, Result, damaged, failure};
use crate::folder;
use crate::header::Header;
use crate::lineage::Lineage;
use crate::manifest::{BoxEntry, Label, MANIFEST, Manifest, PieceEntry, TensorEntry, crc32, open_plain};

/// Well under the usual limit of 1,024 open files.
const MAX_OPEN_SHARDS: usize = 256;
/// The most that is read at a time where it cannot go straight to the caller's memory.
const BLOCK_BYTES: u64 = 4 << 20;
/// The least that is worth a thread.
const THREAD_BYTES: usize = 1 << 20;

/// One tensor of a checkpoint.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tensor<'a> {
    /// Its name, such as `weights/model.norm.weight`.
    pub name: &'a str,
    /// The type that it is stored in.
    pub dtype: DType,
    /// Its sides, outermost first.
    pub shape: &'a [u64],
}

impl<'a> Tensor<'a> {
    fn new((name, entry): (&'a String, &'a TensorEntry)) -> Self {
        Self { name, dtype: entry.dtype, shape: &entry.shape }
    }

    /// The product of its sides.
    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> u64 {
        self.elements() * self.dtype.size() as u64
    }
}

#[derive(Debug)]
struct OpenShard {
    path: PathBuf,
    file: File,
    header: Header,
    data_start: u64,
}

/// A committed checkpoint. Opening reads only the manifest, and threads can share the result.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
    checksum: String,
    shards: Mutex<HashMap<String, Arc<OpenShard>>>,
    bytes_read: AtomicU64,
    threads: usize,
}

/// Opens a file that must have this size.
pub(crate) fn open_sized(path: &Path, bytes: u64) -> Result<File> {
    match open_plain(path)? {
        (file, size) if size == bytes => Ok(file),
        (_, size) => Err(damaged(path, format_args!("it has {size} bytes, and {bytes} were written"))),
    }
}

impl Checkpoint {
    /// Opens the newest checkpoint in a run's folder, or the one that `path` names.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_step(&folder::find(path)?)
    }

    pub(crate) fn open_step(path: &Path) -> Result<Self> {
        let (manifest, checksum) = Manifest::read(&path.join(MANIFEST))?;
        Ok(Self {
            path: path.to_owned(),
            manifest,
            checksum,
            shards: Mutex::default(),
            bytes_read: 0.into(),
            threads: 1,
        })
    }

    /// Lets each large read use up to this many threads.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Its own folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The step that it was saved after.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// The id that it shares with the other checkpoints of its run.
    pub fn run(&self) -> &str {
        &self.manifest.run
    }

    /// Its place among the run's checkpoints.
    pub fn lineage(&self) -> Lineage {
        self.manifest.lineage()
    }

    /// The step of the checkpoint that its job had last saved or loaded.
    pub fn parent(&self) -> Option<u64> {
        self.manifest.parent
    }

    /// What decides whether it stays.
    pub fn label(&self) -> &Label {
        &self.manifest.label
    }

    /// The program and version that wrote it.
    pub fn writer(&self) -> &str {
        &self.manifest.writer
    }

    /// The manifest's checksum, which depends on every byte of the checkpoint.
    pub fn checksum(&self) -> &str {
        &self.checksum
    }

    /// The names and sizes of its shards.
    pub fn shards(&self) -> impl Iterator<Item = (&str, u64)> {
        self.manifest.shards.iter().map(|(name, shard)| (name.as_str(), shard.bytes))
    }

    /// The names and sizes of its attached files.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.manifest.files.iter().map(|(name, file)| (name.as_str(), file.bytes))
    }

    /// The size of its shards and attached files together.
    pub fn bytes(&self) -> u64 {
        self.shards().chain(self.files()).fold(0, |sum, (_, bytes)| sum.saturating_add(bytes))
    }

    /// How many bytes of tensors have been read from the disk through this value.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// All tensors, sorted by name.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.manifest.tensors.iter().map(Tensor::new)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        self.manifest.tensors.get_key_value(name).map(Tensor::new)
    }

    /// The names of the optimizer's states, sorted.
    pub fn optimizer_states(&self) -> Vec<&str> {
        let states = self.tensors().filter_map(|tensor| tensor.name.strip_prefix(OPTIMIZER)?.split_once('/'));
        BTreeSet::from_iter(states.map(|(state, _)| state)).into_iter().collect()
    }

    /// Refuses the name of an optimizer state that no parameter has.
    pub fn check_has_state(&self, state: &str) -> Result<()> {
        let known = self.optimizer_states();
        if known.contains(&state) {
            return Ok(());
        }
        let others = if known.is_empty() { "nor any other".to_owned() } else { format!("only {}", known.join(", ")) };
        Err(Error::invalid(format_args!("{} has no optimizer state {state:?}, {others}", self.path.display())))
    }

    /// The bytes of an attached file, if there is one of this name.
    pub fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.manifest.files.get(name) else { return Ok(None) };
        let path = self.path.join(name);
        let mut bytes = Vec::new();
        open_sized(&path, entry.bytes)?.take(entry.bytes).read_to_end(&mut bytes).to("read", &path)?;
        if crc32(&bytes) == entry.crc32 {
            Ok(Some(bytes))
        } else {
            Err(damaged(&path, "it does not match its checksum"))
        }
    }

    /// Checks that all files are there and have the right size, without reading them.
    pub fn check_sizes(&self) -> Result<()> {
        self.shards()
            .chain(self.files())
            .try_for_each(|(name, bytes)| open_sized(&self.path.join(name), bytes).map(drop))
    }

    /// Checks the shards' sizes and headers, and keeps them open, so that a live run's removal of old checkpoints does
    /// not disturb the reads that follow.
    pub(crate) fn open_shards(&self) -> Result<()> {
        self.shards().try_for_each(|(name, _)| self.shard(name).map(drop))
    }

    /// Reads every byte, and returns one error for each damaged file. `progress` is told each number of bytes done.
    pub fn verify(&self, progress: &mut dyn FnMut(u64)) -> Vec<Error> {
        let mut errors = Vec::new();
        for (name, bytes) in self.files() {
            errors.extend(self.file(name).err());
            progress(bytes);
        }
        let mut pieces: HashMap<&str, Vec<_>> = HashMap::new();
        for (name, tensor) in &self.manifest.tensors {
            for piece in tensor.boxes.iter().flat_map(|entry| &entry.pieces) {
                pieces.entry(&piece.shard).or_default().push((name, tensor.dtype, piece));
            }
        }
        let mut chunk = vec![0; self.manifest.chunk_bytes as usize];
        for (file, _) in self.shards() {
            let checked = self.shard(file).and_then(|shard| {
                progress(shard.data_start);
                let mut pieces = pieces.remove(file).unwrap_or_default();
                pieces
                    .sort_by_key(|(name, _, piece)| shard.header.entries.get(piece.key(name)).map(|e| e.data_offsets));
                for (name, dtype, piece) in pieces {
                    let bytes = (piece.end - piece.start) * dtype.size() as u64;
                    for start in (0..bytes).step_by(chunk.len()) {
                        let count = (bytes - start).min(chunk.len() as u64);
                        self.read_piece(name, dtype, piece, start, &mut chunk[..count as usize])?;
                        progress(count);
                    }
                }
                Ok(())
            });
            errors.extend(checked.err());
        }
        errors
    }

    /// Fills `out` with a tensor's elements from `start` on, in row-major order. It may be F32, BF16 or F16.
    pub fn read_f32(&self, name: &str, start: u64, out: &mut [f32]) -> Result<()> {
        self.read_f32_ranges(name, &[from(start, out.len())], out)
    }

    /// The same for several ranges, which ascend, end to end. However short they are, a chunk is read about once.
    pub fn read_f32_ranges(&self, name: &str, ranges: &[Range<u64>], out: &mut [f32]) -> Result<()> {
        let dtype = self.entry(name)?.dtype;
        if !dtype.is_float() {
            let message = format!("{name} in {} is {dtype}, which cannot be read as fp32", self.path.display());
            return Err(failure(message));
        }
        read_widened(dtype, out, |first, bytes| {
            let wanted = first..first + (bytes.len() / dtype.size()) as u64;
            self.read_ranges(name, &part_of(ranges, wanted), bytes)
        })
    }

    /// Fills `out` with the bytes of a tensor's elements from `start` on, in row-major order. Only the chunks that
    /// hold them are read.
    pub fn read(&self, name: &str, start: u64, out: &mut [u8]) -> Result<()> {
        let count = out.len() / self.entry(name)?.dtype.size();
        self.read_ranges(name, &[from(start, count)], out)
    }

    fn read_ranges(&self, name: &str, ranges: &[Range<u64>], out: &mut [u8]) -> Result<()> {
        let tensor = self.entry(name)?;
        let shape = &tensor.shape;
        let size = tensor.dtype.size() as u64;
        let count: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let end = ranges.last().map_or(0, |last| last.end);
        if count * size != out.len() as u64 || end > shape.iter().product() {
            let dtype = tensor.dtype;
            let bytes = out.len();
            let start = ranges.first().map_or(0, |first| first.start);
            return Err(failure(format_args!("{name} ({dtype} {shape:?}) has no {bytes} bytes at element {start}")));
        }
        let mut block = Vec::new();
        for entry in &tensor.boxes {
            let region = &entry.region;
            let run = region.run_length(shape);
            let last_needed = region.count_before(shape, end);
            // The box's elements that `block` holds.
            let mut held = 0..0;
            let mut done = 0;
            for range in ranges {
                // The box's elements in a range of the tensor are a range of the box.
                let mut next = region.count_before(shape, range.start);
                let end = region.count_before(shape, range.end);
                while next < end {
                    let place = ((done + region.flat_index(shape, next) - range.start) * size) as usize;
                    let mut len = (run - next % run).min(end - next);
                    if !held.contains(&next) && (next + len == last_needed || len * size >= BLOCK_BYTES) {
                        self.read_box(name, tensor.dtype, entry, next, &mut out[place..][..(len * size) as usize])?;
                        next += len;
                        continue;
                    }
                    if !held.contains(&next) {
                        held = next..last_needed.min(next + BLOCK_BYTES / size);
                        block.resize(((held.end - held.start) * size) as usize, 0);
                        self.read_box(name, tensor.dtype, entry, next, &mut block)?;
                    }
                    len = len.min(held.end - next);
                    let part = &block[((next - held.start) * size) as usize..][..(len * size) as usize];
                    out[place..][..part.len()].copy_from_slice(part);
                    next += len;
                }
                done += range.end - range.start;
            }
        }
        Ok(())
    }

    fn entry(&self, name: &str) -> Result<&TensorEntry> {
        self.manifest
            .tensors
            .get(name)
            .ok_or_else(|| failure(format_args!("{} has no tensor named {name}", self.path.display())))
    }

    /// Fills `out` with a box's elements from `start` on.
    fn read_box(&self, name: &str, dtype: DType, entry: &BoxEntry, start: u64, out: &mut [u8]) -> Result<()> {
        let size = dtype.size() as u64;
        let end = start + out.len() as u64 / dtype.size() as u64;
        let first = entry.pieces.partition_point(|piece| piece.end <= start);
        entry.pieces[first..].iter().take_while(|piece| piece.start < end).try_for_each(|piece| {
            let from = piece.start.max(start);
            let to = piece.end.min(end);
            let out = &mut out[((from - start) * size) as usize..((to - start) * size) as usize];
            self.read_piece(name, dtype, piece, (from - piece.start) * size, out)
        })
    }

    /// Fills `out` with a piece's bytes from byte `at` on. A chunk is read whole, since only then can it be checked.
    fn read_piece(&self, name: &str, dtype: DType, piece: &PieceEntry, mut at: u64, mut out: &mut [u8]) -> Result<()> {
        let shard = self.shard(&piece.shard)?;
        let count = piece.end - piece.start;
        let chunk_bytes = self.manifest.chunk_bytes;
        let entry = shard.header.entries.get(piece.key(name)).filter(|e| e.dtype == dtype && e.shape == [count]);
        let entry = entry.ok_or_else(|| damaged(&shard.path, format_args!("it lacks its piece of {name:?}")))?;
        let read_chunk = |index: u64, chunk: &mut [u8]| {
            let offset = shard.data_start + entry.data_offsets[0] + index * chunk_bytes;
            shard.file.read_exact_at(chunk, offset).to("read", &shard.path)?;
            self.bytes_read.fetch_add(chunk.len() as u64, Ordering::Relaxed);
            if crc32(chunk).as_bytes() == &piece.crc32.as_bytes()[index as usize * 8..][..8] {
                return Ok(());
            }
            let end = offset + chunk.len() as u64;
            Err(damaged(&shard.path, format_args!("bytes {offset}..{end}, of {name:?}, fail their checksum")))
        };
        let threads = self.threads.min(out.len().div_ceil(THREAD_BYTES));
        let mut parts = Vec::new();
        while !out.is_empty() {
            let index = at / chunk_bytes;
            let skipped = (at % chunk_bytes) as usize;
            let length = (count * dtype.size() as u64 - index * chunk_bytes).min(chunk_bytes) as usize;
            let (part, rest) = out.split_at_mut((length - skipped).min(out.len()));
            at += part.len() as u64;
            out = rest;
            parts.push((index, skipped, length, part));
        }
        run_in_parallel(threads, parts, |(index, skipped, length, part)| {
            if part.len() == length {
                return read_chunk(index, part);
            }
            let mut chunk = vec![0; length];
            read_chunk(index, &mut chunk).map(|()| part.copy_from_slice(&chunk[skipped..][..part.len()]))
        })
    }

    fn shard(&self, name: &str) -> Result<Arc<OpenShard>> {
        let mut shards = self.shards.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(shard) = shards.get(name) {
            return Ok(shard.clone());
        }
        let path = self.path.join(name);
        let expected = &self.manifest.shards[name];
        let file = open_sized(&path, expected.bytes)?;
        let (header, data_start) = Header::read(&file, &path)?;
        let mut text = vec![0; data_start as usize];
        file.read_exact_at(&mut text, 0).to("read", &path)?;
        if data_start != expected.header_bytes || crc32(&text) != expected.header_crc32 {
            let why = match header.metadata.get("step").and_then(|step| step.parse::<u64>().ok()) {
                Some(step) if step != self.step() => format!("it comes from step {step}, not {}", self.step()),
                _ => "its header does not match its checksum".into(),
            };
            return Err(damaged(&path, why));
        }
        if shards.len() == MAX_OPEN_SHARDS {
            shards.clear();
        }
        let shard = Arc::new(OpenShard { path, file, header, data_start });
        shards.insert(name.into(), shard.clone());
        Ok(shard)
    }
}

fn from(start: u64, count: usize) -> Range<u64> {
    start..start.saturating_add(count as u64)
}

/// What is left of `ranges` if, laid end to end, they are cut to `wanted`.
fn part_of(ranges: &[Range<u64>], wanted: Range<u64>) -> Vec<Range<u64>> {
    let mut parts = Vec::new();
    let mut done = 0;
    for range in ranges {
        let len = range.end - range.start;
        let [start, end] = [wanted.start, wanted.end].map(|edge| range.start + edge.saturating_sub(done).min(len));
        if start < end || len == 0 {
            parts.push(start..end);
        }
        done += len;
    }
    parts
}

/// Does all jobs, on this thread and on as many others of `threads` as can be started.
fn run_in_parallel<J: Send>(threads: usize, jobs: Vec<J>, run: impl Fn(J) -> Result<()> + Sync) -> Result<()> {
    let jobs = Mutex::new(jobs.into_iter());
    let work = || std::iter::from_fn(|| jobs.lock().unwrap_or_else(PoisonError::into_inner).next()).try_for_each(&run);
    thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        others
            .into_iter()
            .fold(work(), |first, other| first.and(other.join().unwrap_or_else(|panic| resume_unwind(panic))))
    })
}
