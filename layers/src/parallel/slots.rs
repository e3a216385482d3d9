//! Sizes that do not divide by the tensor-parallel size.
//!
//! Every rank computes with the largest share, so that all have one shape. A rank with a smaller one fills its slot up
//! with zeros. See Note [Odd widths are padded].

use std::ops::Range;

use flatshard_fsdp::{DeviceMesh, MeshAxis};

/// Where a rank's share of some rows or columns goes in a padded matrix.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot {
    /// Of all ranks' shares together.
    pub size: usize,
    pub start: usize,
}

/// For each slot: where this rank's share lies in its parameter, and where in the padded matrix.
pub(crate) fn blocks(slots: &[Slot], mesh: DeviceMesh) -> impl Iterator<Item = [Range<usize>; 2]> {
    let mut end = 0;
    slots.iter().map(move |slot| {
        let len = mesh.share(MeshAxis::Tensor, slot.size).len();
        end += len;
        [end - len..end, slot.start..slot.start + len]
    })
}
