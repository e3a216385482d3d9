//! Muon's orthogonalisation: Newton–Schulz iterations in bf16.
//!
//! With `G = X · Xᵀ`, an iteration is `X ← Z · X`, where `Z = a·I + b·G + c·G²`. A tall `X` is taken as its transpose.
//!
//! Where one side is much longer, the two products with `X` are most of the work. The next `G` is also `Z · G · Z`, so
//! two iterations can share those. That is as near to an f64 run as PyTorch's order is; three at once are not.

mod steps;
#[cfg(test)]
mod tests;

use super::launch::{Source, source};
use super::{Groups, convert, matmul};
use crate::stream::StreamInternals;
use crate::{DType, Operand, Result, Stream, View, Write, ensure};

pub(super) static SOURCE: Source = source!("newton_schulz");

/// Of each part of the workspace, in bytes.
const ALIGNMENT: usize = 256;

/// The settings of the iterations.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NewtonSchulz {
    /// How many there are.
    pub steps: usize,
    /// a, b and c.
    pub coefficients: [f32; 3],
    /// The least that a matrix is first divided by, in place of its norm.
    pub eps: f32,
}

/// Some matrices of one shape, one below the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stacked {
    /// How many there are.
    pub count: usize,
    /// Of each.
    pub rows: usize,
    /// Of each.
    pub cols: usize,
    /// Whether a GPU may multiply them all in one launch. It decides the bits, so it may not follow from `count`.
    pub is_grouped: bool,
}

impl Stacked {
    /// The bytes that [`NewtonSchulz::run`] needs for its own use.
    pub fn workspace_bytes(self) -> usize {
        self.workspace_parts().iter().map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum()
    }

    /// The bytes of each field of [`Workspace`], in their order.
    fn workspace_parts(self) -> [usize; 9] {
        let Self { count, rows, cols, is_grouped } = self;
        let x = 2 * count * rows * cols;
        let square = 2 * count * rows.min(cols).pow(2);
        let fp32_square = if is_grouped && rows > cols { 2 * square } else { 0 };
        let partials = 4 * count * steps::PARTIALS;
        let offsets = 4 * (count + 1);
        [x, square, square, square, square, fp32_square, partials, offsets, offsets]
    }
}

struct Workspace<'a> {
    /// Iterations go back and forth between this and the caller's `X`.
    x: View<'a>,
    /// Each `[count × side, side]`: `G`, and three for its products.
    squares: [View<'a>; 4],
    /// Bytes for a tall `X`'s `G`, which a grouped matmul gives only in fp32.
    fp32_square: View<'a>,
    /// The partial sums of the norms.
    partials: View<'a>,
    /// Bytes for the offsets of the rows of `X`, and of the squares.
    offsets: [View<'a>; 2],
}

impl<'a> Workspace<'a> {
    fn split(bytes: View<'a>, shape: Stacked) -> Result<Self> {
        let Stacked { count, rows, cols, .. } = shape;
        let side = rows.min(cols);
        let mut parts = [bytes; 9];
        let mut start = 0;
        for (part, len) in parts.iter_mut().zip(shape.workspace_parts()) {
            *part = bytes.slice(start..start + len)?;
            start += len.next_multiple_of(ALIGNMENT);
        }
        let [x, gram, first, second, third, fp32_square, partials, x_offsets, square_offsets] = parts;
        let square = |bytes: View<'a>| bytes.reinterpret(DType::BF16)?.reshape(count * side, side);
        Ok(Self {
            x: x.reinterpret(DType::BF16)?.reshape(count * rows, cols)?,
            squares: [square(gram)?, square(first)?, square(second)?, square(third)?],
            fp32_square,
            partials: partials.reinterpret(DType::F32)?,
            offsets: [x_offsets, square_offsets],
        })
    }
}

impl NewtonSchulz {
    /// Replaces each matrix of the contiguous bf16 `x` by about the nearest orthogonal one. `workspace` is bytes.
    pub fn run(self, stream: &Stream, x: View, shape: Stacked, workspace: View) -> Result<()> {
        let Stacked { count, rows, cols, .. } = shape;
        ensure!(x.dtype() == DType::BF16, "newton_schulz: {x:?} is not bf16");
        let x = x.reshape(count * rows, cols)?;
        if x.is_empty() {
            return Ok(());
        }
        let workspace = Workspace::split(workspace, shape)?;
        let products = Products::new(stream, shape, workspace.offsets, workspace.fp32_square)?;
        let [gram, ..] = workspace.squares;

        let mut from = workspace.x;
        let mut to = x;
        steps::normalize(stream, x.reshape(count, rows * cols)?, workspace.partials, self.eps, from)?;
        let at_once = if rows.max(cols) >= 2 * rows.min(cols) { 2 } else { 1 };
        for done in (0..self.steps).step_by(at_once) {
            products.gram(from, gram)?;
            let factor = self.factor(&products, workspace.squares, at_once.min(self.steps - done))?;
            products.apply(factor, from, to)?;
            std::mem::swap(&mut from, &mut to);
        }
        stream.copy(from, x)
    }

    /// What one or two iterations multiply `X` by, from its `gram`.
    fn factor<'a>(self, products: &Products, squares: [View<'a>; 4], iterations: usize) -> Result<View<'a>> {
        let [gram, first, second, third] = squares;
        let write_z = |z: View| {
            products.of_squares(gram, gram, z)?;
            steps::polynomial(products.stream, gram, self.coefficients, z)
        };
        write_z(first)?;
        if iterations == 1 {
            return Ok(first);
        }
        products.of_squares(gram, first, second)?;
        products.of_squares(first, second, gram)?;
        write_z(second)?;
        products.of_squares(second, first, third).map(|()| third)
    }
}

/// The matmuls of all matrices: in one launch, or one by one.
struct Products<'a> {
    stream: &'a Stream,
    shape: Stacked,
    /// Of the rows of `X`, and of the squares.
    groups: Option<[Groups<'a>; 2]>,
    fp32_square: View<'a>,
}

impl<'a> Products<'a> {
    fn new(stream: &'a Stream, shape: Stacked, offsets: [View<'a>; 2], fp32_square: View<'a>) -> Result<Self> {
        let Stacked { count, rows, cols, is_grouped } = shape;
        let is_aligned = [rows, cols].iter().all(|side| side.is_multiple_of(Groups::MOST_ALIGNMENT));
        let groups_of = |bytes: View<'a>, rows: usize| {
            let offsets = bytes.reinterpret(DType::U32)?;
            stream.write(offsets, &Vec::from_iter((0..=count).map(|matrix| (matrix * rows) as u32)))?;
            Result::Ok(Groups { offsets })
        };
        let groups = match is_grouped && is_aligned && stream.cuda().is_some() {
            true => Some([groups_of(offsets[0], rows)?, groups_of(offsets[1], rows.min(cols))?]),
            false => None,
        };
        Ok(Self { stream, shape, groups, fp32_square })
    }

    fn is_tall(&self) -> bool {
        self.shape.rows > self.shape.cols
    }

    fn gram(&self, x: View, out: View) -> Result<()> {
        match self.groups {
            Some([groups, _]) if self.is_tall() => {
                let in_fp32 = self.fp32_square.reinterpret(DType::F32)?.reshape(out.rows(), out.cols())?;
                groups.weight_grad(self.stream, x, x, in_fp32, Write::Set)?;
                convert(self.stream, in_fp32, out, Write::Set)
            }
            Some([groups, _]) => groups.matmul(self.stream, x, x.t(), out),
            None => self.one_by_one([x, x, out], [self.is_tall(), !self.is_tall()]),
        }
    }

    fn of_squares(&self, a: View, b: View, out: View) -> Result<()> {
        match self.groups {
            Some([_, groups]) => groups.matmul(self.stream, a, b.into(), out),
            None => self.one_by_one([a, b, out], [false; 2]),
        }
    }

    fn apply(&self, factor: View, x: View, out: View) -> Result<()> {
        match self.groups {
            Some([groups, _]) if self.is_tall() => groups.matmul(self.stream, x, factor.t(), out),
            Some([groups, _]) => groups.matmul(self.stream, factor, x.into(), out),
            None if self.is_tall() => self.one_by_one([x, factor, out], [false, true]),
            None => self.one_by_one([factor, x, out], [false; 2]),
        }
    }

    fn one_by_one(&self, all: [View; 3], transposed: [bool; 2]) -> Result<()> {
        fn operand(view: View, is_transposed: bool) -> Operand {
            if is_transposed { view.t() } else { view.into() }
        }
        let count = self.shape.count;
        for matrix in 0..count {
            let [a, b, out] =
                all.map(|view| view.slice_rows(matrix * view.rows() / count..(matrix + 1) * view.rows() / count));
            matmul(self.stream, operand(a?, transposed[0]), operand(b?, transposed[1]), out?, Write::Set)?;
        }
        Ok(())
    }
}
