//! Chats and completions: samples with their own bounds, in which only some tokens count.

use std::io::{BufWriter, Write};
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use flatshard_kernels::{Result, ensure};
use memmap2::Mmap;

use super::batch::MicroBatch;
use super::tokens::{self, Tokens};
use crate::files::IoContext;

/// Set in a stored token that counts in the loss.
pub(super) const COUNTS: u32 = 1 << 31;

/// Where a sample's tokens are.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Entry {
    pub start: u64,
    pub length: u64,
    /// The place, within the sample, of the first token that counts; `u64::MAX` if none does.
    pub first_counted: u64,
}

impl Entry {
    /// How many places of a row it takes: none if no token that counts would be left of it.
    fn places(self, seq_length: usize) -> usize {
        if self.first_counted > seq_length as u64 { 0 } else { seq_length.min(self.length as usize - 1) }
    }
}

#[derive(Debug)]
pub(super) struct Samples {
    pub tokens: Tokens,
    index: Mmap,
}

impl Samples {
    pub fn new(tokens: Tokens, index: Mmap) -> Result<Self> {
        let end = |entries: &[Entry]| entries.last().map_or(0, |last| last.start.saturating_add(last.length));
        let whole = bytemuck::try_cast_slice(&index).is_ok_and(|entries| end(entries) == tokens.len() as u64);
        ensure!(whole, "this cached data is damaged; delete the folder");
        Ok(Self { tokens, index })
    }

    pub fn entries(&self) -> &[Entry] {
        bytemuck::cast_slice(&self.index)
    }

    /// Lays the samples out in rows of `seq_length`: one a row, or, with `pack`, as many as fit in their order.
    pub fn into_rows(self, seq_length: usize, pack: bool) -> Result<Rows> {
        // On disk, so that memory does not grow with the data.
        let scratch = Path::new("a temporary file");
        let mut starts = BufWriter::new(tempfile::tempfile().to("create", scratch)?);
        let (mut free, mut cut, mut cut_off, mut uncounted) = (0, 0, 0, 0);
        for (number, entry) in self.entries().iter().enumerate() {
            let places = entry.places(seq_length);
            match places {
                0 if entry.first_counted == u64::MAX => uncounted += 1,
                0 => cut_off += 1,
                _ => cut += usize::from(entry.length > seq_length as u64 + 1),
            }
            if places > free {
                starts.write_all(&number.to_ne_bytes()).to("write", scratch)?;
                free = seq_length;
            }
            free = if pack { free - places } else { 0 };
        }
        starts.flush().to("write", scratch)?;

        let (name, total) = (self.tokens.name.display(), self.entries().len());
        let remedy = format!("raise --seq-length above {seq_length}");
        ensure!(
            uncounted < total,
            "{name}: no token counts in the loss, as no chat has a message with the role \"assistant\""
        );
        ensure!(
            uncounted + cut_off < total,
            "{name}: no token counts in the loss, as every reply starts too late; {remedy}"
        );
        if cut + cut_off > 0 {
            let long = cut + cut_off;
            tracing::info!(
                "{name}: {long} of {total} samples are cut short, and {cut_off} of those lose their whole reply and are left out; {remedy} to keep more"
            );
        }
        if uncounted > 0 {
            tracing::info!("{name}: {uncounted} of {total} samples have no assistant turn and are left out");
        }
        Ok(Rows { starts: tokens::map(starts.get_ref(), scratch)?, samples: self })
    }
}

#[derive(Debug)]
pub(super) struct Rows {
    pub samples: Samples,
    /// Each row's first sample.
    starts: Mmap,
}

impl Rows {
    pub fn starts(&self) -> &[usize] {
        bytemuck::cast_slice(&self.starts)
    }

    pub fn read(&self, row: usize, vocab_size: usize, batch: &mut MicroBatch) -> Result<()> {
        let (entries, tokens) = (self.samples.entries(), &self.samples.tokens);
        let end = self.starts().get(row + 1).map_or(entries.len(), |&next| next);
        for entry in &entries[self.starts()[row]..end] {
            let (start, places) = (entry.start as usize, entry.places(batch.seq_length));
            if places > 0 {
                let range = start..start + places + 1;
                batch.push(tokens.stored(range.clone()).zip(range).map(|(stored, index)| {
                    let counts = stored & i64::from(COUNTS) != 0;
                    Ok((tokens.checked(stored & i64::from(!COUNTS), index, vocab_size)?, counts))
                }))?;
            }
        }
        batch.pad_row();
        Ok(())
    }
}
