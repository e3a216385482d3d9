//! Gives every rank all rows of a value, for the caller or for a layer that may mix them.

use flatshard_fsdp::{BackwardUnit, Element, MeshAxis, Unit};
use flatshard_kernels::{Result, Stream, View};

use super::{Pass, Scope};
use crate::batch::{Data, Layout};
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::handles::Shape;
use crate::layers::operation::{Backward, Forward, Needs, Operation};

/// The all-gathers that fill a buffer with all rows, in place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct AllRows {
    pub buffer: Buffer,
    /// The rows that a rank has to begin with.
    from: Scope,
}

impl AllRows {
    /// For a `buffer` whose scope is `Whole`.
    pub fn declare(builder: &mut Builder, pass: Pass, buffer: Buffer, element: Element, from: Scope) -> Self {
        if from == Scope::Own {
            builder.collective(pass, MeshAxis::Tensor, element, buffer.len() / builder.options.context_parallel);
        }
        builder.collective(pass, MeshAxis::Context, element, buffer.len());
        Self { buffer, from }
    }

    /// Once this rank has written its rows.
    pub fn complete(self, unit: &Unit, cx: Context) -> Result<()> {
        Self::complete_view(unit, cx.padded(self.buffer)?, self.from)
    }

    /// The same for any matrix with equally many rows from each rank.
    pub fn complete_view(unit: &Unit, all: View, from: Scope) -> Result<()> {
        let mesh = unit.mesh();
        let of_group = all.slice_rows(mesh.share(MeshAxis::Context, all.rows()))?;
        let own = of_group.slice_rows(mesh.share(MeshAxis::Tensor, of_group.rows()))?;
        if from == Scope::Own && mesh.size(MeshAxis::Tensor) > 1 {
            unit.group(MeshAxis::Tensor)?.start_all_gather(own, of_group)?.wait()?;
        }
        if mesh.size(MeshAxis::Context) > 1 {
            unit.group(MeshAxis::Context)?.start_all_gather(of_group, all)?.wait()?;
        }
        Ok(())
    }

    /// Returns all rows, less the padding.
    pub fn gather<'a>(self, unit: &Unit, cx: Context<'a>, own: View) -> Result<View<'a>> {
        unit.stream().copy(own, cx.part(self.buffer, self.from)?)?;
        self.complete(unit, cx)?;
        cx.view(self.buffer)
    }
}

/// A layer that every rank runs on all rows, and keeps its own of. So all get the same gradient for its parameters.
pub(crate) struct OnAllRows<O> {
    layer: O,
    x: Vec<AllRows>,
    dx: Vec<Buffer>,
    /// `y`, and then its gradient.
    y: AllRows,
}

impl<O: Operation + 'static> OnAllRows<O> {
    /// The layer that `declare` makes, as it is if ranks do not share micro-batches.
    pub fn declare(
        builder: &mut Builder,
        inputs: &[Shape],
        output: Shape,
        declare: impl FnOnce(&mut Builder) -> Result<O>,
    ) -> Result<Box<dyn Operation>> {
        builder.scope = Scope::Whole;
        let layer = declare(builder)?;
        if builder.options.model_parallel_size() == 1 {
            return Ok(Box::new(layer));
        }
        let mut x = Vec::new();
        let mut dx = Vec::new();
        for (number, shape) in inputs.iter().enumerate() {
            builder.rows = shape.rows;
            let buffer = builder.scratch(&format!("all rows of input {number}"), shape.cols);
            x.push(AllRows::declare(builder, Pass::Forward, buffer, Element::Compute, Scope::Own));
            if layer.needs().reads_x {
                AllRows::declare(builder, Pass::Backward, buffer, Element::Compute, Scope::Own);
            }
            dx.push(builder.scratch(&format!("all rows of gradient {number}"), shape.cols));
        }
        builder.rows = output.rows;
        let buffer = builder.scratch("all rows of an output", output.cols);
        let y = AllRows::declare(builder, Pass::Backward, buffer, Element::Compute, Scope::Own);
        Ok(Box::new(Self { layer, x, dx, y }))
    }
}

impl<O> OnAllRows<O> {
    fn gather_inputs<'a>(&self, unit: &Unit, cx: Context<'a>, own: &[View]) -> Result<Vec<View<'a>>> {
        self.x.iter().zip(own).map(|(all, &own)| all.gather(unit, cx, own)).collect()
    }
}

fn keep_own_rows(stream: &Stream, cx: Context, all: Buffer, own: View) -> Result<()> {
    cx.zero_padding(stream, all)?;
    stream.copy(cx.part(all, Scope::Own)?, own)
}

impl<O: Operation> Operation for OnAllRows<O> {
    fn needs(&self) -> Needs {
        Needs { fits_dx: false, ..self.layer.needs() }
    }

    fn begin(&self, stream: &Stream, cx: Context, layout: &Layout, data: &[Option<Data>]) -> Result<()> {
        self.layer.begin(stream, cx, layout, data)
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        let x = self.gather_inputs(unit, cx, io.x)?;
        self.layer.forward(unit, cx, Forward { x: &x, pending: None, y: cx.view(self.y.buffer)? })?;
        keep_own_rows(unit.stream(), cx, self.y.buffer, io.y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        let x = if self.layer.needs().reads_x { self.gather_inputs(unit, cx, io.x)? } else { Vec::new() };
        let dy = self.y.gather(unit, cx, io.dy)?;
        let dx = self.dx.iter().map(|&buffer| cx.view(buffer)).collect::<Result<Vec<_>>>()?;
        self.layer.backward(unit, cx, Backward { x: &x, dy, dx: &dx, ..io })?;
        self.dx.iter().zip(io.dx).try_for_each(|(&all, &own)| keep_own_rows(unit.stream(), cx, all, own))
    }
}
