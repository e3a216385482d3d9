//! A step's line, which leaves out what matters least where a terminal is too narrow for it.

/// How much a part of the line is needed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Need {
    Low,
    Medium,
    High,
    Always,
    /// In a terminal, it goes below the others.
    OwnLine,
}

pub(super) struct StepLine(Vec<(Need, String)>);

impl StepLine {
    pub fn new(first: String) -> Self {
        Self(vec![(Need::Always, first)])
    }

    pub fn add(&mut self, need: Need, text: String) {
        self.0.push((need, text));
    }

    /// Its text for a terminal of so many columns, or all of it on one line.
    pub fn fitted(self, columns: Option<usize>) -> String {
        let join = |parts: &[(Need, String)]| Vec::from_iter(parts.iter().map(|(_, text)| text.as_str())).join(" | ");
        let Some(columns) = columns else { return join(&self.0) };
        let (below, mut parts): (Vec<_>, Vec<_>) = self.0.into_iter().partition(|&(need, _)| need == Need::OwnLine);
        while join(&parts).len() > columns {
            match (0..parts.len()).rev().min_by_key(|&part| parts[part].0) {
                Some(least) if parts[least].0 < Need::Always => parts.remove(least),
                _ => break,
            };
        }
        below.iter().fold(join(&parts), |text, (_, part)| format!("{text}\n  {part}"))
    }
}
