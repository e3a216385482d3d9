//! How one of the model's parameters is put together from the source's tensors.

use std::ops::Range;

use super::source::{Kind, Source};
use crate::error::{Result, failure};

/// A weight of the source, and the shape that it must have.
pub(super) struct Input {
    pub name: String,
    pub shape: Vec<usize>,
}

/// Elements that are neighbours both in an input and in the parameter.
struct Run {
    input: usize,
    input_start: usize,
    elements: Range<usize>,
}

#[derive(Default)]
pub(super) struct Recipe {
    pub inputs: Vec<Input>,
    runs: Vec<Run>,
    /// If set, the runs make a matrix of these rows and columns, and the parameter is its transpose.
    pub transposes: Option<[usize; 2]>,
    /// The source stores the weight less 1. That changes no gradient, so the moments stay.
    pub is_zero_centered: bool,
    /// The input may have more rows, which are dropped.
    pub may_be_padded: bool,
}

impl Recipe {
    /// The parameter is this weight as it is.
    pub fn whole(name: &str, shape: &[usize]) -> Self {
        let mut recipe = Self::default();
        recipe.append_all(name, shape);
        recipe
    }

    pub fn append_all(&mut self, name: &str, shape: &[usize]) {
        self.append_rows(name, shape, 0..shape.first().copied().unwrap_or(1));
    }

    /// Adds a range of a weight's outermost axis.
    pub fn append_rows(&mut self, name: &str, shape: &[usize], rows: Range<usize>) {
        let input = self.inputs.iter().position(|input| input.name == name).unwrap_or(self.inputs.len());
        if input == self.inputs.len() {
            self.inputs.push(Input { name: name.to_owned(), shape: shape.to_vec() });
        }
        let row: usize = shape.iter().skip(1).product();
        let start = self.elements();
        self.runs.push(Run { input, input_start: rows.start * row, elements: start..start + rows.len() * row });
    }

    pub fn elements(&self) -> usize {
        self.runs.last().map_or(0, |run| run.elements.end)
    }

    /// Fills `out` with the elements of the parameter's weight or moment from `start` on.
    pub fn read(&self, source: &Source<'_>, kind: Kind, start: u64, out: &mut [f32]) -> Result<()> {
        match self.transposes {
            None => self.read_runs(source, kind, start as usize, out)?,
            Some(shape) => self.read_transposed(source, kind, shape, start as usize, out)?,
        }
        if self.is_zero_centered && kind == Kind::Weight {
            for value in out {
                *value += 1.0;
            }
        }
        Ok(())
    }

    fn read_runs(&self, source: &Source<'_>, kind: Kind, start: usize, out: &mut [f32]) -> Result<()> {
        let end = start + out.len();
        let skipped = self.runs.partition_point(|run| run.elements.end <= start);
        for run in self.runs[skipped..].iter().take_while(|run| run.elements.start < end) {
            let name = &self.inputs[run.input].name;
            let key = source.key(name, kind).ok_or_else(|| failure(format_args!("{name} has no {kind}")))?;
            let from = run.elements.start.max(start);
            let to = run.elements.end.min(end);
            let input_start = run.input_start + from - run.elements.start;
            source.dcp.read_f32(key, input_start as u64, &mut out[from - start..to - start])?;
        }
        Ok(())
    }

    /// A range of the transpose needs a few neighbouring columns of each row.
    fn read_transposed(
        &self,
        source: &Source<'_>,
        kind: Kind,
        [rows, columns]: [usize; 2],
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        let needed = start / rows..(start + out.len()).div_ceil(rows);
        let mut part = vec![0.0; needed.len()];
        for row in 0..rows {
            self.read_runs(source, kind, row * columns + needed.start, &mut part)?;
            for (column, &value) in needed.clone().zip(&part) {
                if let Some(place) = (column * rows + row).checked_sub(start).and_then(|index| out.get_mut(index)) {
                    *place = value;
                }
            }
        }
        Ok(())
    }
}
