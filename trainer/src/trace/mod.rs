//! `--trace`: a few steps of every rank's streams, as a timeline that Perfetto opens, and a summary of rank 0's.

mod summary;

use std::fs;
use std::ops::RangeInclusive;
use std::path::PathBuf;

use flatshard_base::IoContext;
use flatshard_data::files;
use flatshard_fsdp::Fsdp;
use flatshard_kernels::{Result, Span, Timeline};
use serde_json::{Value, json};

use self::summary::Summary;
use crate::logs;
use crate::settings::WatchSettings;

/// The first steps compile kernels and fill caches, so they are left out if the run is long enough.
const WARM_UP_STEPS: u64 = 2;

pub(crate) struct Trace {
    path: PathBuf,
    steps: RangeInclusive<u64>,
    timeline: Option<Timeline>,
}

impl Trace {
    /// Refuses a file that is no trace, and changes nothing.
    pub fn check(settings: &WatchSettings) -> Result<()> {
        settings.trace.iter().try_for_each(|path| logs::check_replaceable(path, "trace", b"{\"summary\":"))
    }

    /// For a run that ends with step `last`. `None` if no trace is wanted.
    pub fn new(settings: &WatchSettings, last: u64, fsdp: &Fsdp) -> Result<Option<Self>> {
        let Some(path) = settings.trace.clone() else { return Ok(None) };
        if fsdp.world().rank() == 0 {
            // A bad path fails now, and a run that ends early still leaves a file that opens.
            files::create_parent(&path)?;
            if let Some(old) = logs::filled_file(&path) {
                let spare = logs::spare_name(&old);
                fs::rename(&old, &spare).to("rename", &old)?;
                tracing::info!("the earlier trace is now {}", spare.display());
            }
            fs::write(&path, "{\"summary\":null,\"traceEvents\":[]}\n").to("write", &path)?;
        }
        let (done, count) = (fsdp.steps(), settings.trace_steps as u64);
        let before = last.saturating_sub(count).clamp(done, done + WARM_UP_STEPS);
        Ok(Some(Self { path, steps: before + 1..=before.saturating_add(count).min(last), timeline: None }))
    }

    pub fn before_step(&mut self, fsdp: &Fsdp) -> Result<()> {
        if fsdp.steps() + 1 == *self.steps.start() {
            // Ranks share no clock, so each counts from the moment that it leaves this barrier.
            fsdp.synchronize()?;
            fsdp.world().exchange("the start of the trace", &[])?;
            self.timeline = Some(fsdp.device().timeline()?);
        }
        Ok(())
    }

    pub fn after_step(&mut self, fsdp: &Fsdp) -> Result<()> {
        if fsdp.steps() == *self.steps.end() { self.finish(fsdp) } else { Ok(()) }
    }

    /// Writes the file, if any traced step is not in it yet.
    pub fn finish(&mut self, fsdp: &Fsdp) -> Result<()> {
        let Some(timeline) = self.timeline.take() else { return Ok(()) };
        let (world, step, spans) = (fsdp.world(), fsdp.steps(), timeline.finish()?);
        let rank = world.rank();
        let title = if world.is_pretended() {
            format!("rank 0 of {}, simulated", world.size())
        } else {
            format!("rank {rank}")
        };
        let mine =
            events(&spans, rank, &title).iter().map(Value::to_string).collect::<Vec<_>>().join(",\n").into_bytes();
        let all = if world.is_pretended() { vec![mine] } else { world.exchange("the trace", &mine)? };
        if rank > 0 {
            return Ok(());
        }
        let _busy = world.busy("writing the trace");
        let summary = Summary::new(&spans, step + 1 - self.steps.start());
        let head = format!("{{\"summary\":{},\n\"traceEvents\":[\n", json!(summary));
        let text = [head.as_bytes(), &all.join(&b",\n"[..]), b"\n]}\n"].concat();
        if let Err(error) = fs::write(&self.path, text).to("write", &self.path) {
            tracing::warn!("{error}; the run goes on without its trace. On {title}:\n{summary}");
            return Ok(());
        }
        let (first, path) = (self.steps.start(), self.path.display());
        tracing::info!("trace: steps {first} to {step} are in {path}, for ui.perfetto.dev. On {title}:\n{summary}");
        Ok(())
    }
}

/// One rank's events in Chrome's trace format, where a rank is a process and a stream is a thread.
fn events(spans: &[Span], rank: usize, title: &str) -> Vec<Value> {
    let mut events = vec![json!({ "ph": "M", "name": "process_name", "pid": rank, "args": { "name": title } })];
    let mut streams = Vec::new();
    // Viewers want an enclosing span before those inside it, and a span is noted when it ends.
    let mut ordered: Vec<_> = spans.iter().rev().collect();
    ordered.sort_by(|a, b| a.start.total_cmp(&b.start));
    for span in ordered {
        let thread = streams.iter().position(|stream| *stream == &span.stream).unwrap_or_else(|| {
            let args = json!({ "name": *span.stream });
            events
                .push(json!({ "ph": "M", "name": "thread_name", "pid": rank, "tid": streams.len() + 1, "args": args }));
            streams.push(&span.stream);
            streams.len() - 1
        });
        let [start, end] = [span.start, span.end].map(|seconds| (seconds * 1e9).round());
        let (kind, micros, length) = (format!("{:?}", span.activity).to_lowercase(), start / 1e3, (end - start) / 1e3);
        events.push(json!({ "ph": "X", "name": span.name, "cat": kind, "pid": rank, "tid": thread + 1, "ts": micros, "dur": length }));
    }
    events
}
