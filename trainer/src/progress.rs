//! Progress bars. They draw only on a terminal, and vanish when dropped.

use flatshard_kernels::printable;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

fn bar(length: u64, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(length).with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

/// A bar over `length` bytes.
pub(crate) fn bytes(label: &str, length: u64) -> ProgressBar {
    bar(length, "{prefix} [{wide_bar}] {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")
        .with_prefix(printable(label))
}

/// A bar over `length` training steps, with a message beside it.
pub(crate) fn steps(length: u64) -> ProgressBar {
    bar(length, "[{bar:20}] {wide_msg}")
}
