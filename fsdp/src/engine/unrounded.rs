//! The fp32 values of frozen weights that the compute type has rounded.
//!
//! A frozen parameter has no main weights on the device. Where it was given finer values than its compute weights can
//! hold, each rank keeps its own part of them on the host, so that checkpoints and exports have the original bits.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use flatshard_checkpoints::{self as format, settle};
use flatshard_kernels::Result;

use super::Fsdp;
use crate::checkpoint::Peers;
use crate::layout::Piece;
use crate::mesh::Cut;
use crate::plan::Plan;

/// For each such parameter, the elements that this rank owns.
pub(crate) type Unrounded = BTreeMap<usize, Arc<[f32]>>;

/// The part of a parameter that this rank saves.
pub(crate) fn owned_piece(plan: &Plan, param: usize) -> Option<Piece> {
    plan.layout.piece(param, &plan.range(plan.layout.params[param].bucket, Cut::Owned))
}

impl Fsdp {
    /// A tensor has one type in a checkpoint. So where any rank's part was rounded, the others widen theirs. Collective.
    pub(crate) fn agree_on_unrounded(&mut self, peers: &Peers) -> Result<()> {
        let own: Vec<usize> = self.unrounded.keys().copied().collect();
        let union = settle(peers, "the types of frozen weights", Ok(own), |all| BTreeSet::from_iter(all.concat()))?;
        let widened = union.into_iter().try_for_each(|param| {
            if !self.unrounded.contains_key(&param) {
                let place = |piece: Piece| self.plan().buffers[piece.bucket].main.at(&piece.in_bucket);
                let values =
                    owned_piece(self.plan(), param).map(|piece| self.executor.read_floats(place(piece))).transpose()?;
                self.unrounded.insert(param, values.unwrap_or_default().into());
            }
            Ok(())
        });
        format::together(peers, "the widening of frozen weights", widened)
    }
}
