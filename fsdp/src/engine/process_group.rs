//! The collectives that a visit runs itself, and the matmuls that are pipelined with them.

use std::fmt;
use std::ops::Range;

use flatshard_kernels::internal::{StreamInternals, StreamLoans, StreamSpans};
use flatshard_kernels::{Activity, OpenSpan, Result, Stream, View, ensure, ops};

use super::executor::Executor;
use super::transfer::Transfer;
use crate::mesh::Axis;
use crate::{Lane, MeshAxis};

/// On a GPU, matmuls with fewer rows lose more than overlapping them with their collective gains.
const FEWEST_PIPELINED_ROWS: usize = 1024;

/// The ranks along one axis of the mesh, during a visit. All must run the same collectives in the same order.
///
/// A collective runs on a stream of its own, after all that the visit has queued so far, and beside what it queues next.
/// Buffers are contiguous, and a member's part is an equal slice of the larger one.
#[derive(Clone, Copy)]
pub struct ProcessGroup<'a> {
    pub(super) executor: &'a Executor,
    pub(super) axis: MeshAxis,
    pub(super) unit_name: &'a str,
}

/// A collective that has been started.
///
/// An operation that would race with it waits by itself, and so does the end of the visit. Only a kernel that takes raw
/// addresses must come after [`wait`](Self::wait), but a trace shows only such waits as exposed.
#[derive(Debug)]
#[must_use = "call `wait` before its result is needed"]
pub struct Pending<'a> {
    group: ProcessGroup<'a>,
    result: View<'a>,
}

impl Pending<'_> {
    /// Makes the visit's stream wait for it. The host does not wait.
    pub fn wait(self) -> Result<()> {
        self.group.wait_for(self.result)
    }
}

impl<'a> ProcessGroup<'a> {
    /// The number of members.
    pub fn size(self) -> usize {
        self.executor.plan.mesh.size(Axis::Along(self.axis))
    }

    /// This rank's place among them.
    pub fn index(self) -> usize {
        self.executor.plan.mesh.index(self.axis)
    }

    /// Fills `whole` with every member's `own`, in order. `own` may be this rank's part of `whole`.
    pub fn start_all_gather(self, own: View<'a>, whole: View<'a>) -> Result<Pending<'a>> {
        self.check_parts("an all-gather", own, whole)?;
        Transfer::run(self, &[own], &[whole], |transfer| transfer.all_gather(own, whole))?;
        Ok(Pending { group: self, result: whole })
    }

    /// Sends part j of `send` to member j, and puts what member j sends into part j of `receive`.
    pub fn start_all_to_all(self, send: View<'a>, receive: View<'a>) -> Result<Pending<'a>> {
        self.check_parts("an all-to-all", self.part(send, 0)?, receive)?;
        Transfer::run(self, &[send], &[receive], |transfer| transfer.all_to_all(send, receive))?;
        Ok(Pending { group: self, result: receive })
    }

    /// The same with parts of any size, end to end: member i sends `splits[i][j]` elements to member j. It is a
    /// collective under either transport.
    pub fn start_unequal_all_to_all(
        self,
        send: View<'a>,
        receive: View<'a>,
        splits: &[Vec<usize>],
    ) -> Result<Pending<'a>> {
        Transfer::run(self, &[send], &[receive], |transfer| transfer.unequal_all_to_all(send, receive, splits))?;
        Ok(Pending { group: self, result: receive })
    }

    /// Replaces fp32 `values` by their sum over the members.
    pub fn start_all_reduce(self, values: View<'a>) -> Result<Pending<'a>> {
        Transfer::run(self, &[], &[values], |transfer| transfer.all_reduce(values))?;
        Ok(Pending { group: self, result: values })
    }

    /// Sets `own` to the sum of this rank's part of every member's `whole`. The parts travel in their float type to
    /// `room`, which is as large as `whole`, and are summed in fp32 in the order of the members.
    pub fn start_reduce_scatter(self, whole: View<'a>, room: View<'a>, own: View<'a>) -> Result<Pending<'a>> {
        self.check_parts("a reduce-scatter", own, whole)?;
        self.check_parts("a reduce-scatter", own, room)?;
        Transfer::run(self, &[whole], &[room, own], |transfer| transfer.reduce_scatter(whole, room, own))?;
        Ok(Pending { group: self, result: own })
    }

    /// An all-gather of rows, fused with the work on them: `work` is called for ranges of the rows of `whole`, with
    /// their values, while the others are on their way. It starts with this rank's own.
    pub fn all_gather_into(
        self,
        own: View<'a>,
        whole: View<'a>,
        mut work: impl FnMut(Range<usize>, View<'a>) -> Result<()>,
    ) -> Result<()> {
        ensure!(own.cols() == whole.cols(), "{own:?} cannot be some rows of {whole:?}");
        let gather = self.start_all_gather(own, whole)?;
        if !self.pipelines(own) {
            return gather.wait().and_then(|()| work(0..whole.rows(), whole));
        }
        work(self.rows_of(self.index(), own), own)?;
        for rows in self.rows_of_others(own) {
            let arrived = whole.slice_rows(rows.clone())?;
            self.wait_for(arrived)?;
            work(rows, arrived)?;
        }
        gather.wait()
    }

    /// A reduce-scatter of rows, fused with the work that makes them: `work` is called for ranges of the rows of `whole`,
    /// and writes this rank's term of their sum to the view that it is given, while earlier ones are on their way.
    pub fn reduce_scatter_from(
        self,
        whole: View<'a>,
        room: View<'a>,
        own: View<'a>,
        mut work: impl FnMut(Range<usize>, View<'a>) -> Result<()>,
    ) -> Result<()> {
        ensure!(own.cols() == whole.cols(), "{own:?} cannot be some rows of {whole:?}");
        self.check_parts("a reduce-scatter", own, whole)?;
        self.check_parts("a reduce-scatter", own, room)?;
        if !self.pipelines(own) {
            work(0..whole.rows(), whole)?;
            return self.start_reduce_scatter(whole, room, own)?.wait();
        }
        for (rows, distance) in self.rows_of_others(own).into_iter().zip(1..) {
            let term = whole.slice_rows(rows.clone())?;
            work(rows, term)?;
            if self.goes_between_peers() {
                let arriving = self.part(room, self.member_before(distance))?;
                Transfer::run(self, &[term], &[arriving], |transfer| transfer.shift(distance, term, arriving))?;
            }
        }
        if !self.goes_between_peers() {
            Transfer::run(self, &[whole], &[room], |transfer| transfer.all_to_all(whole, room))?;
        }
        work(self.rows_of(self.index(), own), own)?;
        self.wait_for(room)?;
        ops::sum_parts(self.stream(), room.reshape(self.size(), own.len())?, self.index(), own, own)
    }

    /// Matmuls of other sizes may round otherwise, so deterministic mode has one on any transport.
    fn pipelines(self, own: View<'_>) -> bool {
        let options = &self.executor.plan.options;
        let is_worth_it = self.stream().cuda().is_none() || own.rows() >= FEWEST_PIPELINED_ROWS;
        self.size() > 1 && options.overlap && !options.deterministic && is_worth_it
    }

    pub(super) fn goes_between_peers(self) -> bool {
        self.axis == MeshAxis::Tensor && self.executor.plan.exchange.len > 0
    }

    /// Peers' parts travel one by one, starting with the next member's. A collective moves all at once.
    fn rows_of_others(self, own: View<'_>) -> Vec<Range<usize>> {
        if self.goes_between_peers() {
            return (1..self.size()).map(|distance| self.rows_of(self.member_after(distance), own)).collect();
        }
        let own_rows = self.rows_of(self.index(), own);
        let sides = [own_rows.end..self.size() * own.rows(), 0..own_rows.start];
        sides.into_iter().filter(|rows| !rows.is_empty()).collect()
    }

    fn rows_of(self, member: usize, own: View<'_>) -> Range<usize> {
        member * own.rows()..(member + 1) * own.rows()
    }

    pub(super) fn member_after(self, distance: usize) -> usize {
        (self.index() + distance) % self.size()
    }

    pub(super) fn member_before(self, distance: usize) -> usize {
        self.member_after(self.size() - distance)
    }

    pub(super) fn part<'v>(self, whole: View<'v>, member: usize) -> Result<View<'v>> {
        ensure!(whole.len().is_multiple_of(self.size()), "{whole:?} does not split evenly over {} ranks", self.size());
        let len = whole.len() / self.size();
        whole.slice(member * len..(member + 1) * len)
    }

    fn check_parts(self, what: &str, part: View<'_>, whole: View<'_>) -> Result<()> {
        let fits = part.dtype() == whole.dtype() && part.len() * self.size() == whole.len();
        ensure!(
            fits && part.is_contiguous() && whole.is_contiguous(),
            "{what} over {} ranks needs contiguous buffers of one type that split evenly, not {part:?} as a part of {whole:?}",
            self.size()
        );
        Ok(())
    }

    pub(super) fn stream(self) -> &'a Stream {
        self.executor.stream(Lane::Compute)
    }

    /// Marks the time in which the visit can do nothing else.
    pub(super) fn waiting(self) -> OpenSpan<'a> {
        self.stream().span(Activity::Wait, || format!("{} axis, in {}", self.axis, self.unit_name))
    }

    fn wait_for(self, result: View<'_>) -> Result<()> {
        let _span = self.waiting();
        self.stream().take_back(result)
    }
}

impl fmt::Debug for ProcessGroup<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ProcessGroup({} axis, in {})", self.axis, self.unit_name)
    }
}
