//! What the host adds to a pass's totals, and what it checks in their sums. `plan/totals.rs` has their layout.

use flatshard_collectives::internal::WorldInternals;
use flatshard_kernels::{Error, ErrorKind, Result};

use super::executor::Executor;
use super::inputs;
use super::memory::Views;
use crate::mesh::{Axis, ParamKind};
use crate::plan::totals;

impl Executor {
    pub(super) fn write_totals(&self, views: Views<'_>, tokens: i64, wants_to_cancel: bool) -> Result<()> {
        let plan = &self.plan;
        let counts = plan.mesh.counts_replicated(ParamKind::Dense);
        if counts {
            self.host_loss.borrow().add_to(views.stream, views.write(plan.totals.slice(totals::LOSS))?)?;
        }
        let of_visits = self.groups.iter().filter(|(axis, _)| matches!(axis, Axis::Along(_)));
        let checksum = of_visits.map(|(_, group)| group.checksum()).sum();
        self.inputs.add(&tokens);
        let inputs = self.inputs.take_checksum(&plan.mesh);
        let mut words = vec![if counts { tokens } else { 0 }, checksum, inputs, i64::from(wants_to_cancel)];
        words.extend(self.grad_tracker.borrow().touched.iter().map(|&flag| i64::from(flag)));
        let region = plan.totals.slice(totals::TOKENS..totals::TOKENS + words.len());
        views.stream.write(views.write(region)?, &words)
    }

    pub(super) fn check_totals(&self, sums: &[i64]) -> Result<()> {
        // Flags that a failure has set may have let another rank go on with incomplete gradients.
        if self.plan.has_peers() {
            self.world.check()?;
        }
        if sums[totals::CHECKSUM] != 0 {
            let message =
                "ranks ran different collectives inside their visits: give all the same kinds and sizes, in one order";
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        if sums[totals::INPUTS] != 0 && !self.world.is_pretended() {
            return Err(inputs::differ("were given different data or gradients, or counted different tokens"));
        }
        Ok(())
    }
}
