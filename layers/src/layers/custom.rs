//! A user's own layer.

use flatshard_fsdp::{BackwardUnit, Element, Init, ParamId, Unit};
use flatshard_kernels::{Result, View};

use super::operation::{Backward, Forward, Needs, Operation};
use crate::buffer::Buffer;
use crate::builder::{Builder, Role, check_size};
use crate::context::Context;
use crate::handles::Shape;

/// A layer of one's own with `N` inputs, for [`Graph::layer`](crate::Graph::layer).
///
/// All its work goes on [`Unit::stream`]. With recomputation `forward` runs twice, and must write the same both times.
pub trait Layer<const N: usize = 1>: Send + Sync + 'static {
    /// Writes all of `y`.
    fn forward(&self, unit: &Unit, cx: Context, x: [View; N], y: View) -> Result<()>;

    /// Writes all of each `dx`, and adds to the gradients of its parameters. It may overwrite `dy`.
    fn backward(&self, unit: &BackwardUnit, cx: Context, x: [View; N], dy: View, dx: [View; N]) -> Result<()>;
}

/// What a [`Layer`] declares its parameters and buffers in.
pub struct LayerBuilder<'a, 'b>(pub(crate) &'a mut Builder<'b>);

impl LayerBuilder<'_, '_> {
    /// A parameter in the current unit.
    pub fn param(&mut self, name: &str, shape: impl AsRef<[usize]>, init: Init) -> ParamId {
        let param = self.0.param(name, shape.as_ref(), init, Role::OnAllRows);
        // Within `Graph::tied` it may be a stock layer's matrix, which was declared without such kernels.
        self.0.spec.gradient_kernels(param, true);
        param
    }

    /// An earlier layer's parameter, by its whole name.
    pub fn tied_param(&mut self, name: &str, shape: impl AsRef<[usize]>) -> Result<ParamId> {
        let param = self.0.tied_param(name, shape.as_ref(), &Role::OnAllRows)?;
        self.0.spec.gradient_kernels(param, true);
        Ok(param)
    }

    /// Memory in which the backward pass finds what the forward pass wrote.
    pub fn saved(&mut self, element: Element, shape: Shape) -> Result<Buffer> {
        let rows = self.rows_of(shape)?;
        Ok(self.0.saved_of(&format!("own saved {element:?}"), element, rows, shape.cols))
    }

    /// Memory that holds its values only during one call of `forward` or `backward`.
    pub fn scratch(&mut self, element: Element, shape: Shape) -> Result<Buffer> {
        let rows = self.rows_of(shape)?;
        let name = self.0.numbered(&format!("own scratch {element:?}"));
        Ok(self.0.scratch_of(&name, element, rows, shape.cols))
    }

    fn rows_of(&mut self, shape: Shape) -> Result<usize> {
        check_size("a buffer's width", shape.cols)?;
        self.0.rows = shape.rows;
        Ok(self.0.row_count())
    }
}

pub(crate) struct Custom<L, const N: usize>(pub L);

impl<L: Layer<N>, const N: usize> Operation for Custom<L, N> {
    fn needs(&self) -> Needs {
        Needs { reads_x: true, reads_weights: true, ..Needs::default() }
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        self.0.forward(unit, cx, read_only(io.x), io.y)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        self.0.backward(unit, cx, read_only(io.x), io.dy, std::array::from_fn(|index| io.dx[index]))
    }
}

fn read_only<'a, const N: usize>(views: &[View<'a>]) -> [View<'a>; N] {
    std::array::from_fn(|index| views[index].read_only())
}
