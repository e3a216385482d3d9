//! How a micro-batch's tokens form sequences and samples, and which are padding.

use std::ops::Range;

use flatshard_fsdp::DeviceMesh;
use flatshard_kernels::ops::TokenSpan;
use flatshard_kernels::{Result, ensure};

use crate::context::Extent;
use crate::options::ModelOptions;

/// Sequences of equal length, one after the other.
#[derive(Clone, Copy, Debug, Default, Hash)]
pub(crate) struct Layout<'a> {
    pub sequences: usize,
    pub seq_length: usize,
    /// Each token's place within its sample.
    pub places: Option<&'a [u32]>,
    pub position_ids: Option<&'a [u32]>,
    pub attention_mask: Option<&'a [bool]>,
    pub sample_ids: Option<&'a [u64]>,
    pub skips_adapters: bool,
}

/// Cuts a span into short ones, since attention launches as many blocks for each as the longest needs.
pub(crate) fn cut_span(span: TokenSpan) -> impl Iterator<Item = TokenSpan> {
    const MOST_TOKENS: u32 = 64;
    (0..span.tokens).step_by(MOST_TOKENS as usize).map(move |first| TokenSpan {
        row: span.row + first,
        tokens: MOST_TOKENS.min(span.tokens - first),
        position: span.position + first,
        ..span
    })
}

impl Layout<'_> {
    pub fn tokens(&self) -> usize {
        self.sequences * self.seq_length
    }

    pub fn extent(&self, is_training: bool, mesh: DeviceMesh) -> Extent {
        Extent {
            sequences: self.sequences,
            seq_length: self.seq_length,
            samples: self.sample_count(),
            is_divided: self.places.is_some() || self.attention_mask.is_some_and(|mask| mask.contains(&false)),
            has_positions: self.position_ids.or(self.places).is_some(),
            is_training,
            adapts: !self.skips_adapters,
            spans: None,
            mesh,
        }
    }

    fn sample_count(&self) -> usize {
        self.places.map_or(self.sequences, |places| places.iter().filter(|&&place| place == 0).count())
    }

    /// Each token's position id.
    pub fn positions(&self) -> Vec<u32> {
        let columns = || (0..self.seq_length as u32).cycle().take(self.tokens()).collect();
        self.position_ids.or(self.places).map_or_else(columns, <[u32]>::to_vec)
    }

    /// The tokens of each sample, with its padding.
    pub fn padded_samples(&self) -> Vec<Range<usize>> {
        self.split(|token| self.starts_sample(token))
    }

    /// The tokens of each sample, without its padding.
    pub fn samples(&self) -> Vec<Range<usize>> {
        let without_padding = |padded: Range<usize>| {
            let start = padded.clone().find(|&token| self.is_real(token)).unwrap_or(padded.end);
            let end = padded.clone().rfind(|&token| self.is_real(token)).map_or(padded.end, |last| last + 1);
            start..end
        };
        self.padded_samples().into_iter().map(without_padding).collect()
    }

    /// The tokens that attend to each other. A stretch of padding attends to itself, so that its rows stay finite.
    pub fn attention_spans(&self) -> Vec<Range<usize>> {
        self.split(|token| self.starts_sample(token) || self.is_real(token) != self.is_real(token - 1))
    }

    /// The same, as cached attention takes them.
    pub fn token_spans(&self) -> Vec<TokenSpan> {
        let of_sample = |rows: Range<usize>| {
            cut_span(TokenSpan { row: rows.start as u32, tokens: rows.len() as u32, ..TokenSpan::default() })
        };
        self.attention_spans().into_iter().flat_map(of_sample).collect()
    }

    pub fn is_real(&self, token: usize) -> bool {
        self.attention_mask.is_none_or(|mask| mask[token])
    }

    fn starts_sample(&self, token: usize) -> bool {
        match self.places {
            Some(places) => places[token] == 0,
            None => token.is_multiple_of(self.seq_length),
        }
    }

    fn split(&self, is_start: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
        let count = self.tokens();
        let edges: Vec<usize> = (0..count).filter(|&token| is_start(token)).chain([count]).collect();
        edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    pub fn check(&self, options: &ModelOptions) -> Result<()> {
        self.check_size(options)?;
        let count = self.tokens();
        let counts_up = |row: &[u32]| row[0] == 0 && row.windows(2).all(|pair| pair[1] == 0 || pair[1] == pair[0] + 1);
        ensure!(
            self.places.is_none_or(|places| places.len() == count && places.chunks(self.seq_length).all(counts_up)),
            "there must be one position for each token, counting up from 0 in each sequence and each sample"
        );
        if let Some(positions) = self.position_ids.or(self.places) {
            ensure!(positions.len() == count, "the batch has {count} tokens and {} position ids", positions.len());
            let last = positions.iter().max().map_or(0, |&last| last as usize);
            let longest = options.seq_length;
            ensure!(last < longest, "position {last} is past the length of {longest} that the model was declared for");
        }
        if let Some(mask) = self.attention_mask {
            ensure!(mask.len() == count, "the batch has {count} tokens, and its attention mask {}", mask.len());
            ensure!(
                self.samples().into_iter().all(|sample| !mask[sample].contains(&false)),
                "the attention mask hides tokens in the middle of a sample; pad only at its ends, or pack the batch"
            );
        }
        if let Some(ids) = self.sample_ids {
            let samples = self.sample_count();
            ensure!(ids.len() == samples, "the batch has {samples} samples and {} sample ids", ids.len());
        }
        Ok(())
    }

    fn check_size(&self, options: &ModelOptions) -> Result<()> {
        let &Self { sequences, seq_length, .. } = self;
        ensure!(sequences > 0 && seq_length > 0, "a batch of {sequences} x {seq_length} tokens is empty; leave it out");
        let fits_as_rows = seq_length <= options.seq_length && sequences <= options.sequences;
        let fits_end_to_end = self.places.is_some() && sequences == 1 && seq_length <= options.tokens();
        ensure!(
            fits_as_rows || fits_end_to_end,
            "a batch of {sequences} x {seq_length} tokens exceeds the {} x {} that the model was declared for",
            options.sequences,
            options.seq_length
        );
        Ok(())
    }
}
