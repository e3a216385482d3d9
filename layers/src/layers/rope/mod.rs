//! Rotary position embeddings.

mod config;

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::ops::{self, Positions};
use flatshard_kernels::{Result, Stream, View};

pub use self::config::{RopeConfig, RopeScaling};
use super::elementwise::copy_unless_same;
use super::operation::{Backward, Forward, Needs, Operation};
use crate::batch::Layout;
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, F32, U32};
use crate::context::Context;
use crate::parallel::Scope;

/// Turns the heads of queries and keys by their tokens' positions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rope {
    head_dim: usize,
    scope: Scope,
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
    pub fn turn(self, stream: &Stream, cx: Context, x: View) -> Result<()> {
        ops::rope(stream, x, self.head_dim, cx.buffers.whole(self.table)?, self.positions(cx)?)
    }

    /// Turns `dy` into `dx`, in place.
    pub fn turn_back(self, stream: &Stream, cx: Context, dy: View) -> Result<()> {
        ops::rope_backward(stream, dy, self.head_dim, cx.buffers.whole(self.table)?, self.positions(cx)?)
    }

    /// The norm, followed by this rotation.
    pub fn after<'a>(self, cx: Context<'a>, norm: ops::Norm<'a>) -> Result<ops::Norm<'a>> {
        Ok(norm.then_rope(self.head_dim, cx.buffers.whole(self.table)?, self.positions(cx)?))
    }

    fn positions(self, cx: Context<'_>) -> Result<Positions<'_>> {
        Ok(match self.long {
            Some(long) => Positions::PerToken(cx.part(long.rows, self.scope)?),
            None if cx.extent.has_positions || (self.scope != Scope::Whole && cx.model_parallel_size() > 1) => {
                Positions::PerToken(cx.part(cx.layout.positions, self.scope)?)
            }
            None => Positions::Sequences(cx.seq_length()),
        })
    }
}

impl Operation for Rope {
    fn needs(&self) -> Needs {
        Needs { works_in_place: true, ..Needs::default() }
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        unit.stream().copy(io.x[0], io.y)?;
        self.turn(unit.stream(), cx, io.y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        copy_unless_same(unit.stream(), io.dy, io.dx[0])?;
        self.turn_back(unit.stream(), cx, io.dx[0])
    }
}

/// A model's different [`Rope`]s. Layers with equal settings share a table.
#[derive(Debug, Default)]
pub(crate) struct Ropes(Vec<(RopeConfig, Rope)>);

impl Ropes {
    /// The one with these settings.
    pub fn declare(&mut self, builder: &mut Builder, config: &RopeConfig, head_dim: usize) -> Rope {
        if let Some(&(_, rope)) = self.0.iter().find(|(known, _)| known == config) {
            return Rope { head_dim, scope: builder.scope, ..rope };
        }
        let name = format!("rope table {}", self.0.len());
        let seq_length = builder.options.seq_length;
        let long = config.short_length().filter(|&length| length < seq_length).map(|short_length| LongSamples {
            short_length,
            rows: builder.in_scope(Scope::Whole, |builder| builder.unshared("rope rows", U32, 1)),
        });
        let rows = seq_length + long.map_or(0, |long| long.short_length);
        let table = builder.scratch_of(&name, F32, rows, config.rotary_dim);
        let rope = Rope { head_dim, scope: builder.scope, table: builder.lasting(table), long };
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
    pub fn begin(&self, stream: &Stream, cx: Context, layout: &Layout) -> Result<()> {
        if self.short_lengths().next().is_none() {
            return Ok(());
        }
        let positions = layout.positions();
        let mut lengths = vec![0; positions.len()];
        for sample in layout.samples() {
            let length = positions[sample.clone()].iter().max().map_or(0, |last| last + 1);
            lengths[sample].fill(length);
        }
        self.choose_angles(stream, cx, &positions, &lengths)
    }

    /// From each token's position, and the length of its sample.
    pub fn choose_angles(&self, stream: &Stream, cx: Context, positions: &[u32], lengths: &[u32]) -> Result<()> {
        for long in self.0.iter().filter_map(|(_, rope)| rope.long) {
            let short_length = long.short_length as u32;
            let row = |(&position, &length): (&u32, &u32)| {
                if length > short_length { position + short_length } else { position }
            };
            cx.write(stream, long.rows, &Vec::from_iter(positions.iter().zip(lengths).map(row)), 0)?;
        }
        Ok(())
    }

    /// The lengths after which all of a sample turns by other angles.
    pub fn short_lengths(&self) -> impl Iterator<Item = usize> {
        self.0.iter().filter_map(|(_, rope)| Some(rope.long?.short_length))
    }
}
