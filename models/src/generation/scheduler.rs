//! Continuous batching: which samples are in each pass. One that ends makes room for one that waits.
//!
//! All of a prompt but its last token is a **prefix**, which goes into the cache once for all its samples. Each sample
//! starts with that last token, in rows of its own, and has room there for all that it may write. So none is ever evicted.
//!
//! Nothing here depends on timing, so ranks that work on the same samples make the same passes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;

use flatshard_kernels::ops::IGNORED;
use flatshard_kernels::{Error, ErrorKind, Result};
use flatshard_layers::internal::{Decoder, NextToken, TokenRun, mix};

use super::cache::FreeRows;
use super::{Completion, Prompt, Sampling};

struct Sample {
    /// Among the samples of all prompts.
    index: usize,
    key: u64,
    /// The prompt, and the new tokens.
    text: Vec<u32>,
    log_probabilities: Vec<f32>,
    /// Samples with equal numbers share their prefix.
    prefix: usize,
}

struct Running {
    sample: Sample,
    /// Where the text that the model sees begins.
    start: usize,
    own: Range<usize>,
}

struct Prefix {
    tokens: Vec<u32>,
    rows: Range<usize>,
    /// How many of its tokens are in the cache.
    cached: usize,
}

pub(super) struct Scheduler<'a> {
    decoder: &'a Decoder,
    sampling: &'a Sampling,
    prompts: &'a [Prompt<'a>],
    /// The indices of the samples that have not begun.
    new: Range<usize>,
    /// Those that have, and wait for room. They go first.
    waiting: VecDeque<Sample>,
    running: Vec<Running>,
    prefixes: BTreeMap<usize, Prefix>,
    free: FreeRows,
}

impl<'a> Scheduler<'a> {
    /// For some of the samples of `prompts`, each of which must fit the cache alone.
    pub fn new(decoder: &'a Decoder, sampling: &'a Sampling, prompts: &'a [Prompt<'a>], samples: Range<usize>) -> Self {
        let mut scheduler = Self {
            decoder,
            sampling,
            prompts,
            new: samples,
            waiting: VecDeque::new(),
            running: Vec::new(),
            prefixes: BTreeMap::new(),
            free: FreeRows::new(decoder.room().cached_tokens),
        };
        scheduler.start_waiting_samples();
        scheduler
    }

    pub fn is_done(&self) -> bool {
        self.running.is_empty()
    }

    /// The samples whose prefix is in the cache, and as much of the other prefixes as the pass has room for.
    pub fn next_pass(&self) -> (Vec<NextToken<'_>>, Vec<TokenRun<'_>>) {
        let samples = Vec::from_iter(
            self.running.iter().filter(|running| self.is_ready(running)).map(|running| self.next_token(running)),
        );
        let part = |(id, tokens): (usize, usize)| {
            let prefix = &self.prefixes[&id];
            TokenRun {
                tokens: &prefix.tokens[prefix.cached..][..tokens],
                position: prefix.cached,
                length: prefix.tokens.len() + 1,
                shared: [0, 0],
                own_start: prefix.rows.start,
            }
        };
        let prompts = self.prefill(samples.len()).into_iter().map(part).collect();
        (samples, prompts)
    }

    /// Takes what that pass has drawn. A sample goes on only if `on_token` returns true. Returns those that have ended.
    pub fn advance(
        &mut self,
        drawn: &[(u32, f32)],
        on_token: &mut dyn FnMut(usize, u32) -> bool,
    ) -> Result<Vec<(usize, Completion)>> {
        if drawn.iter().any(|&(token, _)| token == IGNORED) {
            let message = "the model's output is not finite; its training diverged, or it needs fp32";
            return Err(Error::new(ErrorKind::NonFinite, message));
        }
        let prefilled = self.prefill(drawn.len());
        let mut drawn = drawn.iter();
        let mut ended = Vec::new();
        let were_running = self.running.len();
        for mut running in std::mem::take(&mut self.running) {
            let Some(&(token, log_probability)) = self.is_ready(&running).then(|| drawn.next()).flatten() else {
                self.running.push(running);
                continue;
            };
            let sample = &mut running.sample;
            sample.text.push(token);
            sample.log_probabilities.push(log_probability);
            let has_stopped = self.sampling.stop_tokens.contains(&token);
            let is_wanted = on_token(sample.index, token);
            let is_full = !self.sampling.slides && sample.text.len() > self.decoder.options().seq_length();
            let has_ended =
                has_stopped || !is_wanted || is_full || sample.log_probabilities.len() == self.sampling.max_new_tokens;
            let needed_rows = sample.text.len() - running.start - self.prefixes[&sample.prefix].tokens.len();
            if !has_ended && needed_rows <= running.own.len() {
                self.running.push(running);
                continue;
            }
            self.free.give_back(running.own);
            let Sample { index, mut text, log_probabilities, .. } = running.sample;
            if has_ended {
                let tokens = text.split_off(text.len() - log_probabilities.len());
                ended.push((index, Completion { tokens, log_probabilities, has_stopped }));
            } else {
                // What the cache holds of it is void, so all its text becomes a prefix of its own.
                let prefix = self.prompts.len() + index;
                self.drop_prefix(prefix);
                self.waiting.push_back(Sample { index, key: running.sample.key, text, log_probabilities, prefix });
            }
        }
        for (id, tokens) in prefilled {
            self.prefixes.entry(id).and_modify(|prefix| prefix.cached += tokens);
        }
        if self.running.len() < were_running {
            self.start_waiting_samples();
        }
        Ok(ended)
    }

    fn is_ready(&self, running: &Running) -> bool {
        let prefix = &self.prefixes[&running.sample.prefix];
        prefix.cached == prefix.tokens.len()
    }

    fn next_token<'s>(&'s self, Running { sample, start, own }: &'s Running) -> NextToken<'s> {
        let context = &sample.text[*start..];
        let position = context.len() - 1;
        let shared = &self.prefixes[&sample.prefix].rows;
        let new_tokens = sample.log_probabilities.len();
        NextToken {
            run: TokenRun {
                tokens: &context[position..],
                position,
                length: context.len(),
                shared: [shared.start, shared.len()],
                own_start: own.start,
            },
            key: mix(sample.key, new_tokens as u64),
            penalised: self.sampling.penalised(context),
            banned: self.sampling.banned(context, new_tokens),
        }
    }

    /// How many tokens of which prefixes fit into a pass beside so many samples.
    fn prefill(&self, samples: usize) -> Vec<(usize, usize)> {
        let mut room = self.decoder.options().tokens() - samples;
        let mut parts = Vec::new();
        for (&id, prefix) in &self.prefixes {
            let tokens = (prefix.tokens.len() - prefix.cached).min(room);
            room -= tokens;
            if tokens > 0 {
                parts.push((id, tokens));
            }
        }
        parts
    }

    fn start_waiting_samples(&mut self) {
        // A prefix is kept for the next sample of its group, unless it might be what leaves that one no room.
        let next =
            self.waiting.front().map_or(self.new.start / self.sampling.num_return_sequences, |sample| sample.prefix);
        self.drop_unused_prefixes(Some(next));
        while self.running.len() < self.decoder.room().samples {
            let Some(sample) = self.waiting.pop_front().or_else(|| self.new_sample()) else { return };
            let Err(sample) = self.start(sample) else { continue };
            self.waiting.push_front(sample);
            let held = self.prefixes.len();
            self.drop_unused_prefixes(None);
            if self.prefixes.len() == held {
                return;
            }
        }
    }

    fn new_sample(&mut self) -> Option<Sample> {
        let index = self.new.next()?;
        let group = self.sampling.num_return_sequences;
        let prompt = self.prompts[index / group];
        let key = mix(mix(self.sampling.seed, prompt.id), (index % group) as u64);
        Some(Sample { index, key, text: prompt.tokens.to_vec(), log_probabilities: Vec::new(), prefix: index / group })
    }

    /// Gives it back if the cache has no room.
    fn start(&mut self, sample: Sample) -> Result<(), Sample> {
        let seq_length = self.decoder.options().seq_length();
        let start = sample.text.len().saturating_sub(seq_length);
        let length = sample.text.len() - start;
        let limit =
            self.decoder.lengths_that_void_the_cache().filter(|&limit| limit >= length).fold(seq_length, usize::min);
        let own_rows = (limit + 1 - length).min(self.sampling.max_new_tokens - sample.log_probabilities.len());
        let Some(own) = self.free.take(own_rows) else { return Err(sample) };
        if !self.prefixes.contains_key(&sample.prefix) {
            let Some(rows) = (if length > 1 { self.free.take(length - 1) } else { Some(0..0) }) else {
                self.free.give_back(own);
                return Err(sample);
            };
            let tokens = sample.text[start..sample.text.len() - 1].to_vec();
            self.prefixes.insert(sample.prefix, Prefix { tokens, rows, cached: 0 });
        }
        self.running.push(Running { sample, start, own });
        Ok(())
    }

    fn drop_unused_prefixes(&mut self, except: Option<usize>) {
        let mut unused = BTreeSet::from_iter(self.prefixes.keys().copied());
        for used in self.running.iter().map(|running| running.sample.prefix).chain(except) {
            unused.remove(&used);
        }
        for id in unused {
            self.drop_prefix(id);
        }
    }

    fn drop_prefix(&mut self, id: usize) {
        if let Some(prefix) = self.prefixes.remove(&id) {
            self.free.give_back(prefix.rows);
        }
    }
}
