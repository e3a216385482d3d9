//! Which of a line's checkpoints stay.

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::Path;

use crate::disk::Disk;
use crate::error::Result;
use crate::lineage::Lineage;
use crate::manifest::{Label, Validation};
use crate::read::Checkpoint;
use crate::{cleanup, folder};

/// A checkpoint stays if any one of these rules keeps it. The newest always does.
#[derive(Clone, Debug)]
pub struct Retention {
    /// How many of the newest that are not temporary stay; all, if `None`.
    pub last: Option<NonZeroUsize>,
    /// A temporary one stays while it is among this many newest of all.
    pub temporary: NonZeroUsize,
    /// Steps that are multiples of this stay.
    pub every: Option<NonZeroU64>,
    /// This many with the lowest validation loss stay.
    pub best: usize,
    /// These steps stay.
    pub steps: Vec<u64>,
}

impl Default for Retention {
    fn default() -> Self {
        // Two, so that there is a way back from a spike that the newest has already seen.
        let temporary = NonZeroUsize::MIN.saturating_add(1);
        Self { last: None, temporary, every: None, best: 0, steps: Vec::new() }
    }
}

/// What the rules need to know of a checkpoint.
struct Candidate {
    step: u64,
    label: Label,
    /// Only whole ones count towards a number.
    is_whole: bool,
}

impl Retention {
    /// Removes from `folder` the checkpoints on the way to `line` that no rule keeps. Others are never touched.
    pub fn apply(&self, disk: &Disk, folder: &Path, line: &Lineage) -> Result<()> {
        let steps = folder::steps(folder)?;
        let own = steps.iter().rev().filter(|(_, path)| !path.is_symlink()).filter_map(|(&step, path)| {
            let checkpoint = Checkpoint::open_step(path).ok().filter(|found| line.includes(&found.lineage()))?;
            Some(Candidate { step, label: checkpoint.label().clone(), is_whole: checkpoint.check_sizes().is_ok() })
        });
        let mut outcome = Ok(());
        for step in self.unwanted(&own.collect::<Vec<_>>()) {
            outcome = outcome.and(cleanup::remove(disk, &steps[&step]));
        }
        outcome
    }

    fn unwanted(&self, newest_first: &[Candidate]) -> Vec<u64> {
        let best = self.best_steps(newest_first);
        let mut unwanted = Vec::new();
        let mut newer = 0;
        let mut newer_lasting = 0;
        for candidate in newest_first {
            let step = candidate.step;
            let is_recent = if candidate.label.temporary {
                newer < self.temporary.get()
            } else {
                self.last.is_none_or(|last| newer_lasting < last.get())
            };
            let is_milestone = self.every.is_some_and(|every| step % every == 0);
            if !(is_recent || is_milestone || best.contains(&step) || self.steps.contains(&step)) {
                unwanted.push(step);
            }
            if candidate.is_whole {
                newer += 1;
                newer_lasting += usize::from(!candidate.label.temporary);
            }
        }
        unwanted
    }

    fn best_steps(&self, candidates: &[Candidate]) -> Vec<u64> {
        let mut by_data: BTreeMap<&str, Vec<(f64, u64)>> = BTreeMap::new();
        for candidate in candidates.iter().filter(|candidate| candidate.is_whole) {
            if let Some(Validation { loss, data }) = &candidate.label.validation {
                by_data.entry(data).or_default().push((*loss, candidate.step));
            }
        }
        let mut best = Vec::new();
        for mut losses in by_data.into_values() {
            losses.sort_by(|a, b| a.0.total_cmp(&b.0));
            best.extend(losses.into_iter().take(self.best).map(|(_, step)| step));
        }
        best
    }
}
