//! Reading pieces from the shards, each chunk against its checksum.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;

use super::Checkpoint;
use crate::dtype::DType;
use crate::error::{Error, IoContext, Result, damaged};
use crate::header::Header;
use crate::manifest::{PieceEntry, crc32};
use crate::open::{MAX_OPEN_FILES, open_sized};

/// The least that is worth a thread.
const THREAD_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct OpenShard {
    path: PathBuf,
    file: File,
    header: Header,
    data_start: u64,
}

/// A piece, with the name and the type of its tensor.
type NamedPiece<'a> = (&'a str, DType, &'a PieceEntry);

impl Checkpoint {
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
        let mut by_shard: HashMap<&str, Vec<NamedPiece>> = HashMap::new();
        for (name, tensor) in &self.manifest.tensors {
            for piece in tensor.boxes.iter().flat_map(|entry| &entry.pieces) {
                by_shard.entry(&piece.shard).or_default().push((name, tensor.dtype, piece));
            }
        }
        for (file, _) in self.shards() {
            let pieces = by_shard.remove(file).unwrap_or_default();
            errors.extend(self.verify_shard(file, pieces, progress).err());
        }
        errors
    }

    fn verify_shard(&self, file: &str, mut pieces: Vec<NamedPiece>, progress: &mut dyn FnMut(u64)) -> Result<()> {
        let shard = self.shard(file)?;
        progress(shard.data_start);
        // In the file's order, so that the disk reads ahead.
        pieces
            .sort_by_key(|(name, _, piece)| shard.header.entries.get(piece.key(name)).map(|entry| entry.data_offsets));
        let mut chunk = vec![0; self.manifest.chunk_bytes as usize];
        for (name, dtype, piece) in pieces {
            let bytes = (piece.end - piece.start) * dtype.size() as u64;
            for start in (0..bytes).step_by(chunk.len()) {
                let count = (bytes - start).min(chunk.len() as u64);
                self.read_piece(name, dtype, piece, start, &mut chunk[..count as usize])?;
                progress(count);
            }
        }
        Ok(())
    }

    /// Fills `out` with a piece's bytes from byte `at` on. A chunk is read whole, since only then can it be checked.
    pub(super) fn read_piece(
        &self,
        name: &str,
        dtype: DType,
        piece: &PieceEntry,
        mut at: u64,
        mut out: &mut [u8],
    ) -> Result<()> {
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
        if shards.len() == MAX_OPEN_FILES {
            shards.clear();
        }
        let shard = Arc::new(OpenShard { path, file, header, data_start });
        shards.insert(name.into(), shard.clone());
        Ok(shard)
    }
}

/// Does all jobs, on this thread and on as many others of `threads` as can be started.
fn run_in_parallel<J: Send>(threads: usize, jobs: Vec<J>, run: impl Fn(J) -> Result<()> + Sync) -> Result<()> {
    let jobs = Mutex::new(jobs.into_iter());
    let next_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).next();
    let work = || std::iter::from_fn(next_job).try_for_each(&run);
    thread::scope(|scope| {
        let others: Vec<_> =
            (1..threads).filter_map(|_| thread::Builder::new().spawn_scoped(scope, work).ok()).collect();
        let mut outcome = work();
        for other in others {
            outcome = outcome.and(other.join().unwrap_or_else(|panic| resume_unwind(panic)));
        }
        outcome
    })
}
