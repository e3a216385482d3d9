//! Chats and completions: samples with their own bounds, in which only some tokens count.

use flatshard_kernels::{Result, ensure};

use super::batch::MicroBatch;
use super::index::{Entry, Table};
use super::tokens::Tokens;

/// Set in a stored token that counts in the loss.
pub(super) const COUNTS: u32 = 1 << 31;

#[derive(Debug)]
pub(super) struct Samples {
    pub tokens: Tokens,
    pub entries: Table<Entry>,
}

impl Samples {
    /// Says how many samples are cut short or left out at this length, and refuses if none is left.
    pub fn report_losses(&self, seq_length: usize) -> Result<()> {
        let mut cut = 0;
        let mut cut_off = 0;
        let mut uncounted = 0;
        for entry in self.entries.iter() {
            match entry.places(seq_length) {
                0 if entry.first_counted == u64::MAX => uncounted += 1,
                0 => cut_off += 1,
                _ => cut += usize::from(entry.length > seq_length as u64 + 1),
            }
        }

        let name = self.tokens.name.display();
        let total = self.entries.len();
        let remedy = format!("raise --seq-length above {seq_length}");
        ensure!(
            uncounted < total,
            "{name}: no token counts in the loss, as no chat has a message of the role \"assistant\" that is to be trained on"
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
            tracing::info!("{name}: {uncounted} of {total} samples have no reply to train on and are left out");
        }
        Ok(())
    }

    /// Appends sample `number` to the batch's last row.
    pub fn read(&self, number: u64, vocab_size: usize, batch: &mut MicroBatch) -> Result<()> {
        let entry = &self.entries[number as usize];
        let range = entry.start..entry.start + entry.places(batch.seq_length) + 1;
        batch.push(self.tokens.stored(range.clone())?.into_iter().zip(range).map(|(stored, index)| {
            let counts = stored & i64::from(COUNTS) != 0;
            Ok((self.tokens.checked(stored & i64::from(!COUNTS), index, vocab_size)?, counts))
        }))
    }
}
