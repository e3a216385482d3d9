//! Queues the peer transport's copies and flags. See Note [Flags].

use flatshard_collectives::Direction;
use flatshard_collectives::internal::{WorldInternals, fill_absent_part};
use flatshard_kernels::internal::StreamSpans;
use flatshard_kernels::{Activity, Result};

use super::executor::Executor;
use super::memory::Views;
use crate::schedule::{Flag, Pull};

impl Executor {
    pub(super) fn signal(&self, flag: Flag, views: Views<'_>) -> Result<()> {
        views.peer_memory()?.signal(views.stream, flag.index(), self.flag_value())
    }

    pub(super) fn await_peers(&self, flag: Flag, views: Views<'_>) -> Result<()> {
        let peers = flag.peers(&self.plan);
        views.peer_memory()?.wait(views.stream, flag.index(), self.flag_value(), &peers, &flag.describe(&self.plan))
    }

    /// All ranks make the same passes, so they agree on it.
    fn flag_value(&self) -> u32 {
        self.passes as u32
    }

    pub(super) fn pull(&self, pull: Pull, views: Views<'_>) -> Result<()> {
        let stream = views.stream;
        let _span = stream.span(Activity::Peer, || format!("copy of {}", self.plan.unit_name(pull.bucket)));
        views.peer_memory()?.transfer(stream, Direction::Read, pull.remote_bytes(), || {
            for copy in pull.copies(&self.plan) {
                let to = views.write(copy.to)?;
                if self.world.is_pretended() {
                    fill_absent_part(stream, views.read(pull.own())?, to)?;
                } else {
                    stream.copy(views.read_from(copy.peer, copy.from)?, to)?;
                }
            }
            Ok(())
        })
    }
}
