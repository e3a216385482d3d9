//! The collectives that a case's visits run. What arrives is weighed by its place and added to the loss, so data that is
//! stale, early or out of order shows there.

use std::ops::Range;

use flatshard_kernels::{Result, Tensor, View, Write, ops};

use super::case::Case;
use super::workload::{SHIFTS, input};
use crate::hash::mix;
use crate::{MeshAxis, Unit};

/// The most elements of a member's part: a few rows of [`COLS`], and more than the smallest slot between peers holds.
const LONGEST_PART: usize = 1200;
const COLS: usize = 3;

#[derive(Clone, Copy, Debug)]
pub(super) enum Kind {
    AllGather,
    AllGatherInto,
    AllToAll,
    AllReduce,
    ReduceScatter,
    ReduceScatterFrom,
}

const KINDS: [Kind; 6] = [
    Kind::AllGather,
    Kind::AllGatherInto,
    Kind::AllToAll,
    Kind::AllReduce,
    Kind::ReduceScatter,
    Kind::ReduceScatterFrom,
];

/// One collective, on rows of the table of inputs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Exchange {
    axis: MeshAxis,
    kind: Kind,
    /// Of a member's part.
    rows: usize,
    seed: u64,
}

/// The elements of the table that a case with so many ranks needs, and of each of its buffers.
pub(super) fn room(ranks: usize) -> usize {
    ranks * LONGEST_PART
}

impl Exchange {
    pub(super) fn new(axis: MeshAxis, seed: u64) -> Self {
        let rows = if seed.is_multiple_of(16) { LONGEST_PART / COLS } else { 1 + mix(seed) as usize % 4 };
        Self { axis, kind: KINDS[(seed >> 8) as usize % KINDS.len()], rows, seed }
    }

    /// Where in the table a rank's values start.
    fn shift(self, rank: usize) -> usize {
        mix(self.seed ^ rank as u64) as usize % SHIFTS
    }

    /// What `rank` adds to the loss.
    pub(super) fn expected_loss(self, case: &Case, rank: usize) -> f64 {
        let (stride, size) = case.line(self.axis);
        let index = rank / stride % size;
        let len = self.rows * COLS;
        let sent =
            |member: usize, at: usize| f64::from(input(case, self.shift(rank - index * stride + member * stride) + at));
        let sum = |at: usize| (0..size).map(|member| sent(member, at)).sum::<f64>();
        let arrived: Vec<f64> = match self.kind {
            Kind::AllGather | Kind::AllGatherInto => (0..size * len).map(|at| sent(at / len, at % len)).collect(),
            Kind::AllToAll => (0..size * len).map(|at| sent(at / len, index * len + at % len)).collect(),
            Kind::AllReduce => (0..size * len).map(sum).collect(),
            Kind::ReduceScatter | Kind::ReduceScatterFrom => (index * len..(index + 1) * len).map(sum).collect(),
        };
        arrived.iter().enumerate().map(|(at, value)| value * f64::from(input(case, at))).sum()
    }

    /// Starts it, runs `meanwhile`, and adds to the loss. `table` and `buffers` are in fp32.
    pub(super) fn run(
        self,
        unit: &Unit<'_>,
        rank: usize,
        table: &Tensor,
        buffers: &[Tensor; 3],
        meanwhile: &mut dyn FnMut() -> Result<()>,
    ) -> Result<()> {
        let stream = unit.stream();
        let group = unit.group(self.axis)?;
        let all_rows = group.size() * self.rows;
        let [send, room, result] = buffers.each_ref().map(|buffer| matrix(buffer, 0, all_rows));
        let [send, room, mut result] = [send?, room?, result?];
        let values = matrix(table, self.shift(rank), all_rows)?;
        let own = send.slice_rows(0..self.rows)?;
        if matches!(self.kind, Kind::ReduceScatter | Kind::ReduceScatterFrom) {
            result = result.slice_rows(0..self.rows)?;
        }
        stream.copy(values, send)?;

        let pending = match self.kind {
            Kind::AllGather => Some(group.start_all_gather(own, result)?),
            Kind::AllToAll => Some(group.start_all_to_all(send, result)?),
            Kind::ReduceScatter => Some(group.start_reduce_scatter(send, room, result)?),
            Kind::AllReduce => {
                stream.copy(values, result)?;
                Some(group.start_all_reduce(result)?)
            }
            Kind::AllGatherInto => {
                group.all_gather_into(own, room, |rows, arrived| stream.copy(arrived, result.slice_rows(rows)?))?;
                None
            }
            Kind::ReduceScatterFrom => {
                let write = |rows: Range<usize>, term: View<'_>| stream.copy(values.slice_rows(rows)?, term);
                ops::fill(stream, send, f32::NAN)?;
                group.reduce_scatter_from(send, room, result, write)?;
                None
            }
        };
        meanwhile()?;
        // Half of the time, the operations below must wait by themselves.
        if let Some(pending) = pending.filter(|_| mix(self.seed).is_multiple_of(2)) {
            pending.wait()?;
        }
        ops::fill(stream, send, f32::NAN)?;
        ops::multiply(stream, result, matrix(table, 0, result.rows())?, result, Write::Set)?;
        unit.add_partial_loss(result)
    }
}

fn matrix(tensor: &Tensor, first: usize, rows: usize) -> Result<View<'_>> {
    tensor.view().slice(first..first + rows * COLS)?.reshape(rows, COLS)
}
