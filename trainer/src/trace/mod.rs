//! `--trace`: a few steps of every rank's streams, as a timeline that Perfetto opens, and a summary of rank 0's.

mod recording;
mod summary;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Write};
use std::ops::RangeInclusive;
use std::path::PathBuf;

use flatshard_base::IoContext;
use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldExchange, WorldInternals};
use flatshard_data::files;
use flatshard_fsdp::Fsdp;
use flatshard_kernels::Result;
use serde_json::json;

use self::recording::Recording;
use crate::logs;
use crate::settings::LoggingSettings;

/// The first steps compile kernels and fill caches, so they are left out if the run is long enough.
const WARM_UP_STEPS: u64 = 2;
/// About how much all ranks together send to rank 0 at a time.
const ROUND_BYTES: usize = 8 << 20;
const EMPTY_TRACE: &str = "{\"summary\":null,\"traceEvents\":[]}\n";

pub(crate) struct Trace {
    path: PathBuf,
    steps: RangeInclusive<u64>,
    recording: Option<Recording>,
}

impl Trace {
    /// Refuses a file that is no trace, and changes nothing.
    pub fn check(settings: &LoggingSettings) -> Result<()> {
        let Some(path) = &settings.trace else { return Ok(()) };
        logs::check_replaceable(path, "trace", b"{\"summary\":")
    }

    /// For a run that ends with step `last`. `None` if no trace is wanted.
    pub fn new(settings: &LoggingSettings, last: u64, fsdp: &Fsdp) -> Result<Option<Self>> {
        let Some(path) = settings.trace.clone() else { return Ok(None) };
        if fsdp.world().rank() == 0 {
            // A bad path fails now, and a run that ends early still leaves a file that opens.
            files::create_parent(&path)?;
            if let Some(old) = logs::filled_file(&path) {
                let spare = logs::spare_name(&old);
                fs::rename(&old, &spare).to("rename", &old)?;
                tracing::info!("the earlier trace is now {}", spare.display());
            }
            fs::write(&path, EMPTY_TRACE).to("write", &path)?;
        }
        let done = fsdp.steps();
        let count = settings.trace_steps as u64;
        let before = last.saturating_sub(count).clamp(done, done + WARM_UP_STEPS);
        Ok(Some(Self { path, steps: before + 1..=before.saturating_add(count).min(last), recording: None }))
    }

    pub fn before_step(&mut self, fsdp: &Fsdp) -> Result<()> {
        if fsdp.steps() + 1 == *self.steps.start() {
            // Ranks share no clock, so each counts from the moment that it leaves this barrier.
            fsdp.synchronize()?;
            fsdp.world().barrier("the start of the trace")?;
            self.recording = Some(Recording::start(fsdp)?);
        }
        Ok(())
    }

    pub fn after_step(&mut self, fsdp: &Fsdp) -> Result<()> {
        if let Some(recording) = &mut self.recording {
            recording.after_step()?;
        }
        if fsdp.steps() == *self.steps.end() { self.finish(fsdp) } else { Ok(()) }
    }

    /// Writes the file, if any traced step is not in it yet.
    pub fn finish(&mut self, fsdp: &Fsdp) -> Result<()> {
        let first = *self.steps.start();
        if fsdp.steps() < first {
            tracing::info!("{} is empty, since the run stopped before step {first}", self.path.display());
        }
        let Some(recording) = self.recording.take() else { return Ok(()) };
        let world = fsdp.world();
        let title = recording.title.clone();
        let (summary, events) = recording.finish()?;
        let events: Box<dyn BufRead> = match events {
            Ok(events) => Box::new(BufReader::new(events)),
            Err(error) => {
                tracing::warn!("{} lacks the events of {title}: {error}", self.path.display());
                Box::new(io::empty())
            }
        };
        let mut file = (world.rank() == 0).then(|| {
            let mut file = BufWriter::new(File::create(&self.path)?);
            write!(file, "{{\"summary\":{},\n\"traceEvents\":[", json!(summary)).map(|()| file)
        });
        let mut separator = "\n";
        collect_lines(world, events, |line| {
            if let Some(Ok(open)) = &mut file
                && let Err(cause) = write!(open, "{}{line}", std::mem::replace(&mut separator, ",\n"))
            {
                file = Some(Err(cause));
            }
        })?;
        let Some(file) = file else { return Ok(()) };
        let written = file.and_then(|mut file| file.write_all(b"\n]}\n").and_then(|()| file.flush()));
        let last = fsdp.steps();
        let last_summarised = first + summary.steps - 1;
        let heading = match last_summarised < last {
            true => format!("On {title}, over {} only", step_range(first, last_summarised)),
            false => format!("On {title}"),
        };
        if let Err(error) = written.to("write", &self.path) {
            // No viewer opens a file that is cut off.
            if let Some(cut_off) = logs::filled_file(&self.path) {
                let _ = fs::write(cut_off, EMPTY_TRACE);
            }
            tracing::warn!("{error}. Only the trace is lost. {heading}:\n{summary}");
            return Ok(());
        }
        let path = self.path.display();
        tracing::info!("trace: {path} holds {}, for ui.perfetto.dev. {heading}:\n{summary}", step_range(first, last));
        Ok(())
    }
}

fn step_range(first: u64, last: u64) -> String {
    if first == last { format!("step {first}") } else { format!("steps {first} to {last}") }
}

/// Gives every rank's lines to `write` on rank 0, a few at a time, as the nodes may share no folder.
fn collect_lines(world: &World, mut own: impl BufRead, mut write: impl FnMut(&str)) -> Result<()> {
    loop {
        let mut part = String::new();
        let mut read_line = |part: &mut String| own.read_line(part).to("read", "the trace's temporary file".as_ref());
        while part.len() <= ROUND_BYTES / world.size() && read_line(&mut part)? > 0 {}
        let is_over = world.reduce("the trace", &part, |parts| {
            let _busy = world.busy("writing the trace");
            let real = if world.is_pretended() { &parts[..1] } else { &parts };
            real.iter().flat_map(|part| part.lines()).for_each(&mut write);
            parts.iter().all(String::is_empty)
        })?;
        if is_over {
            return Ok(());
        }
    }
}
