//! All that this rank saves, in host memory: a copy, or what is offloaded where it lies.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use flatshard_checkpoints::{Piece, TensorBox, WEIGHTS};
use flatshard_kernels::internal::{DeviceInternals, StreamInternals};
use flatshard_kernels::{DType, Device, Event, HostBuffer, HostTensor, Result, Stream, View, ensure};

use super::names::{state_name, weights_name};
use crate::boxes::Boxes;
use crate::plan::{HOST_START, Plan, Region};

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
    /// `None` if it is offloaded, and in one piece.
    in_buffer: Option<Range<usize>>,
    /// Saved in place of what the buffer holds.
    unrounded: Option<Arc<[f32]>>,
    /// A frozen parameter may be a mask, and an optimizer may start a state at infinity.
    must_be_finite: bool,
}

/// Allocated once, and filled again for each save.
pub(crate) struct Snapshot {
    parts: Vec<Part>,
    buffer: HostBuffer,
    offloaded: HostTensor,
    /// After the update that it shows.
    taken: Event,
}

/// The elements that a rank owns of one box.
#[derive(Clone)]
struct BoxPart {
    tensor_box: TensorBox,
    /// The first of them, counted through the box.
    start: u64,
    /// Where they lie among all that the rank owns of the tensor.
    ranges: Vec<Range<usize>>,
}

impl BoxPart {
    fn empty(tensor_box: TensorBox) -> Self {
        Self { tensor_box, start: 0, ranges: Vec::new() }
    }
}

/// One for each box that some `local` elements reach.
fn by_box(boxes: &Boxes, shape: &[u64], local: Range<usize>) -> Vec<BoxPart> {
    let mut parts = Vec::from_iter(boxes.tensor_boxes(shape).map(BoxPart::empty));
    for run in boxes.runs(local) {
        let BoxPart { start, ranges, .. } = &mut parts[run.in_box];
        match ranges.last_mut() {
            Some(last) if last.end == run.offsets.start => last.end = run.offsets.end,
            Some(_) => ranges.push(run.offsets),
            None => {
                *start = boxes.count_in_box_before(run.in_box, run.in_tensor.start) as u64;
                ranges.push(run.offsets);
            }
        }
    }
    parts.retain(|part| !part.ranges.is_empty());
    parts
}

impl Snapshot {
    /// Each element has one owner, so replicas share the writing, and nothing is written twice.
    pub fn new(plan: &Plan, device: &Device, offloaded: &HostTensor, state_names: &[String]) -> Result<Self> {
        let mut parts = Vec::new();
        let mut bytes = 0;
        for param in plan.spec.params().filter(|param| !param.is_base) {
            let bucket = plan.layout.params[param.index].bucket;
            let buffers = &plan.buffers[bucket];
            let shape: Vec<u64> = param.shape.iter().map(|&side| side as u64).collect();
            let owned = plan.owned_piece(param.index);
            let boxes = match &owned {
                Some(piece) => by_box(&plan.layout.boxes[param.index], &shape, piece.local.clone()),
                // A parameter without elements has no owner, and must still be listed.
                None if param.elements() == 0 => vec![BoxPart::empty(TensorBox::whole(&shape))],
                None => continue,
            };
            let nothing = |dtype| Region { offset: 0, len: 0, dtype };
            let main =
                owned.as_ref().map_or(nothing(buffers.main.region.dtype), |piece| buffers.main.at(&piece.in_bucket));
            let mut tensors = vec![(weights_name(param), main)];
            for (number, state) in plan.optimizer.states.iter().enumerate() {
                if !param.frozen && state.is_of(param.index) {
                    let region = owned.as_ref().and_then(|piece| buffers.states[number].at(piece));
                    tensors.push((state_name(&state_names[number], param), region.unwrap_or(nothing(state.dtype))));
                }
            }
            for (name, region) in tensors {
                for BoxPart { tensor_box, start, ranges } in boxes.iter().cloned() {
                    let len = ranges.iter().map(Range::len).sum::<usize>() * region.dtype.size();
                    let in_buffer = (!region.is_on_host() || ranges.len() > 1).then_some(bytes..bytes + len);
                    bytes = in_buffer.as_ref().map_or(bytes, |taken| taken.end.next_multiple_of(256));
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
        Ok(Self { parts, buffer, offloaded: offloaded.clone(), taken: device.new_event()? })
    }

    /// If so, nothing may change that memory until its pieces are written.
    pub fn reads_offloaded(&self) -> bool {
        self.parts.iter().any(|part| part.in_buffer.is_none())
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
            let Some(mut offset) = part.in_buffer.as_ref().map(|taken| taken.start) else { continue };
            for range in &part.ranges {
                let region = part.region.slice(range.clone());
                self.buffer.copy_from(stream, read(region)?, offset)?;
                offset += region.bytes().len();
            }
        }
        stream.record(&self.taken)
    }

    /// Waits for the copies.
    pub fn pieces(&self) -> Result<Vec<Piece<'_>>> {
        self.taken.synchronize()?;
        let bytes = self.buffer.bytes()?;
        let mut pieces = Vec::new();
        for part in &self.parts {
            let piece = match (&part.unrounded, &part.in_buffer) {
                (Some(values), _) => {
                    Piece { dtype: DType::F32, data: bytemuck::cast_slice(values), ..part.piece.clone() }
                }
                (None, Some(taken)) => Piece { data: &bytes[taken.clone()], ..part.piece.clone() },
                (None, None) => {
                    let at = part.region.slice(part.ranges[0].clone()).bytes();
                    // SAFETY: the last update has ended, and all that writes these bytes first waits for the save.
                    let data = unsafe { self.offloaded.bytes(at.start - HOST_START..at.end - HOST_START) };
                    Piece { data, ..part.piece.clone() }
                }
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
