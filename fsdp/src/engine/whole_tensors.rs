//! What an optimizer sees beyond its shard: sums over whole tensors, and whole matrices on the ranks that own them.
//!
//! Each element of a matrix leaves from the one rank that would save it, whatever the strategy and the mesh. One
//! all-to-all takes a wave's elements to their owners, and another takes them back.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use flatshard_kernels::ops::ExactSum;
use flatshard_kernels::{Result, View};

use super::executor::Executor;
use super::memory::Views;
use crate::boxes::Boxes;
use crate::layout::Layout;
use crate::mesh::{Axis, Mesh, Placement};
use crate::plan::{Job, Plan, Region, Wave};
use crate::{Matrices, MeshAxis};

impl Executor {
    /// Sums a wave's sums over the ranks, and waits for them.
    pub(super) fn take_sums(&self, wave: &Wave, views: Views<'_>) -> Result<Vec<f64>> {
        if wave.sums.is_empty() {
            return Ok(Vec::new());
        }
        let accumulators = views.write(self.plan.update.sums.slice(0..wave.sum_count() * ExactSum::LEN))?;
        self.groups[&Axis::WORLD].all_reduce(views.stream, accumulators, "the optimizer's sums")?;
        let words: Vec<i64> = views.stream.read(accumulators)?;
        views.stream.write(accumulators, &vec![0i64; words.len()])?;
        Ok(words.chunks(ExactSum::LEN).map(ExactSum::value).collect())
    }
}

/// Elements that lie end to end as they arrive, and in a job's matrices as `rows` runs, one below the other.
#[derive(Clone, Copy)]
struct Block {
    arrived_at: usize,
    first: usize,
    len: usize,
    rows: usize,
}

/// One rank's part in moving a wave's matrices.
pub(super) struct MatrixRoutes {
    wave: usize,
    /// The elements from each rank to each, on the way to the owners.
    splits_there: Vec<Vec<usize>>,
    splits_back: Vec<Vec<usize>>,
    /// This rank's parts of the directions, in the order in which they leave.
    leaving: Vec<Region>,
    /// By the index of each job that it owns.
    own_jobs: Vec<(usize, Vec<Block>)>,
}

impl MatrixRoutes {
    /// One for each wave.
    pub(super) fn all(plan: &Plan) -> Result<Vec<Self>> {
        let has_jobs = plan.update.waves.iter().any(|wave| !wave.jobs.is_empty());
        let members = if has_jobs { plan.mesh.members(Axis::WORLD) } else { Vec::new() };
        let meshes = Vec::from_iter(members.into_iter().map(|rank| plan.mesh.seen_by(rank)));
        let boxes_of = |mesh: &Mesh| [MeshAxis::Tensor, MeshAxis::Expert].map(|axis| mesh.index(axis));
        let mut layouts = HashMap::new();
        for mesh in &meshes {
            if let Entry::Vacant(entry) = layouts.entry(boxes_of(mesh)) {
                entry.insert(Layout::new(&plan.spec, &plan.options, mesh)?);
            }
        }
        let ranks = Vec::from_iter(meshes.iter().map(|mesh| (mesh, &layouts[&boxes_of(mesh)])));
        Ok((0..plan.update.waves.len()).map(|wave| Self::new(plan, wave, &ranks)).collect())
    }

    fn new(plan: &Plan, index: usize, ranks: &[(&Mesh, &Layout)]) -> Self {
        let wave = &plan.update.waves[index];
        let own = ranks.iter().position(|(mesh, _)| mesh.rank() == plan.mesh.rank()).unwrap_or(0);
        let mut by_owner = Vec::from_iter(wave.jobs.iter().enumerate());
        by_owner.sort_by_key(|(_, job)| job.owner);
        let own_jobs = by_owner.iter().filter(|(_, job)| job.owner == own).map(|&(number, _)| (number, Vec::new()));
        let mut own_jobs = Vec::from_iter(own_jobs);

        let mut there = vec![vec![0; ranks.len()]; ranks.len()];
        let mut leaving = Vec::new();
        let mut arrived = 0;
        for (from, &(mesh, layout)) in ranks.iter().enumerate() {
            for &(number, job) in &by_owner {
                let local = owned_part(job, mesh, layout);
                there[from][job.owner] += local.len();
                let info = layout.params[job.param];
                if from == own && !local.is_empty() {
                    let in_bucket = info.offset + local.start..info.offset + local.end;
                    leaving.extend(wave.direction(info.bucket).map(|direction| direction.at(&in_bucket)));
                }
                if let Some((_, blocks)) = own_jobs.iter_mut().find(|(own, _)| *own == number) {
                    add_blocks(blocks, job, &layout.boxes[job.param], local.clone(), arrived);
                    arrived += local.len();
                }
            }
        }
        let back = (0..ranks.len()).map(|from| there.iter().map(|sent| sent[from]).collect()).collect();
        Self { wave: index, splits_there: there, splits_back: back, leaving, own_jobs }
    }

    /// Has `transform` change each of the wave's matrices on its owner, and leaves the results in the directions.
    pub(super) fn transform(
        &self,
        executor: &Executor,
        views: Views<'_>,
        mut transform: impl FnMut(&Matrices<'_>) -> Result<()>,
    ) -> Result<()> {
        let plan = &executor.plan;
        let update = &plan.update;
        let wave = &update.waves[self.wave];
        let stream = views.stream;
        let mut transform = |job: &Job, values: Region| {
            let workspace = job.matrices.len() * plan.optimizer.of_param(job.param).workspace_bytes.unwrap_or(0);
            transform(&Matrices {
                stream,
                param: &plan.spec.params[job.param],
                indices: job.matrices.clone(),
                values: views.lend_mut(values)?.reshape(job.matrices.len() * job.shape[0], job.shape[1])?,
                workspace: views.lend_mut(update.workspace.slice(0..workspace))?,
            })
        };
        if self.splits_there.len() == 1 {
            for (job, &in_place) in wave.jobs.iter().zip(&self.leaving) {
                let values = if update.whole.len == 0 { in_place } else { update.whole.slice(0..in_place.len) };
                stream.copy(views.read(in_place)?, views.write(values)?)?;
                transform(job, values)?;
                stream.copy(views.read(values)?, views.write(in_place)?)?;
            }
            return Ok(());
        }
        if wave.jobs.is_empty() {
            return Ok(());
        }

        let everyone = &executor.groups[&Axis::WORLD];
        let at_shards = views.write(update.at_shards.slice(0..self.leaving.iter().map(|part| part.len).sum()))?;
        let at_owner = views.write(update.at_owner.slice(0..self.splits_back[everyone.index()].iter().sum()))?;
        self.for_each_part(views, at_shards, |part, packed| stream.copy(part, packed))?;
        everyone.unequal_all_to_all(stream, at_shards, at_owner, &self.splits_there, "the optimizer's matrices")?;
        for (number, blocks) in &self.own_jobs {
            let job = &wave.jobs[*number];
            let whole = update.whole.slice(0..job.elements().len());
            let pairs = blocks.iter().map(|block| block.views(at_owner, views.write(whole)?, job.shape[1]));
            let pairs = pairs.collect::<Result<Vec<_>>>()?;
            pairs.iter().try_for_each(|&[arrived, placed]| stream.copy(arrived, placed))?;
            transform(job, whole)?;
            pairs.iter().try_for_each(|&[arrived, placed]| stream.copy(placed, arrived))?;
        }
        everyone.unequal_all_to_all(stream, at_owner, at_shards, &self.splits_back, "the transformed matrices")?;
        self.for_each_part(views, at_shards, |part, packed| stream.copy(packed, part))?;
        wave.spreading(plan).try_for_each(|call| executor.communicate(call, views))
    }

    /// With each of this rank's parts, and its place in `at_shards`.
    fn for_each_part(
        &self,
        views: Views<'_>,
        at_shards: View<'_>,
        copy: impl Fn(View, View) -> Result<()>,
    ) -> Result<()> {
        let mut end = 0;
        for &part in &self.leaving {
            end += part.len;
            copy(views.write(part)?, at_shards.slice(end - part.len..end)?)?;
        }
        Ok(())
    }
}

/// The elements of a job that a rank owns, counted through its boxes.
fn owned_part(job: &Job, mesh: &Mesh, layout: &Layout) -> Range<usize> {
    let bucket = &layout.buckets[layout.params[job.param].bucket];
    let Some(piece) = layout.piece(job.param, &mesh.range(Placement::FullShard, bucket.kind, bucket.len)) else {
        return 0..0;
    };
    let within = |in_tensor| layout.boxes[job.param].count_before(in_tensor).clamp(piece.local.start, piece.local.end);
    within(job.elements().start)..within(job.elements().end)
}

/// For some `local` elements that arrive end to end. Those of a parameter that is split by columns make one block.
fn add_blocks(blocks: &mut Vec<Block>, job: &Job, boxes: &Boxes, local: Range<usize>, arrived: usize) {
    let cols = job.shape[1];
    for run in boxes.runs(local) {
        let first = run.in_tensor.start - job.elements().start;
        let block = Block { arrived_at: arrived + run.offsets.start, first, len: run.in_tensor.len(), rows: 1 };
        let continues = |last: &&mut Block| {
            let is_below =
                last.len == block.len && last.first + last.rows * cols == first && first % cols + block.len <= cols;
            is_below && last.arrived_at + last.rows * last.len == block.arrived_at
        };
        match blocks.last_mut().filter(continues) {
            Some(last) => last.rows += 1,
            None => blocks.push(block),
        }
    }
}

impl Block {
    /// Where it lies in `at_owner`, and in `whole`, whose matrices have so many `cols`.
    fn views<'a>(self, at_owner: View<'a>, whole: View<'a>, cols: usize) -> Result<[View<'a>; 2]> {
        let Self { arrived_at, first, len, rows } = self;
        let arrived = at_owner.slice(arrived_at..arrived_at + rows * len)?.reshape(rows, len)?;
        if rows == 1 {
            return Ok([arrived, whole.slice(first..first + len)?]);
        }
        let matrix = whole.reshape(whole.len() / cols, cols)?.slice_rows(first / cols..first / cols + rows)?;
        Ok([arrived, matrix.slice_cols(first % cols..first % cols + len)?])
    }
}
