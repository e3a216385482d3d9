//! Handles on what a [`ModelSpec`](crate::ModelSpec) declares. Each is an index, and a tag that tells it from the
//! same index in another spec.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use flatshard_kernels::Error;

/// Each declaration in the process has its own. So clones of a spec share the ids that they had, and no later ones.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Tag(u64);

impl Tag {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

/// Parameters that are gathered and reduced together, such as one transformer block.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct UnitId(pub(crate) usize, pub(crate) Tag);

/// A parameter, or several [adjacent](crate::ModelSpec::adjacent) ones taken as one matrix.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ParamId(pub(crate) Handle, pub(crate) Tag);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Handle {
    Single(usize),
    Stack(usize),
}

/// A buffer that the engine plans and allocates for the model.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct ActivationId(pub(crate) usize, pub(crate) Tag);

/// Without the tag, which differs from run to run and tells a reader nothing.
macro_rules! debug_without_tag {
    ($($id:ident),+) => {$(
        impl fmt::Debug for $id {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.debug_tuple(stringify!($id)).field(&self.0).finish()
            }
        }
    )+};
}

debug_without_tag!(UnitId, ParamId, ActivationId);

pub(crate) fn foreign(id: impl fmt::Debug) -> Error {
    Error::invalid(format_args!("{id:?} comes from another model: use the ids that this one's `ModelSpec` returned"))
}
