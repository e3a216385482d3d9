//! What a rank does in a visit that it leaves out, if other ranks need its experts there.

use std::sync::Arc;

use flatshard_kernels::Result;

use super::{BackwardUnit, Fsdp, Unit};
use crate::UnitId;

/// A unit's visits on a rank that has no tokens for them. They must run the collectives that the other ranks' visits run
/// along the expert axis, and no others.
pub trait IdleVisits: Send + Sync {
    /// In place of a forward visit.
    fn forward(&self, unit: &Unit<'_>) -> Result<()>;

    /// In place of a backward visit. The forward visit before it may have been a real one.
    fn backward(&self, unit: &BackwardUnit<'_>) -> Result<()>;
}

impl Fsdp {
    /// Lets ranks skip a unit that [communicates](crate::ModelSpec::communicates), as one with fewer micro-batches does.
    /// The engine then runs `visits`.
    pub fn when_idle(&self, unit: UnitId, visits: impl IdleVisits + 'static) -> Result<()> {
        self.spec().unit_spec(unit)?;
        self.executor.idle_visits.borrow_mut().insert(unit.0, Arc::new(visits));
        Ok(())
    }
}
