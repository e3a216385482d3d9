//! Checking that the members of a communicator are at the same collective.
//!
//! # Note [One order of collectives]
//!
//! A communicator pairs its members' n-th calls, whatever they are. NCCL would gather one model's shard beside
//! another's, and report success. Three rules keep the pairs right:
//!
//! 1. An engine's collectives follow from its plan, so they come in one order on all ranks.
//! 2. A rank makes an exchange whenever it turns to another engine, or starts something new with one.
//! 3. An exchange completes only if the members of each communicator have queued the same collectives on it.
//!
//! So between two exchanges, all ranks work through the list of one engine, from the same place. A rank that is past
//! the place where another waits in an exchange can never join that. Its heartbeat shows this long before the timeout.

use std::cmp::Ordering;
use std::collections::HashMap;

use super::message::{CauseKind, Issued, RootCause};
use crate::identity::RankTable;

/// For each communicator, the first of its members that came to an exchange, and what that one had queued.
#[derive(Default)]
pub(super) struct Positions(HashMap<u64, (usize, Issued)>);

impl Positions {
    /// For a rank that has come to the exchange, which messages call `what`.
    pub fn arrive(
        &mut self,
        rank: usize,
        issued: &[Issued],
        what: &str,
        rank_table: &RankTable,
    ) -> Result<(), RootCause> {
        for own in issued {
            let (first, theirs) = *self.0.entry(own.communicator).or_insert((rank, *own));
            match own.count.cmp(&theirs.count) {
                Ordering::Less => return Err(owes(rank, first, what, rank_table)),
                Ordering::Greater => return Err(owes(first, rank, what, rank_table)),
                Ordering::Equal if own.hash != theirs.hash => {
                    return Err(out_of_step(format!(
                        "{} and {} ran different collectives before {what}",
                        rank_table.get(first),
                        rank_table.get(rank)
                    )));
                }
                Ordering::Equal => {}
            }
        }
        Ok(())
    }

    /// Notes where a rank has ended. Of several, the one that did least counts.
    pub fn leave(&mut self, rank: usize, issued: &[Issued]) {
        for own in issued {
            let least = self.0.entry(own.communicator).or_insert((rank, *own));
            if own.count < least.1.count {
                *least = (rank, *own);
            }
        }
    }

    /// A rank that has stopped short of a collective among `issued`.
    pub fn overtaken_by(&self, issued: &[Issued]) -> Option<usize> {
        issued.iter().find_map(|own| {
            let (rank, theirs) = self.0.get(&own.communicator)?;
            (own.count > theirs.count).then_some(*rank)
        })
    }
}

pub(super) fn owes(behind: usize, ahead: usize, what: &str, rank_table: &RankTable) -> RootCause {
    out_of_step(format!(
        "{} came to {what} without the collectives that {} has started. A rank that skips visits or has fewer \
         micro-batches joins theirs only at its step's next call: call `Step::catch_up` on every rank first, when each has started \
         all the micro-batches that it announced, or none has and all have started equally many",
        rank_table.get(behind),
        rank_table.get(ahead)
    ))
}

pub(super) fn out_of_step(how: String) -> RootCause {
    RootCause { kind: CauseKind::Disagreement, message: format!("ranks are out of step: {how}") }
}
