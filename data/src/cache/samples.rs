//! Chats and completions: samples with their own bounds, in which only some tokens count.

use flatshard_base::{Result, ensure};

use super::index::{Entry, Table};
use crate::batch::MicroBatchData;
use crate::formats::tokens::Tokens;

/// Set in a stored token that counts in the loss.
pub(crate) const COUNTS: u32 = 1 << 31;

#[derive(Debug)]
pub(crate) struct Samples {
    pub tokens: Tokens,
    pub entries: Table<Entry>,
}

impl Samples {
    /// Says how many samples are cut short or left out after `limit` places, and refuses if none is left.
    pub fn report_losses(&self, limit: u64) -> Result<()> {
        let mut cut = 0;
        let mut cut_off = 0;
        let mut uncounted = 0;
        for entry in self.entries.iter() {
            match entry.places(limit) {
                0 if entry.first_counted == u64::MAX => uncounted += 1,
                0 => cut_off += 1,
                places => cut += usize::from(places + 1 < entry.length),
            }
        }

        let name = self.tokens.name.display();
        let total = self.entries.len();
        let remedy = "raise --seq-length, or leave it out of a new run";
        ensure!(
            uncounted < total,
            "{name}: no token counts in the loss, as no chat has a message of the role \"assistant\" that is to be trained on"
        );
        ensure!(
            uncounted + cut_off < total,
            "{name}: no token counts in the loss, as every reply starts after {limit} tokens; {remedy}"
        );
        if cut + cut_off > 0 {
            let long = cut + cut_off;
            tracing::info!(
                "{name}: {long} of {total} samples are cut short, and {cut_off} of those lose their whole reply and are left out; to keep more, {remedy}"
            );
        }
        if uncounted > 0 {
            tracing::info!(
                "{name}: {uncounted} of {total} samples have no reply, or only ones that are marked as unwanted, and are left out"
            );
        }
        Ok(())
    }

    /// Reads the samples among the first `tokens`, as a step would.
    pub fn check_first(&self, tokens: u64, limit: u64, vocab_size: usize) -> Result<()> {
        let first = (0..).zip(self.entries.iter()).take_while(|(_, entry)| entry.start < tokens);
        let mut used = first.filter(|(_, entry)| entry.places(limit) > 0);
        used.try_for_each(|(number, _)| self.read(number, limit, vocab_size, &mut MicroBatchData::default()))
    }

    /// Appends sample `number`. One that is cut after `limit` places gets no end token, so it teaches no stop.
    pub fn read(&self, number: u64, limit: u64, vocab_size: usize, batch: &mut MicroBatchData) -> Result<()> {
        let entry = &self.entries[number as usize];
        let range = entry.start..entry.start + entry.places(limit) + 1;
        let tokens = self.tokens.stored(range)?.into_iter().zip(0..).map(|(stored, index)| {
            let counts = stored & i64::from(COUNTS) != 0;
            let id = self.tokens.checked(stored & i64::from(!COUNTS), index, vocab_size);
            Ok((id.map_err(|error| error.context(format_args!("in the record on line {}", entry.id.line)))?, counts))
        });
        batch.push(&tokens.collect::<Result<Vec<_>>>()?);
        Ok(())
    }
}
