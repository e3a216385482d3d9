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
    pub details: Details,
}

/// What else there is of each sample, by the kind of its record.
#[derive(Debug)]
pub(crate) enum Details {
    Text,
    /// The chosen side, and the rejected one.
    Pairs(Table<[Entry; 2]>),
    /// Each one's JSON, and where that ends.
    Prompts(Table<u8>, Table<u64>),
}

impl Samples {
    /// The sequences of sample `number`: itself, or the sides of a pair.
    pub fn sequences(&self, number: u64) -> &[Entry] {
        match &self.details {
            Details::Pairs(sides) => &sides[number as usize],
            _ => std::slice::from_ref(&self.entries[number as usize]),
        }
    }

    /// How many places it takes if each sequence is cut after `limit`: none if one would lose all that counts.
    pub fn places(&self, number: u64, limit: u64) -> u64 {
        let places = self.sequences(number).iter().map(|entry| entry.places(limit));
        if places.clone().any(|places| places == 0) { 0 } else { places.sum() }
    }

    /// The [`PromptRecord::json`](crate::PromptRecord::json) of a prompt.
    pub fn json(&self, number: u64) -> Option<&[u8]> {
        let Details::Prompts(all, ends) = &self.details else { return None };
        let start = (number as usize).checked_sub(1).map_or(0, |before| ends[before]);
        all.get(start as usize..ends[number as usize] as usize)
    }

    /// Says how many samples are cut short or left out after `limit` places, and refuses if none is left.
    pub fn report_losses(&self, limit: u64) -> Result<()> {
        let mut cut = 0;
        let mut cut_off = 0;
        let mut uncounted = 0;
        for number in 0..self.entries.len() as u64 {
            match self.places(number, limit) {
                0 if self.places(number, u64::MAX) == 0 => uncounted += 1,
                0 => cut_off += 1,
                places => cut += usize::from(places < self.places(number, u64::MAX)),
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

    /// Says how many pairs have the same tokens on both sides, once those are cut after `limit` places.
    pub fn report_equal_pairs(&self, limit: u64) -> Result<()> {
        let equal = self.count_equal_pairs(limit)?;
        if equal > 0 {
            tracing::info!(
                "{}: {equal} of {} pairs have the same tokens on both sides, and so teach nothing",
                self.tokens.name.display(),
                self.entries.len()
            );
        }
        Ok(())
    }

    fn count_equal_pairs(&self, limit: u64) -> Result<usize> {
        let Details::Pairs(pairs) = &self.details else { return Ok(0) };
        let stored = |side: &Entry| self.tokens.stored_bytes(side.tokens(limit));
        let mut equal = 0;
        for [chosen, rejected] in pairs.iter() {
            let places = chosen.places(limit);
            // Most pairs differ in length, and then their tokens are not read.
            if places > 0 && places == rejected.places(limit) && stored(chosen)? == stored(rejected)? {
                equal += 1;
            }
        }
        Ok(equal)
    }

    /// Reads the samples among the first `tokens`, as a step would.
    pub fn check_first(&self, tokens: u64, limit: u64, vocab_size: usize) -> Result<()> {
        let first = (0..).zip(self.entries.iter()).take_while(|(_, entry)| entry.start < tokens);
        let mut used = first.filter(|&(number, _)| self.places(number, limit) > 0);
        used.try_for_each(|(number, _)| self.read(number, limit, vocab_size, &mut MicroBatchData::default()))
    }

    /// Appends sample `number`. One that is cut after `limit` places gets no end token, so it teaches no stop.
    pub fn read(&self, number: u64, limit: u64, vocab_size: usize, batch: &mut MicroBatchData) -> Result<()> {
        self.sequences(number).iter().try_for_each(|entry| self.read_sequence(entry, limit, vocab_size, batch))
    }

    fn read_sequence(&self, entry: &Entry, limit: u64, vocab_size: usize, batch: &mut MicroBatchData) -> Result<()> {
        let is_prompt = matches!(self.details, Details::Prompts(..));
        let mut tokens = Vec::new();
        for (index, stored) in (0..).zip(self.tokens.stored(entry.tokens(limit))?) {
            let id = self.tokens.checked(stored & i64::from(!COUNTS), index, vocab_size);
            let id = id.map_err(|error| error.context(format_args!("in the record on line {}", entry.id.line)))?;
            let counts = stored & i64::from(COUNTS) != 0 && !is_prompt;
            tokens.push((id, counts));
        }
        batch.push(&tokens);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use crate::cache::Cache;
    use crate::formats::data_file::{DataFile, Format};
    use crate::formats::fields::RecordKind;
    use crate::hashes::Hasher;
    use crate::model::ModelSource;
    use crate::settings::DataSettings;

    #[test]
    fn pairs_are_equal_as_they_are_written_or_once_they_are_cut() {
        let folder = tempfile::tempdir().unwrap();
        let file = DataFile { path: folder.path().join("pairs.csv"), format: Format::Table };
        std::fs::write(&file.path, "prompt,chosen,rejected\nq,same,same\nq,abcx,abcy\nq,yes,no\n").unwrap();
        let hashed = Hasher::alone(folder.path().to_owned()).hash(std::slice::from_ref(&file.path)).unwrap();
        let model = ModelSource::builtin().files;
        let cache =
            Cache::new(folder.path().to_owned(), &model, &DataSettings::default(), RecordKind::Pairs, || Ok(()));
        let samples = cache.open(&file.path, &[(&file, &hashed[0])]).unwrap().samples;
        assert_eq!([u64::MAX, 4, 3].map(|limit| samples.count_equal_pairs(limit).unwrap()), [1, 1, 2]);
    }
}
