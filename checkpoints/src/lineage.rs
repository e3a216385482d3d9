//! Which checkpoints a checkpoint descends from.
//!
//! A run is started once, and again at each load. Its checkpoints form a tree, whose edges are these starts:
//!
//! ```text
//! start a:  2 ── 4 ── 6 ── 8
//!                └─ start b:  5 ── 7        the lineage of step 7 is [a up to 4, b up to 7]
//! ```
//!
//! A lineage names whole stretches, so it still knows its ancestors when those between them were removed.

use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// One stretch of a line: the steps that one job took after one start.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    /// What no other start has.
    pub id: String,
    /// Milliseconds since 1970, but always after the starts that it knew of, whatever the clocks say.
    pub time: u64,
    /// The last of its steps that belongs to the line.
    pub step: u64,
}

/// A place in a run's tree of checkpoints.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    run: String,
    earlier: Vec<Start>,
    latest: Start,
}

impl Lineage {
    /// Step 0 of a new run.
    pub fn new_run() -> Self {
        Self { run: random_id(), earlier: Vec::new(), latest: Start { id: random_id(), time: now(), step: 0 } }
    }

    /// A manifest without starts is from a run's only line, whose one start goes by the run's id.
    pub(crate) fn from_manifest(run: &str, starts: &[Start], step: u64) -> Self {
        let (latest, earlier) = match starts.split_last() {
            Some((latest, earlier)) => (Start { step, ..latest.clone() }, earlier.to_vec()),
            None => (Start { id: run.into(), time: 0, step }, Vec::new()),
        };
        Self { run: run.into(), earlier, latest }
    }

    /// A new start from here.
    #[must_use]
    pub fn resumed(&self) -> Self {
        let mut resumed = Self {
            run: self.run.clone(),
            earlier: self.starts().cloned().collect(),
            latest: Start { id: random_id(), time: now(), step: self.step() },
        };
        resumed.follow(self);
        resumed
    }

    /// Makes the latest start later than that of `other`.
    pub(crate) fn follow(&mut self, other: &Self) {
        if other.latest.id != self.latest.id {
            self.latest.time = self.latest.time.max(other.latest.time.saturating_add(1));
        }
    }

    /// The same start, at another step.
    #[must_use]
    pub fn at(&self, step: u64) -> Self {
        Self { latest: Start { step, ..self.latest.clone() }, ..self.clone() }
    }

    /// The run's id.
    pub fn run(&self) -> &str {
        &self.run
    }

    /// The step that it has reached.
    pub fn step(&self) -> u64 {
        self.latest.step
    }

    /// The start that took that step.
    pub fn latest(&self) -> &Start {
        &self.latest
    }

    /// All its starts, oldest first.
    pub fn starts(&self) -> impl Iterator<Item = &Start> {
        self.earlier.iter().chain([&self.latest])
    }

    /// Whether `other` is this place, or one on the way to it.
    pub fn includes(&self, other: &Self) -> bool {
        self.run == other.run && self.includes_step(&other.latest.id, other.step())
    }

    /// Whether the step that the start of this id took is on the way here.
    pub fn includes_step(&self, start: &str, step: u64) -> bool {
        self.starts().any(|own| own.id == start && step <= own.step)
    }
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as u64)
}

/// 128 bits that nothing else has. The standard library seeds its hashers from the operating system.
pub(crate) fn random_id() -> String {
    let half = || RandomState::new().hash_one((SystemTime::now(), std::process::id()));
    format!("{:016x}{:016x}", half(), half())
}
