//! An MLP that takes a long micro-batch a chunk of tokens at a time.
//!
//! With recomputation, an MLP's own values are the largest that a block has. Each token's depend on that token alone, so
//! the backward pass can recompute one chunk's, use them up, and go on to the next.

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Element, Unit};
use flatshard_kernels::{Result, View};

use super::linear::{Linear, WeightGrad};
use super::mlp::{Mlp, MlpConfig};
use super::sublayer::Sublayer;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::handles::Rows;
use crate::parallel::Scope;

struct ChunkedMlp {
    /// With room for one chunk.
    mlp: Mlp,
    /// Of a rank's own rows.
    chunk: usize,
    /// `[tokens, hidden]`, saved.
    input: Buffer,
}

/// Declares an MLP for an `x` of `cols` columns: in chunks, if that saves memory.
pub(crate) fn declare_mlp(builder: &mut Builder, config: &MlpConfig, cols: usize) -> Result<Box<dyn Sublayer>> {
    let options = builder.options.clone();
    let chunk = options.mlp_tokens_at_once.div_ceil(options.tensor_parallel);
    let own_rows = builder.row_count();
    let saves_activations = options.has_backward() && !options.recompute;
    if builder.rows != Rows::Tokens || saves_activations || own_rows <= chunk {
        return Ok(Box::new(Mlp::declare(builder, config, cols)?));
    }
    let saved_rows = if options.has_backward() { own_rows } else { 0 };
    let input = builder.saved_of("input of an MLP", Element::Compute, saved_rows, cols);
    let earlier_collectives = builder.units[builder.unit].collectives.len();
    builder.options.sequences = 1;
    builder.options.seq_length = chunk * options.model_parallel_size();
    let mlp = Mlp::declare(builder, config, cols);
    builder.options = options;

    let collectives = &mut builder.units[builder.unit].collectives;
    let of_chunk = collectives.split_off(earlier_collectives);
    collectives.extend(of_chunk.repeat(own_rows.div_ceil(chunk)));
    Ok(Box::new(ChunkedMlp { mlp: mlp?, chunk, input }))
}

impl ChunkedMlp {
    /// Each chunk's rows, and a context that has only that many.
    fn chunks<'a>(&self, cx: Context<'a>) -> impl Iterator<Item = (Range<usize>, Context<'a>)> {
        let tokens = cx.rows_in(Scope::Own, Rows::Tokens).len();
        (0..tokens).step_by(self.chunk).map(move |start| {
            let rows = start..tokens.min(start + self.chunk);
            let mut of_chunk = cx;
            of_chunk.extent.sequences = 1;
            of_chunk.extent.seq_length = rows.len() * cx.model_parallel_size();
            (rows, of_chunk)
        })
    }
}

impl Sublayer for ChunkedMlp {
    fn first(&self) -> &Linear {
        self.mlp.first()
    }

    fn last(&self) -> Option<&Linear> {
        self.mlp.last()
    }

    fn write_output(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        if self.input.rows > 0 {
            self.save_activations(unit, cx, x)?;
        }
        for (rows, cx) in self.chunks(Context { saves: false, ..cx }) {
            self.mlp.write_output(unit, cx, x.slice_rows(rows.clone())?, y.slice_rows(rows)?)?;
        }
        Ok(())
    }

    fn save_activations(&self, unit: &Unit, cx: Context, x: View) -> Result<()> {
        unit.stream().copy(x, cx.view(self.input)?)
    }

    fn input_room<'a>(&self, _: &Unit, _: Context<'a>) -> Result<Option<View<'a>>> {
        Ok(None)
    }

    fn input_grad<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>> {
        let input = cx.view(self.input)?;
        for (rows, cx) in self.chunks(cx) {
            let x = input.slice_rows(rows.clone())?;
            self.mlp.save_activations(unit, cx, x)?;
            if let Some(room) = self.mlp.input_room(unit, cx)? {
                unit.stream().copy(x, room)?;
            }
            self.mlp.input_grad(unit, cx, dy.slice_rows(rows.clone())?, dx.slice_rows(rows)?)?.accumulate(unit, x)?;
        }
        Ok(WeightGrad::done(self.first(), cx))
    }
}
