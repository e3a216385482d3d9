//! What is declared of an activation.

use flatshard_kernels::DType;

use crate::{ActivationId, Precision, Visit};

/// The type of an activation's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Element {
    /// That of the compute weights, which the precision decides.
    Compute,
    /// This one, at every precision.
    Fixed(DType),
}

impl Element {
    pub(crate) fn dtype(self, precision: Precision) -> DType {
        match self {
            Self::Compute => precision.dtype(),
            Self::Fixed(dtype) => dtype,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct ActivationSpec {
    pub(super) id: ActivationId,
    pub(crate) name: String,
    pub(crate) element: Element,
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// The only visits that touch it, if it is a saved one.
    pub(crate) visits: Option<Vec<Visit>>,
    pub(crate) lifetime: Lifetime,
}

/// When an activation holds its values. Those of passes and those of generation share their memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lifetime {
    /// From the engine's start.
    Always,
    /// Until the next generation, which leaves it zeroed.
    Pass,
    /// Within one generation, at whose start it is zeroed.
    Generation,
}
