//! The rows of a micro-batch that are padding. Nothing that lies in them may reach a loss or a gradient.

use std::ops::Range;

use flatshard_kernels::{Result, Stream, View, ops};

use super::layout::Layout;
use crate::context::Context;
use crate::handles::Rows;

#[derive(Clone, Debug, Default)]
pub(crate) struct Padding {
    tokens: Vec<Range<usize>>,
    /// Those that have no real token.
    samples: Vec<Range<usize>>,
}

impl Padding {
    /// The batch's own, and the rows that even out the ranks' parts.
    pub fn of(layout: &Layout, cx: Context) -> Self {
        let mut padding = Self::default();
        if let Some(mask) = layout.attention_mask {
            let has_tokens = Vec::from_iter(layout.samples().iter().map(|sample| !sample.is_empty()));
            padding = Self { tokens: runs_of_false(mask), samples: runs_of_false(&has_tokens) };
        }
        for (runs, rows) in [(&mut padding.tokens, Rows::Tokens), (&mut padding.samples, Rows::Samples)] {
            let added = cx.rows(rows)..cx.padded_rows(rows);
            if !added.is_empty() {
                runs.push(added);
            }
        }
        padding
    }

    pub fn rows(&self, rows: Rows) -> &[Range<usize>] {
        match rows {
            Rows::Tokens => &self.tokens,
            Rows::Samples => &self.samples,
        }
    }

    /// How many of the micro-batch's rows are real and `count`.
    pub fn count_real(&self, cx: Context, rows: Rows, counts: impl Fn(usize) -> bool) -> usize {
        let all = cx.rows(rows);
        let padded = self.rows(rows).iter().cloned().flatten().filter(|&row| row < all && counts(row)).count();
        (0..all).filter(|&row| counts(row)).count() - padded
    }

    /// Zeroes the padding in `view`, whose first row is the micro-batch's row `first`.
    pub fn zero(&self, stream: &Stream, rows: Rows, view: View, first: usize) -> Result<()> {
        for padded in self.rows(rows) {
            let [start, end] = [padded.start, padded.end].map(|row| row.saturating_sub(first).min(view.rows()));
            if start < end {
                ops::fill(stream, view.slice_rows(start..end)?, 0.0)?;
            }
        }
        Ok(())
    }
}

fn runs_of_false(flags: &[bool]) -> Vec<Range<usize>> {
    let mut runs = Vec::new();
    let mut start = 0;
    for run in flags.chunk_by(|a, b| a == b) {
        if !run[0] {
            runs.push(start..start + run.len());
        }
        start += run.len();
    }
    runs
}
