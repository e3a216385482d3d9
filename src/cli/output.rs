//! Lines for the user. They cannot steer the terminal, and a reader that has gone, such as `head`, is no failure.

use std::fmt::Display;
use std::io::{Write, stderr, stdout};

use flatshard_kernels::printable;

/// Prints a line on stdout.
pub(crate) fn say(text: impl Display) {
    let _ = writeln!(stdout(), "{}", printable(text));
}

/// Prints a line on stderr.
pub(crate) fn note(text: impl Display) {
    let _ = writeln!(stderr(), "{}", printable(text));
}

/// A list such as `[1, 2, 3]`.
pub(crate) fn bracketed(items: &[impl Display]) -> String {
    let items: Vec<String> = items.iter().map(ToString::to_string).collect();
    format!("[{}]", items.join(", "))
}
