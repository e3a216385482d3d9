//! Dropout. See Note [Dropout is keyed by counters].

use flatshard_fsdp::{BackwardUnit, MeshAxis, Unit};
use flatshard_kernels::{Result, Stream, View, ensure, ops};

use super::operation::{Backward, Forward, Needs, Operation};
use crate::builder::Builder;
use crate::context::Context;
use crate::handles::Rows;
use crate::parallel::Scope;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dropout {
    probability: f32,
    site: u64,
    rows: Rows,
    scope: Scope,
    /// The width of the value, if a rank has only its share of the columns.
    split_width: Option<usize>,
}

impl Dropout {
    pub fn declare(builder: &mut Builder, probability: f32) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&probability), "a dropout probability must be from 0 to 1, not {probability}");
        Ok(Self {
            probability,
            site: builder.dropout_site(),
            rows: builder.rows,
            scope: builder.scope,
            split_width: None,
        })
    }

    /// For a value of this width whose columns are cut across ranks.
    pub fn on_share_of(self, width: usize) -> Self {
        Self { scope: Scope::Gathered, split_width: Some(width), ..self }
    }

    /// `None` in an evaluation.
    pub fn op(self, cx: Context<'_>) -> Result<Option<ops::Dropout<'_>>> {
        let Some([of_tokens, of_samples]) = cx.layout.dropout_keys.filter(|_| cx.is_training()) else {
            return Ok(None);
        };
        let keys = cx.part(if self.rows == Rows::Tokens { of_tokens } else { of_samples }, self.scope)?;
        let first_column = self.split_width.map_or(0, |width| cx.mesh().share(MeshAxis::Tensor, width).start);
        Ok(Some(ops::Dropout::new(self.probability, keys, self.site).first_column(first_column)))
    }

    /// The forward pass and the backward pass are the same.
    pub fn apply(self, stream: &Stream, cx: Context, from: View, to: View) -> Result<()> {
        match self.op(cx)? {
            Some(op) => op.apply(stream, from, to),
            None => stream.copy(from, to),
        }
    }
}

impl Operation for Dropout {
    fn needs(&self) -> Needs {
        Needs { works_in_place: true, fits_dx: true, ..Needs::default() }
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        self.apply(unit.stream(), cx, io.x[0], io.y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        self.apply(unit.stream(), cx, io.dy, io.dx[0])
    }
}
