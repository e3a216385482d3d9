//! Rotary position embeddings.

mod config;

use flatshard_kernels::ops::{self, Positions};
use flatshard_kernels::{Result, Stream, View};

pub use self::config::{RopeConfig, RopeScaling};
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, F32, U32};
use crate::context::Context;

/// Turns the heads of queries and keys by their tokens' positions.
#[derive(Clone, Copy, Debug)]
pub struct Rope {
    /// `[positions, rotary_dim]`: cosines, then sines.
    table: Buffer,
    long: Option<LongSamples>,
}

/// LongRoPE turns a whole sample by other angles once it is long enough. Transformers decides that for a batch. Here each
/// sample decides alone, as in a batch of one, so that the loss does not depend on how samples are batched.
#[derive(Clone, Copy, Debug)]
struct LongSamples {
    /// The table has this many rows for short samples, and then those for long ones.
    short_length: usize,
    /// `[tokens, 1]`: each token's row of the table.
    rows: Buffer,
}

impl Rope {
    /// Turns `x` in place.
    pub fn forward(self, stream: &Stream, cx: Context, x: View, head_dim: usize) -> Result<()> {
        ops::rope(stream, x, head_dim, cx.buffers.whole(self.table)?, self.positions(cx)?)
    }

    /// Turns `dy` into `dx`, in place.
    pub fn backward(self, stream: &Stream, cx: Context, dy: View, head_dim: usize) -> Result<()> {
        ops::rope_backward(stream, dy, head_dim, cx.buffers.whole(self.table)?, self.positions(cx)?)
    }

    fn positions(self, cx: Context<'_>) -> Result<Positions<'_>> {
        Ok(match self.long {
            Some(long) => Positions::PerToken(cx.view(long.rows)?),
            None if cx.batch.positions().is_some() => Positions::PerToken(cx.view(cx.inputs.positions)?),
            None => Positions::Sequences(cx.batch.seq_length),
        })
    }
}

/// A model's different [`Rope`]s. Layers with equal settings share a table.
#[derive(Debug, Default)]
pub struct Ropes(Vec<(RopeConfig, Rope)>);

impl Ropes {
    /// The one with these settings.
    pub fn declare(&mut self, builder: &mut Builder, config: &RopeConfig) -> Rope {
        if let Some(&(_, rope)) = self.0.iter().find(|(known, _)| known == config) {
            return rope;
        }
        let name = format!("rope {}", self.0.len());
        let settings = builder.settings;
        let long = config.short_length().filter(|&length| length < settings.seq_length).map(|short_length| {
            LongSamples { short_length, rows: builder.scratch_of(&format!("{name} rows"), U32, settings.tokens(), 1) }
        });
        let rows = settings.seq_length + long.map_or(0, |long| long.short_length);
        let rope = Rope { table: builder.scratch_of(&format!("{name} table"), F32, rows, config.rotary_dim), long };
        self.0.push((config.clone(), rope));
        rope
    }

    /// Fills the tables, once.
    pub fn initialise(&self, stream: &Stream, buffers: &Buffers) -> Result<()> {
        for (config, rope) in &self.0 {
            let short_rows = rope.long.map_or(rope.table.rows, |long| long.short_length);
            let mut table = config.table(short_rows, false);
            table.extend(config.table(rope.table.rows - short_rows, true));
            stream.write(buffers.whole(rope.table)?, &table)?;
        }
        Ok(())
    }

    /// At the start of each micro-batch.
    pub fn begin(&self, stream: &Stream, cx: Context) -> Result<()> {
        for long in self.0.iter().filter_map(|(_, rope)| rope.long) {
            let short_length = long.short_length as u32;
            let mut rows = cx.batch.positions().map_or_else(|| cx.batch.columns().collect(), <[u32]>::to_vec);
            for sample in cx.batch.samples() {
                let rows = &mut rows[sample];
                if rows.iter().any(|&position| position >= short_length) {
                    rows.iter_mut().for_each(|row| *row += short_length);
                }
            }
            stream.write(cx.view(long.rows)?, &rows)?;
        }
        Ok(())
    }
}
