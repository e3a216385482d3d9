//! A parameter's gradient under the peer transport: whatever is written is added into its owners' shards.

use flatshard_collectives::Direction;
use flatshard_kernels::ops::{self, BLOCK, ShardedMatrix};
use flatshard_kernels::{Operand, Result, View, ensure};

use super::executor::Executor;
use super::memory::Views;
use crate::layout::ParamInfo;
use crate::mesh::Axis;

#[derive(Clone, Copy)]
pub(super) struct Owners<'a> {
    pub executor: &'a Executor,
    pub views: Views<'a>,
    pub info: ParamInfo,
}

impl<'a> Owners<'a> {
    pub fn add_product(self, dy: Operand<'_>, x: Operand<'_>) -> Result<()> {
        let staging = self.free_room()?;
        self.transfer(None, |matrix| matrix.add_product(self.views.stream, dy, x, staging))
    }

    pub fn add(self, gradient: View<'_>) -> Result<()> {
        self.transfer(None, |matrix| matrix.add(self.views.stream, gradient))
    }

    pub fn add_rows(self, rows: View<'_>, ids: View<'_>) -> Result<()> {
        self.transfer(Some(rows.len()), |matrix| matrix.add_rows(self.views.stream, rows, ids))
    }

    /// Has `kernel` write a local matrix, and adds that. Kernels may be nested, as one that writes two gradients is.
    pub fn add_written(self, kernel: impl FnOnce(View<'_>) -> Result<()>) -> Result<()> {
        let ParamInfo { rows, cols, .. } = self.info;
        let room = self.free_room()?;
        ensure!(rows * cols <= room.len(), "a kernel that writes a gradient may not open the same one again");
        let local = room.slice(0..rows * cols)?.reshape(rows, cols)?;
        if self.executor.perturbation.poison {
            ops::fill(self.views.stream, local, f32::NAN)?;
        }
        let in_use = &self.executor.local_grads_in_use;
        let before = in_use.replace(in_use.get() + room.len().min(local.len().next_multiple_of(BLOCK)));
        let written = kernel(local);
        in_use.set(before);
        written.and_then(|()| self.add(local))
    }

    pub fn free_room(self) -> Result<View<'a>> {
        let all = self.executor.plan.local_grads;
        self.views.lend_mut(all.slice(self.executor.local_grads_in_use.get()..all.len))
    }

    /// `elements` is how many `add` adds, if not the whole matrix.
    fn transfer(self, elements: Option<usize>, add: impl FnOnce(ShardedMatrix<'_>) -> Result<()>) -> Result<()> {
        let Self { executor, views, info } = self;
        let plan = &executor.plan;
        let shard = plan.main_grad(info.bucket).region;
        let kind = plan.layout.buckets[info.bucket].kind;
        let peers = plan.mesh.peers(Axis::DpShard(kind));
        let own = plan.mesh.shard_index(kind);
        let owners: Vec<_> = peers.into_iter().map(|peer| views.owner(peer, shard)).collect::<Result<_>>()?;
        let matrix = ShardedMatrix::new(&owners, own, info.offset, [info.rows, info.cols])?;
        let spread_evenly = |elements: usize| elements * size_of::<f32>() / owners.len() * (owners.len() - 1);
        let bytes = elements.map_or(matrix.remote_bytes(), spread_evenly);
        views.peer_memory()?.transfer(views.stream, Direction::Add, bytes, || add(matrix))
    }
}
