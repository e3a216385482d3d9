//! Progress bars. They draw only on a terminal, and vanish when dropped.

use std::sync::LazyLock;

use flatshard_base::printable;
use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Takes any bar off the terminal while `print` runs, so that none is left standing above its lines.
pub fn suspend<T>(print: impl FnOnce() -> T) -> T {
    BARS.suspend(print)
}

fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    BARS.add(ProgressBar::new(length).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear))
}

/// A bar over `length` bytes.
pub(crate) fn bytes(label: &str, length: u64) -> ProgressBar {
    bar(length, "{prefix} [{wide_bar}] {percent}% of {total_bytes}, {eta} left").with_prefix(printable(label))
}

/// A bar over `length` pieces of work.
pub fn count(label: &'static str, length: u64) -> ProgressBar {
    bar(length, "{prefix} [{wide_bar}] {percent}%, {eta} left").with_prefix(label)
}

/// A bar over `length` training steps, between a prefix and a message.
pub fn steps(length: u64) -> ProgressBar {
    bar(length, "{prefix} [{wide_bar}] {msg}")
}

/// "1 sample", or "1,024 samples".
pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", indicatif::HumanCount(count), if count == 1 { "" } else { "s" })
}
