//! What the peer transport adds to a plan.

use flatshard_kernels::ops::{BLOCK, MAX_OWNERS, STAGED_ROWS};
use flatshard_kernels::{Result, ensure};

use super::arena::ALIGNMENT;
use super::{Placements, Plan, Reduction, Route};
use crate::layout::{Layout, ParamInfo};
use crate::mesh::{Axis, ParamKind, Placement};
use crate::{MeshAxis, ModelSpec, Options, Transport};

/// The fp32 elements of a product that is made before it is added to its owners. So many keep a GPU's matmul busy.
const STAGED_PRODUCT: usize = 1 << 24;

/// The fp32 elements in which a visit's gradients may wait to be added to their owners: room for all that the caller's
/// kernels write, which may be open at once, and for some rows of one more product.
pub(super) fn local_grads_len(spec: &ModelSpec, layout: &Layout, placements: &[Placements], route: &Route) -> usize {
    let goes_to_owners = |bucket: usize| placements[bucket].reduction == Reduction::IntoOwners;
    let has_kernels = |param: usize| spec.params[param].has_gradient_kernels;
    let for_kernels = |bucket: usize| -> usize {
        let written = layout.buckets[bucket].params.iter().filter(|&&param| has_kernels(param));
        written.map(|&param| layout.params[param].padded_len().next_multiple_of(BLOCK)).sum()
    };
    let of_visits = route.visits.iter().map(|planned| -> usize {
        planned.grads.iter().map(|used| used.bucket).filter(|&bucket| goes_to_owners(bucket)).map(for_kernels).sum()
    });

    // The others' products fit into their own room for kernels.
    let singles = layout.params.iter().enumerate().filter(|&(param, _)| !has_kernels(param));
    let stacks =
        layout.stacks.iter().zip(&spec.stacks).filter(|(_, stack)| !stack.members.iter().all(|&m| has_kernels(m)));
    let matrices = singles.map(|(_, info)| info).chain(stacks.map(|(info, _)| info));
    let for_product = |info: &ParamInfo| info.range().len().min(STAGED_PRODUCT.max(STAGED_ROWS * info.cols));
    let of_products = matrices.filter(|info| goes_to_owners(info.bucket)).map(for_product);
    of_visits.max().unwrap_or(0) + of_products.max().unwrap_or(0)
}

/// The most bytes of activations that go to a peer at once. More would only take memory.
const LARGEST_SLOT: usize = 64 << 20;
/// For a collective that is larger than any declared.
const SMALLEST_SLOT: usize = 4096;

/// Two slots for one rank's part of the largest collective along the tensor axis, if those go between peers.
pub(crate) fn exchange_bytes(spec: &ModelSpec, options: &Options) -> usize {
    let declared =
        spec.units.iter().flat_map(|unit| &unit.collectives).filter(|declared| declared.axis == MeshAxis::Tensor);
    let largest =
        declared.map(|declared| declared.len.saturating_mul(declared.element.dtype(options.precision).size())).max();
    let largest = largest.filter(|_| options.transport == Transport::Peer && options.tensor_parallel > 1);
    let slot =
        |bytes: usize| (bytes / options.tensor_parallel).clamp(SMALLEST_SLOT, LARGEST_SLOT).next_multiple_of(ALIGNMENT);
    2 * largest.map_or(0, slot)
}

impl Plan {
    /// Whether ranks map each other's memory: the transport is that, and something is sharded or exchanged.
    pub(crate) fn has_peers(&self) -> bool {
        let is_sharded = |placements: &Placements| {
            placements.reduction == Reduction::IntoOwners
                || (placements.weights == Placement::Shard && !placements.has_weights_on_host)
                || (placements.weights, placements.state) == (Placement::Replicate, Placement::Shard)
        };
        self.options.transport == Transport::Peer && (self.exchange.len > 0 || self.placements.iter().any(is_sharded))
    }

    /// Whether matmuls add into other ranks' shards. Under [`Transport::Peer`] they do, unless the strategy keeps whole
    /// gradients, or the gradients are offloaded, travel in bf16 or are summed in a fixed order.
    pub fn adds_into_peers(&self) -> bool {
        (0..self.placements.len()).any(|bucket| self.goes_to_owners(bucket))
    }

    pub(crate) fn goes_to_owners(&self, bucket: usize) -> bool {
        self.placements[bucket].reduction == Reduction::IntoOwners
    }

    pub(super) fn check_peers(&self) -> Result<()> {
        let peers = self.mesh.size(Axis::DpShard(ParamKind::Dense));
        ensure!(
            !self.has_peers() || peers <= MAX_OWNERS,
            "the peer transport joins at most {MAX_OWNERS} ranks of one node, and {peers} shard this model; make each node \
             a replica, or use the transport `collectives`"
        );
        Ok(())
    }
}
