//! A model's inputs, and the checks on the data for them.

use std::hash::{Hash, Hasher};

use flatshard_kernels::ops::IGNORED;
use flatshard_kernels::{Error, Result, Stream, View, ensure};

use crate::buffer::Buffer;
use crate::context::Context;
use crate::host::{convert_own_rows, write_own_rows};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Data<'a> {
    Floats(&'a [f32]),
    OnDevice(View<'a>),
    Ids(&'a [u32]),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InputKind {
    Floats,
    Ids,
    /// Ids that the batch's layout gives.
    Positions,
    /// Of a cross-entropy loss.
    Labels,
    /// Of a mean-squared loss.
    Targets,
}

#[derive(Debug)]
pub(crate) struct Input {
    pub name: String,
    pub kind: InputKind,
    /// With all rows for ids and labels, and with the rank's own for floats.
    pub buffer: Buffer,
    /// Ids and labels must be below this. A GPU would not notice if they were not.
    pub limit: usize,
}

impl Input {
    /// The method of `Batch` that gives it data.
    pub fn method(&self) -> &'static str {
        match self.kind {
            InputKind::Floats => "`Batch::input`",
            InputKind::Ids => "`Batch::ids`",
            InputKind::Positions => "`Batch::position_ids`",
            InputKind::Labels => "`Batch::labels`",
            InputKind::Targets => "`Batch::targets`",
        }
    }

    pub fn check(&self, cx: Context, data: Data) -> Result<()> {
        let name = &self.name;
        let rows = cx.rows(self.buffer.per);
        let cols = self.buffer.cols;
        let len = match (self.kind, data) {
            (InputKind::Floats | InputKind::Targets, Data::Floats(values)) => values.len(),
            (InputKind::Floats, Data::OnDevice(view)) => view.len(),
            (InputKind::Ids | InputKind::Positions | InputKind::Labels, Data::Ids(ids)) => ids.len(),
            _ => return Err(Error::invalid(format_args!("give the {name} with {}", self.method()))),
        };
        ensure!(len == rows * cols, "the batch needs {rows} x {cols} {name}, and has {len}");

        let Data::Ids(ids) = data else { return Ok(()) };
        let counted = ids.iter().filter(|&&id| self.kind != InputKind::Labels || id != IGNORED);
        let highest = counted.max().map_or(0, |&id| id as usize);
        let last = self.limit - 1;
        let or_ignored =
            if self.kind == InputKind::Labels { ", or `Batch::IGNORED` for a row that does not count" } else { "" };
        ensure!(highest <= last, "the {name} hold {highest}, and the model takes only 0 to {last}{or_ignored}");
        Ok(())
    }

    pub fn upload(&self, stream: &Stream, cx: Context, data: Data) -> Result<()> {
        match data {
            Data::Floats(values) => write_own_rows(stream, cx, self.buffer, values),
            Data::OnDevice(view) => convert_own_rows(stream, cx, self.buffer, view),
            Data::Ids(ids) => {
                cx.write(stream, self.buffer, ids, if self.kind == InputKind::Labels { IGNORED } else { 0 })
            }
        }
    }
}

/// What is on a device cannot be compared without a wait.
impl Hash for Data<'_> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        match self {
            Self::Floats(values) => bytemuck::cast_slice::<f32, u32>(values).hash(state),
            Self::OnDevice(view) => view.len().hash(state),
            Self::Ids(ids) => ids.hash(state),
        }
    }
}
