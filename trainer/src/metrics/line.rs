//! A step's line, which leaves out what matters least where a terminal is too narrow for it.

/// How much a part of the line is needed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Priority {
    Low,
    Medium,
    High,
    Always,
    /// In a terminal, it goes below the others.
    OwnLine,
}

pub(super) struct StepLine(Vec<(Priority, String)>);

impl StepLine {
    pub fn new(first: String) -> Self {
        Self(vec![(Priority::Always, first)])
    }

    pub fn add(&mut self, priority: Priority, text: String) {
        self.0.push((priority, text));
    }

    /// Its text for a terminal of so many columns, or all of it on one line.
    pub fn fitted(self, columns: Option<usize>) -> String {
        let join =
            |parts: &[(Priority, String)]| Vec::from_iter(parts.iter().map(|(_, text)| text.as_str())).join(" | ");
        let Some(columns) = columns else { return join(&self.0) };
        let (below, mut parts): (Vec<_>, Vec<_>) =
            self.0.into_iter().partition(|&(priority, _)| priority == Priority::OwnLine);
        while join(&parts).len() > columns {
            match (0..parts.len()).rev().min_by_key(|&part| parts[part].0) {
                Some(least) if parts[least].0 < Priority::Always => parts.remove(least),
                _ => break,
            };
        }
        below.iter().fold(join(&parts), |text, (_, part)| format!("{text}\n  {part}"))
    }
}
