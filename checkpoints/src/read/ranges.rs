//! Reading any range of any tensor from the pieces of its boxes.

use std::ops::Range;

use super::Checkpoint;
use crate::dtype::{DType, read_widened};
use crate::error::{Result, failure};
use crate::manifest::{BoxEntry, TensorEntry};

/// The most that is read at a time where it cannot go straight to the caller's memory.
const BLOCK_BYTES: u64 = 4 << 20;

impl Checkpoint {
    /// Fills `out` with a tensor's elements from `start` on, in row-major order. It may be F32, BF16 or F16.
    pub fn read_f32(&self, name: &str, start: u64, out: &mut [f32]) -> Result<()> {
        self.read_f32_ranges(name, &[range_from(start, out.len())], out)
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
        self.read_ranges(name, &[range_from(start, count)], out)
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
}

fn range_from(start: u64, count: usize) -> Range<u64> {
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
