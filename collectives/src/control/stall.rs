//! Deciding that a job has stalled, and which rank is to blame.

use std::time::Duration;

use super::message::{CauseKind, RootCause, Status};
use crate::identity::{Identity, some_of};

/// What the hub knows of one rank that has not left.
pub(super) struct RankState<'a> {
    pub identity: &'a Identity,
    pub status: &'a Status,
    /// The time since its last heartbeat.
    pub silent: Duration,
}

/// How often heartbeats are sent and waits are looked at.
pub(crate) fn tick(timeout: Duration) -> Duration {
    (timeout / 10).clamp(Duration::from_millis(10), Duration::from_millis(500))
}

/// Whether the watcher itself did not run for a long time, as when a whole job is suspended. Then nobody is late.
pub(super) fn overslept(gap: Duration, timeout: Duration) -> bool {
    gap > (timeout / 2).max(4 * tick(timeout))
}

/// `calm` is the time since any rank was last busy: no wait counts for longer than that.
pub(super) fn diagnose(ranks: &[RankState], calm: Duration, timeout: Duration) -> Option<RootCause> {
    let overdue = ranks
        .iter()
        .filter_map(|rank| Some((rank, rank.status.waiting.as_ref()?)))
        .filter(|(_, wait)| wait.time.min(calm) > timeout)
        .max_by_key(|(_, wait)| (!wait.background, wait.time));

    // A stopped rank's last heartbeat may say that it waits, so silence comes first.
    let silence = if overdue.is_some() { timeout / 2 } else { timeout };
    if let Some(stopped) = ranks.iter().find(|rank| rank.silent > silence) {
        let witness = ranks.iter().min_by_key(|rank| rank.silent)?;
        return Some(stopped_answering(stopped.identity, witness.status, timeout));
    }

    let (witness, wait) = overdue?;
    let absent: Vec<_> = ranks
        .iter()
        .filter(|rank| rank.status.waiting.as_ref().is_none_or(|own| own.background && !wait.background))
        .map(|rank| rank.identity)
        .collect();
    let seconds = timeout.as_secs_f64();
    let at_step = witness.status.at_step();
    let message = if absent.is_empty() {
        let mut waits: Vec<_> =
            ranks.iter().filter_map(|r| Some((&r.status.waiting.as_ref()?.what, r.identity))).collect();
        waits.sort_by_key(|(what, _)| *what);
        waits.dedup_by_key(|(what, _)| *what);
        format!(
            "every rank has waited for {seconds} s{at_step}: {}; the ranks run different collectives, or a GPU or \
             the network has stopped",
            some_of(waits.iter().map(|(what, who)| format!("{who} in {what}")))
        )
    } else {
        format!(
            "{} did not join {} within {seconds} s{at_step}; if it is only slow, raise the timeout (--timeout)",
            some_of(absent),
            wait.what
        )
    };
    Some(RootCause { kind: CauseKind::Stalled, message })
}

/// `witness` is a rank that still runs: it knows the step and the collective better than an old heartbeat.
pub(super) fn stopped_answering(who: &Identity, witness: &Status, timeout: Duration) -> RootCause {
    let place = match &witness.waiting {
        Some(wait) => format!("{}, and did not finish {}", witness.at_step(), wait.what),
        None => witness.place(),
    };
    let message = format!(
        "{who} stopped answering for {} s{place}; its process is stopped, or its host or network is down",
        timeout.as_secs_f64()
    );
    RootCause { kind: CauseKind::Stalled, message }
}

pub(super) fn died(who: &Identity, witness: &Status) -> RootCause {
    RootCause { kind: CauseKind::Gone(who.rank), message: format!("{who} died{}", witness.place()) }
}

pub(crate) fn left_early(who: &Identity, what: &str, witness: &Status) -> RootCause {
    RootCause {
        kind: CauseKind::Gone(who.rank),
        message: format!("{who} ended without joining {what}{}, as every rank must", witness.at_step()),
    }
}
