//! The kinds of collective, one call of one, and their counts.

use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use flatshard_kernels::internal::{StreamInternals, ViewInternals};
use flatshard_kernels::{DType, Result, Stream, Tensor, View, ensure};

/// A kind of collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Collective {
    /// Every member gets every member's part.
    AllGather,
    /// Every member gets the sum of its part.
    ReduceScatter,
    /// Every member gets the sum of the whole.
    AllReduce,
    /// Every member gets its part from every member.
    AllToAll,
}

impl fmt::Display for Collective {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllReduce => "all-reduce",
            Self::AllToAll => "all-to-all",
        })
    }
}

/// The collectives that one rank has queued in a group. A group of one member sends nothing, and counts nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    counts: [u64; 4],
    bytes: [u64; 4],
}

impl Traffic {
    /// How many of this kind.
    pub fn count(&self, kind: Collective) -> u64 {
        self.counts[kind as usize]
    }

    /// The bytes that this rank sends in a ring: (n − 1) / n of the larger buffer, and twice that in an all-reduce.
    pub fn bytes(&self, kind: Collective) -> u64 {
        self.bytes[kind as usize]
    }

    /// The bytes of all kinds.
    pub fn total_bytes(&self) -> u64 {
        self.bytes.iter().sum()
    }

    pub(crate) fn add(&mut self, call: &Call) {
        self.counts[call.kind as usize] += 1;
        self.bytes[call.kind as usize] += call.bytes_sent();
    }
}

/// One collective, checked. It keeps its buffers alive.
pub(crate) struct Call {
    pub kind: Collective,
    /// Such as "the all-gather of layers.7".
    pub label: Arc<str>,
    pub send: Tensor,
    pub recv: Tensor,
    pub members: usize,
    /// This rank's place among them.
    pub index: usize,
    /// Of an all-to-all with unequal parts: the elements from each member to each.
    splits: Option<Vec<Vec<usize>>>,
}

impl Call {
    /// `place` is this rank's index in the group, and the group's size.
    pub fn new(
        kind: Collective,
        stream: &Stream,
        send: View,
        recv: View,
        what: &str,
        place: (usize, usize),
        splits: Option<&[Vec<usize>]>,
    ) -> Result<Self> {
        let label = format!("the {kind} of {what}");
        let (index, members) = place;
        stream.check_views(&label, &[send], &[recv])?;
        ensure!(send.is_contiguous() && recv.is_contiguous(), "{label}: {send:?} and {recv:?} must be contiguous");
        ensure!(send.dtype() == recv.dtype(), "{label}: {send:?} and {recv:?} must have one type");
        if matches!(kind, Collective::ReduceScatter | Collective::AllReduce) {
            let summable = matches!(send.dtype(), DType::F32 | DType::I64);
            ensure!(
                summable,
                "{label}: sums travel as fp32 or i64, not {}; use an all-to-all and add in fp32",
                send.dtype()
            );
        }
        let own_part_of = |part: View, whole: View| part.address() == whole.address() + (index * part.bytes()) as u64;
        let (fits, in_place) = match kind {
            Collective::AllGather => (send.len().checked_mul(members) == Some(recv.len()), own_part_of(send, recv)),
            Collective::ReduceScatter => (recv.len().checked_mul(members) == Some(send.len()), own_part_of(recv, send)),
            Collective::AllReduce => (true, true),
            Collective::AllToAll => (send.len() == recv.len() && send.len().is_multiple_of(members), false),
        };
        if let Some(splits) = splits {
            let is_square = splits.len() == members && splits.iter().all(|sent| sent.len() == members);
            ensure!(is_square, "{label}: the sizes of its parts must be {members} lists of {members}");
            let sent = splits[index].iter().copied().fold(0, usize::saturating_add);
            let received = splits.iter().map(|sent| sent[index]).fold(0, usize::saturating_add);
            ensure!(
                [send.len(), recv.len()] == [sent, received],
                "{label}: this rank sends {sent} elements and receives {received}, not {send:?} and {recv:?}"
            );
        } else {
            ensure!(fits, "{label}: {send:?} and {recv:?} do not split evenly over {members} ranks");
        }
        let send = send.reshape(1, send.len())?;
        let recv = recv.reshape(1, recv.len())?;
        let allowed =
            if kind == Collective::AllToAll { "" } else { ", unless the smaller is this rank's part of the larger" };
        ensure!(in_place || !send.overlaps(recv), "{label}: the buffers may not overlap{allowed}");
        // SAFETY: a backend queues all its work on them now, in the order of `stream`.
        let (send, recv) = unsafe { (send.to_tensor(), recv.to_tensor()) };
        Ok(Self { kind, label: label.into(), send, recv, members, index, splits: splits.map(<[_]>::to_vec) })
    }

    pub fn dtype(&self) -> DType {
        self.send.view().dtype()
    }

    /// The size of the larger buffer.
    pub fn whole_bytes(&self) -> usize {
        self.send.view().bytes().max(self.recv.view().bytes())
    }

    /// What each rank sends in a ring.
    pub fn bytes_sent(&self) -> u64 {
        if self.is_unequal() {
            return (self.send.view().bytes() - self.sent_part(self.index, self.index).len()) as u64;
        }
        let passes = if self.kind == Collective::AllReduce { 2 } else { 1 };
        let members = self.members as u128;
        (passes * self.whole_bytes() as u128 * (members - 1) / members) as u64
    }

    pub fn is_unequal(&self) -> bool {
        self.splits.is_some()
    }

    /// The size of the longest part. In an all-reduce the last parts may be shorter, or empty.
    pub fn part_bytes(&self) -> usize {
        let element = self.dtype().size();
        match &self.splits {
            Some(splits) => splits.iter().flatten().max().unwrap_or(&0) * element,
            None => (self.whole_bytes() / element).div_ceil(self.members) * element,
        }
    }

    /// The bytes of one member's whole buffer that are meant for another.
    pub fn sent_part(&self, from: usize, to: usize) -> Range<usize> {
        match &self.splits {
            Some(splits) => self.part_among(splits[from].iter().copied(), to),
            None => self.equal_part(to),
        }
    }

    /// The bytes of this rank's whole buffer that come from a member.
    pub fn received_part(&self, from: usize) -> Range<usize> {
        match &self.splits {
            Some(splits) => self.part_among(splits.iter().map(|sent| sent[self.index]), from),
            None => self.equal_part(from),
        }
    }

    fn equal_part(&self, member: usize) -> Range<usize> {
        let start_of = |member: usize| (member * self.part_bytes()).min(self.whole_bytes());
        start_of(member)..start_of(member + 1)
    }

    fn part_among(&self, mut lengths: impl Iterator<Item = usize>, member: usize) -> Range<usize> {
        let element = self.dtype().size();
        let start = lengths.by_ref().take(member).sum::<usize>() * element;
        start..start + lengths.next().unwrap_or(0) * element
    }

    /// Everything that the members must agree on.
    pub fn description(&self) -> String {
        if let Some(splits) = &self.splits {
            let mut hasher = DefaultHasher::new();
            splits.hash(&mut hasher);
            return format!(
                "{} ({} in parts whose sizes hash to {:08x})",
                self.label,
                self.dtype(),
                hasher.finish() as u32
            );
        }
        format!("{} ({} × {})", self.label, self.whole_bytes() / self.dtype().size(), self.dtype())
    }
}
