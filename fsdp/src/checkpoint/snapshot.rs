//! A copy in host memory of all that this rank saves.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use flatshard_checkpoints::{Piece, TensorBox, WEIGHTS};
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{DType, Device, HostBuffer, Result, Stream, View, ensure};

use super::names::{state_name, weights_name};
use crate::boxes::Boxes;
use crate::plan::{Plan, Region};

/// For each frozen parameter that the compute type has rounded, the fp32 elements that this rank owns.
pub(crate) type Unrounded = BTreeMap<usize, Arc<[f32]>>;

/// What this rank owns of one box of one tensor.
struct Part {
    /// All but the data.
    piece: Piece<'static>,
    param: usize,
    /// What the rank owns of all the tensor's boxes, and the ranges of that which lie in this one.
    region: Region,
    ranges: Vec<Range<usize>>,
    in_buffer: Range<usize>,
    /// Saved in place of what the buffer holds.
    unrounded: Option<Arc<[f32]>>,
    /// A frozen parameter may be a mask, and an optimizer may start a state at infinity.
    must_be_finite: bool,
}

/// Allocated once, and filled again for each save.
pub(crate) struct Snapshot {
    parts: Vec<Part>,
    buffer: HostBuffer,
}

/// Each box that some `local` elements reach, with the first of them in it, and their ranges.
fn by_box(boxes: &Boxes, shape: &[u64], local: Range<usize>) -> Vec<(TensorBox, u64, Vec<Range<usize>>)> {
    let mut parts =
        Vec::from_iter(boxes.tensor_boxes(shape).map(|tensor_box| (tensor_box, 0, Vec::<Range<usize>>::new())));
    for run in boxes.runs(local) {
        let (_, start, ranges) = &mut parts[run.in_box];
        match ranges.last_mut() {
            Some(last) if last.end == run.offsets.start => last.end = run.offsets.end,
            Some(_) => ranges.push(run.offsets),
            None => {
                *start = boxes.count_in_box_before(run.in_box, run.in_tensor.start) as u64;
                ranges.push(run.offsets);
            }
        }
    }
    parts.retain(|(_, _, ranges)| !ranges.is_empty());
    parts
}

impl Snapshot {
    /// Each element has one owner, so replicas share the writing, and nothing is written twice.
    pub fn new(plan: &Plan, device: &Device, state_names: &[String]) -> Result<Self> {
        let mut parts = Vec::new();
        let mut bytes = 0;
        for param in &plan.spec.params {
            let bucket = plan.layout.params[param.index].bucket;
            let buffers = &plan.buffers[bucket];
            let shape: Vec<u64> = param.shape.iter().map(|&side| side as u64).collect();
            let owned = plan.owned_piece(param.index);
            let boxes = match &owned {
                Some(piece) => by_box(&plan.layout.boxes[param.index], &shape, piece.local.clone()),
                // A parameter without elements has no owner, and must still be listed.
                None if param.elements() == 0 => vec![(TensorBox::whole(&shape), 0, Vec::new())],
                None => continue,
            };
            let state_names = if param.frozen { &[] } else { state_names };
            let states = state_names.iter().zip(&buffers.states);
            let states = states.map(|(state, slice)| (state_name(state, param), slice));
            for (name, slice) in [(weights_name(param), &buffers.main)].into_iter().chain(states) {
                let region = owned.as_ref().map_or(slice.region.slice(0..0), |piece| slice.at(&piece.in_bucket));
                for (tensor_box, start, ranges) in boxes.iter().cloned() {
                    let in_buffer = bytes..bytes + ranges.iter().map(Range::len).sum::<usize>() * region.dtype.size();
                    bytes = in_buffer.end.next_multiple_of(256);
                    parts.push(Part {
                        piece: Piece { region: tensor_box, ..Piece::flat(&name, region.dtype, &shape, start, &[]) },
                        param: param.index,
                        region,
                        ranges,
                        in_buffer,
                        unrounded: None,
                        must_be_finite: !param.frozen && name.starts_with(WEIGHTS),
                    });
                }
            }
        }
        let buffer = device.host_buffer(bytes).map_err(|error| error.context("a checkpoint's snapshot"))?;
        Ok(Self { parts, buffer })
    }

    /// Queues the copies on the stream of the updates: behind the last and before the next, which is all that could
    /// change their sources. So the next step's forward and backward passes run beside them.
    pub fn take<'a>(
        &mut self,
        stream: &Stream,
        read: impl Fn(Region) -> Result<View<'a>>,
        unrounded: &Unrounded,
    ) -> Result<()> {
        for part in &mut self.parts {
            part.unrounded = unrounded.get(&part.param).map(|values| match &part.ranges[..] {
                [all] if all.len() == values.len() => values.clone(),
                ranges => ranges.iter().flat_map(|range| &values[range.clone()]).copied().collect(),
            });
            let mut offset = part.in_buffer.start;
            for range in &part.ranges {
                let region = part.region.slice(range.clone());
                self.buffer.copy_from(stream, read(region)?, offset)?;
                offset += region.bytes().len();
            }
        }
        Ok(())
    }

    /// Waits for the copies.
    pub fn pieces(&self) -> Result<Vec<Piece<'_>>> {
        let bytes = self.buffer.bytes()?;
        let mut pieces = Vec::new();
        for part in &self.parts {
            let piece = match &part.unrounded {
                Some(values) => Piece { dtype: DType::F32, data: bytemuck::cast_slice(values), ..part.piece.clone() },
                None => Piece { data: &bytes[part.in_buffer.clone()], ..part.piece.clone() },
            };
            ensure!(
                !(part.must_be_finite && piece.has_non_finite()),
                "{} holds a value that is not finite; go back to an earlier checkpoint, and lower the learning rate",
                piece.name
            );
            pieces.push(piece);
        }
        Ok(pieces)
    }
}
