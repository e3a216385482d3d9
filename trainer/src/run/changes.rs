//! What a resume tells its user: how the run goes on differently from its checkpoint.

use flatshard_kernels::Result;

use super::checkpoint::RunCheckpoint;
use super::flags;
use super::record::{Record, SavedBy};
use super::setup::Setup;
use crate::job::Length;

/// A line for each.
pub(super) fn describe(checkpoint: &RunCheckpoint, setup: &Setup) -> Result<Vec<String>> {
    let Setup { job, files, data, schedule, position, record: now, .. } = setup;
    let was = checkpoint.record()?;
    let mut lines = of_flags(was, now, schedule.train_iters);
    if let Some(step) = first_newly_skipped(was, now).filter(|&step| step <= position.step) {
        lines.push(format!("step {step} was taken already; to skip it, --load a checkpoint from before it"));
    }
    if let (Some(was), Some(now)) = (was.deterministic_ranks, now.deterministic_ranks)
        && was != now
    {
        lines.push(format!("it had {was} ranks and has {now}, which changes the bits of a run with expert groups"));
    }
    if let SavedBy::Import(imported) = &was.saved_by {
        lines.push(imported.describe_order(job, *position));
    }
    lines.extend(data.changes.iter().cloned());
    if !data.changes.is_empty() && matches!(job.length(), Length::Epochs(_)) {
        lines.push(format!("its epochs now end with step {}", schedule.train_iters));
    }
    if files.chat_templates()? != checkpoint.model_files()?.chat_templates()? {
        lines.push("the chat template is another".to_owned());
    }
    Ok(lines)
}

fn of_flags(was: &Record, now: &Record, last_step: u64) -> Vec<String> {
    let mut lines = Vec::new();
    let mut has_new_validation = was.validation_data != now.validation_data && was.is_complete();
    let has_own_decay = ["--lr-decay-iters", "--lr-decay-samples"].iter().any(|flag| now.flags.contains_key(*flag));
    let is_constant = now.flags.get("--lr-decay-style").is_some_and(|style| *style == ["constant"]);
    for change in flags::changes(&was.flags, &now.flags) {
        let is_real = match change.flag.as_str() {
            // Version 0.1.0 and imports saved fewer flags, and some under other names.
            _ if !was.is_complete() => change.was.is_some() && change.now.is_some(),
            "--valid-data-path" => std::mem::take(&mut has_new_validation),
            _ => !change.is_of_paths() || was.data != now.data,
        };
        let is_length = ["--train-iters", "--train-samples", "--epochs"].contains(&change.flag.as_str());
        if is_real && is_length && change.now.is_some() && !has_own_decay && !is_constant {
            lines.push(format!("{change}, so the rate decays until step {last_step}"));
        } else if is_real {
            lines.push(change.to_string());
        }
    }
    if has_new_validation {
        lines.push("the files of --valid-data-path have changed".to_owned());
    }
    lines
}

fn first_newly_skipped(was: &Record, now: &Record) -> Option<u64> {
    let skipped = |record: &Record| record.flags.get("--iterations-to-skip").cloned().unwrap_or_default();
    let earlier = skipped(was);
    let added = skipped(now).into_iter().filter(|steps| !earlier.contains(steps));
    added.filter_map(|steps| steps.split('-').next()?.parse().ok()).min()
}
