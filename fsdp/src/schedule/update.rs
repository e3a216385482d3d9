//! The operations of the update, with which every pass's schedule begins. See Note [Updates overlap the next pass].

use super::access::Access;
use super::action::UpdatePart;
use super::collective::Collective;
use super::op::Lane;
use crate::mesh::Placement;
use crate::plan::{Chunk, Plan, Region, Stage, Wave};

/// Each stage's index and part, in order.
pub(super) fn parts(plan: &Plan) -> impl Iterator<Item = (usize, UpdatePart)> {
    plan.update.stages.iter().enumerate().flat_map(|(index, stage)| {
        let parts: &[_] = match stage {
            Stage::Prepare(_) | Stage::Update(_) if plan.update.is_staged => {
                &[UpdatePart::Upload, UpdatePart::Work, UpdatePart::Download]
            }
            _ => &[UpdatePart::Work],
        };
        parts.iter().map(move |&part| (index, part))
    })
}

impl UpdatePart {
    pub(super) fn lane(self) -> Lane {
        match self {
            Self::Upload => Lane::Upload,
            Self::Work => Lane::Update,
            Self::Download => Lane::Download,
        }
    }

    /// Each is from one region to another.
    pub(crate) fn copies(self, stage: &Stage) -> &[[Region; 2]] {
        match (self, stage) {
            (Self::Upload, Stage::Prepare(chunk) | Stage::Update(chunk)) => &chunk.uploads,
            (Self::Download, Stage::Prepare(chunk) | Stage::Update(chunk)) => &chunk.downloads,
            _ => &[],
        }
    }

    pub(super) fn describe(self, plan: &Plan, stage: &Stage) -> String {
        let work = match stage {
            Stage::Prepare(chunk) => format!("the start of the update of {}", plan.unit_name(chunk.bucket)),
            Stage::Update(chunk) => format!("the update of {}", plan.unit_name(chunk.bucket)),
            Stage::Exchange(wave) => {
                let (first, _) = plan.update.waves[*wave].buckets[0];
                format!("the update of whole tensors from {} on", plan.unit_name(first))
            }
        };
        match self {
            Self::Upload => format!("the upload for {work}"),
            Self::Work => work,
            Self::Download => format!("the download after {work}"),
        }
    }
}

impl Access {
    pub(super) fn add_update(&mut self, plan: &Plan, stage: &Stage, part: UpdatePart) {
        for &[from, to] in part.copies(stage) {
            self.reads.push(from);
            self.writes.push(to);
        }
        match stage {
            _ if part != UpdatePart::Work => {}
            Stage::Prepare(chunk) => {
                self.add_chunk(plan, chunk);
                self.reads.push(chunk.on_device(plan.buffers[chunk.bucket].main.at(&chunk.range)));
                self.writes.push(plan.update.sums);
            }
            Stage::Exchange(wave) => {
                let update = &plan.update;
                self.writes.extend(update.waves[*wave].buckets.iter().map(|(_, direction)| direction.region));
                self.writes.extend([update.sums, update.at_shards, update.at_owner, update.whole, update.workspace]);
                self.communicates = plan.mesh.world_size() > 1;
            }
            Stage::Update(chunk) => {
                self.add_chunk(plan, chunk);
                let buffers = &plan.buffers[chunk.bucket];
                self.writes.push(chunk.on_device(buffers.main.at(&chunk.range)));
                self.writes.extend(buffers.rounded(&chunk.range).map(|region| chunk.on_device(region)));
            }
        }
    }

    fn add_chunk(&mut self, plan: &Plan, chunk: &Chunk) {
        let Chunk { bucket, range, wave, .. } = chunk;
        self.reads.push(chunk.on_device(plan.main_grad(*bucket).at(range)));
        let states = plan.buffers[*bucket].states.iter().filter_map(|state| state.within(range));
        self.writes.extend(states.map(|region| chunk.on_device(region)));
        let direction = wave.and_then(|wave| plan.update.waves[wave].direction(*bucket));
        self.writes.extend(direction.map(|direction| direction.at(range)));
    }
}

impl Wave {
    /// The all-gathers that take transformed directions from the rank that owns an element to all that update it.
    pub(crate) fn spreading(&self, plan: &Plan) -> impl Iterator<Item = Collective> {
        self.buckets.iter().filter(|_| !self.jobs.is_empty()).filter_map(|&(bucket, direction)| {
            Collective::redistribute(
                plan,
                bucket,
                (direction, Placement::FullShard),
                (direction, plan.placements[bucket].state),
            )
        })
    }
}
