//! `tracing` logs on stderr. All ranks say much the same, so only rank 0's notes show unless more is asked for.

use std::fmt;
use std::sync::OnceLock;

use flatshard_kernels::printable;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

static RANK: OnceLock<usize> = OnceLock::new();

struct Line {
    level: LevelFilter,
}

pub(super) fn start(level: LevelFilter) {
    // The subscriber would report a failed write on stderr again, and panic.
    let builder = tracing_subscriber::fmt().log_internal_errors(false);
    builder.with_max_level(level).with_writer(std::io::stderr).event_format(Line { level }).init();
}

pub(super) fn set_rank(rank: usize) {
    RANK.get_or_init(|| rank);
}

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static> FormatEvent<S, N> for Line {
    fn format_event(&self, context: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let level = *event.metadata().level();
        let is_note = level == Level::INFO && self.level == LevelFilter::INFO;
        match RANK.get() {
            Some(1..) if is_note => return Ok(()),
            _ if is_note => {}
            Some(rank) => write!(out, "{} (rank {rank}): ", level.as_str().to_lowercase())?,
            None => write!(out, "{}: ", level.as_str().to_lowercase())?,
        }
        let mut text = String::new();
        context.format_fields(Writer::new(&mut text), event)?;
        writeln!(out, "{}", printable(text))
    }
}
