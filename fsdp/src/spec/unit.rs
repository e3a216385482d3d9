//! What is declared of a unit and its visits.

use super::activation::Element;
use crate::{MeshAxis, UnitId};

/// One call of a unit on the route of a micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Visit {
    /// The unit's weights can be read.
    Forward(UnitId),
    /// Its weights can be read, and its `main_grad` written.
    Backward(UnitId),
}

impl Visit {
    pub(crate) fn unit(self) -> UnitId {
        let (Self::Forward(unit) | Self::Backward(unit)) = self;
        unit
    }
}

/// A collective that a visit runs itself.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeclaredCollective {
    pub(crate) visit: Visit,
    pub(crate) axis: MeshAxis,
    pub(crate) element: Element,
    pub(crate) len: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct UnitSpec {
    pub(crate) id: UnitId,
    pub(crate) name: String,
    pub(crate) opens: Vec<UnitId>,
    pub(crate) backward_without_weights: bool,
    pub(crate) collectives: Vec<DeclaredCollective>,
    pub(crate) forward_only: bool,
}

impl UnitSpec {
    pub(crate) fn communicates_along(&self, axis: MeshAxis) -> bool {
        self.collectives.iter().any(|collective| collective.axis == axis)
    }
}
