//! `tracing` logs on stderr. All ranks say much the same, so only rank 0's notes show unless more is asked for.

use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use flatshard_kernels::printable;
use textwrap::WordSplitter;
use tracing::level_filters::LevelFilter;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

static RANK: OnceLock<usize> = OnceLock::new();

struct Line {
    level: LevelFilter,
}

/// Gets each event in one write.
struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut text = String::from_utf8_lossy(bytes);
        if io::stderr().is_terminal() {
            // Only between words, so that a path or a flag can still be copied.
            let options =
                textwrap::Options::with_termwidth().break_words(false).word_splitter(WordSplitter::NoHyphenation);
            text = textwrap::fill(&text, options).into();
        }
        flatshard_data::progress::suspend(|| io::stderr().write_all(text.as_bytes())).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn start(level: LevelFilter) {
    // The subscriber would report a failed write on stderr again, and panic.
    let builder = tracing_subscriber::fmt().log_internal_errors(false);
    builder.with_max_level(level).with_writer(|| AboveBars).event_format(Line { level }).init();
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
