//! One rank's spans, as events in Chrome's trace format, where a rank is a process and a stream is a thread.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};
use std::sync::Arc;

use flatshard_base::IoContext;
use flatshard_collectives::internal::WorldInternals;
use flatshard_fsdp::Fsdp;
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Activity, Result, Span, Timeline};
use serde_json::{Value, json};

use super::summary::Summary;

/// After a step that leaves more than this many in memory, they go to a file. The trace shows that as a pause.
const SPANS_IN_MEMORY: usize = 50_000;

pub(super) struct Recording {
    pub title: String,
    rank: usize,
    timeline: Timeline,
    steps: u64,
    /// Of the steps up to the first pause.
    summary: Option<Summary>,
    streams: Vec<Arc<str>>,
    /// One on each line. A disk that fails costs the trace, and not the run.
    events: io::Result<BufWriter<File>>,
}

impl Recording {
    pub fn start(fsdp: &Fsdp) -> Result<Self> {
        let world = fsdp.world();
        let rank = world.rank();
        let title = match world.is_pretended() {
            true => format!("rank 0 of {}, simulated", world.size()),
            false => format!("rank {rank}"),
        };
        let events = tempfile::tempfile().map(BufWriter::new);
        let timeline = fsdp.device().timeline()?;
        let name = json!({ "ph": "M", "name": "process_name", "pid": rank, "args": { "name": title } });
        let mut recording = Self { title, rank, timeline, steps: 0, summary: None, streams: Vec::new(), events };
        recording.append(&name);
        Ok(recording)
    }

    pub fn after_step(&mut self) -> Result<()> {
        self.steps += 1;
        if self.timeline.noted() > SPANS_IN_MEMORY { self.flush() } else { Ok(()) }
    }

    /// The summary, and the events unless their file has failed.
    pub fn finish(mut self) -> Result<(Summary, Result<File>)> {
        self.flush()?;
        let rewound = self.events.and_then(|events| {
            let mut file = events.into_inner()?;
            file.rewind().map(|()| file)
        });
        let summary = self.summary.unwrap_or_else(|| Summary::new(&[], 1));
        Ok((summary, rewound.to("keep events in", &std::env::temp_dir())))
    }

    fn flush(&mut self) -> Result<()> {
        let mut spans = self.timeline.take()?;
        self.summary.get_or_insert_with(|| Summary::new(&spans, self.steps.max(1)));
        // Viewers want an enclosing span before those inside it, and a span is noted when it ends.
        spans.reverse();
        spans.sort_by(|a, b| a.start.total_cmp(&b.start));
        for span in &spans {
            self.write(span);
        }
        Ok(())
    }

    fn write(&mut self, span: &Span) {
        let known = self.streams.iter().position(|stream| *stream == span.stream);
        let thread = known.unwrap_or(self.streams.len()) + 1;
        if known.is_none() {
            self.streams.push(span.stream.clone());
            let args = json!({ "name": *span.stream });
            let name = json!({ "ph": "M", "name": "thread_name", "pid": self.rank, "tid": thread, "args": args });
            self.append(&name);
        }
        let [start, end] = [span.start, span.end].map(|seconds| (seconds * 1e9).round());
        let event = json!({
            "ph": "X",
            "name": span.name,
            "cat": category(span.activity),
            "pid": self.rank,
            "tid": thread,
            "ts": start / 1e3,
            "dur": (end - start) / 1e3,
        });
        self.append(&event);
    }

    fn append(&mut self, event: &Value) {
        if let Ok(events) = &mut self.events
            && let Err(cause) = writeln!(events, "{event}")
        {
            self.events = Err(cause);
        }
    }
}

fn category(activity: Activity) -> &'static str {
    match activity {
        Activity::Unit => "unit",
        Activity::Kernel => "kernel",
        Activity::Collective => "collective",
        Activity::Peer => "peer",
        Activity::Wait => "wait",
    }
}
