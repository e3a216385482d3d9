//! One job for each run's folder, also where its lock does not work.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::{Result, failure};
use crate::folder;
use crate::lineage::Lineage;

/// The line that a writer saves, and what it found in the folder.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Claim {
    pub line: Lineage,
    /// The start and the step of each checkpoint that was there. Any other that is not the writer's own comes from a
    /// second job.
    found: Vec<(String, u64)>,
}

impl Claim {
    /// Refuses a folder that holds another run.
    pub fn new(folder: &Path, line: &Lineage) -> Result<Self> {
        let entries = folder::entries(folder)?;
        let lineages = || entries.iter().filter_map(|entry| entry.lineage.as_ref());
        if let Some(newest) = entries.last()
            && lineages().all(|found| found.run() != line.run())
        {
            return Err(failure(format_args!(
                "{} holds checkpoints of another run, up to step {}; load from it to go on with that run, or save to \
                 another folder",
                folder.display(),
                newest.step
            )));
        }
        let mut claim = Self { line: line.clone(), found: Vec::new() };
        for found in lineages() {
            claim.line.follow(found);
            claim.found.push((found.latest().id.clone(), found.step()));
        }
        Ok(claim)
    }

    /// The lock may not reach across nodes, so the first job to commit keeps the folder.
    pub fn check_sole_writer(&self, folder: &Path) -> Result<()> {
        for lineage in folder::entries(folder)?.into_iter().filter_map(|entry| entry.lineage) {
            let start = &lineage.latest().id;
            let was_there = self.found.iter().any(|(id, step)| id == start && *step == lineage.step());
            if !was_there && !self.line.at(u64::MAX).includes(&lineage) {
                return Err(failure(format_args!(
                    "another job has saved step {} to {} since this one began; stop one of them, or save elsewhere",
                    lineage.step(),
                    folder.display()
                )));
            }
        }
        Ok(())
    }
}
