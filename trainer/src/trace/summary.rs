//! Where a step's time goes.

use std::collections::BTreeMap;
use std::fmt;

use flatshard_kernels::{Activity, Span};

/// Seconds in an average step.
#[derive(Debug, serde::Serialize)]
pub(super) struct Summary {
    /// How many of the first traced steps the average is over.
    pub steps: u64,
    step_seconds: f64,
    /// A collective, a copy from peers or a wait for them runs, and neither the model nor the optimizer does.
    /// The model does nothing either while it waits for a collective of its own.
    exposed_communication_seconds: f64,
    /// Those waits, by their axis. The rest is that of weights and gradients.
    exposed_seconds_by_axis: BTreeMap<String, f64>,
    /// No stream has anything to do.
    idle_seconds: f64,
    /// Each kind of kernel and collective. They overlap where they are on different streams.
    seconds: BTreeMap<String, f64>,
}

impl Summary {
    pub fn new(spans: &[Span], steps: u64) -> Self {
        let per_step = |seconds: f64| seconds / steps as f64;
        let time_in = |activities: &[Activity]| {
            let chosen = spans.iter().filter(|span| activities.contains(&span.activity));
            per_step(covered(chosen.map(|span| [span.start, span.end]).collect()))
        };
        let mut seconds = BTreeMap::new();
        let mut by_axis = BTreeMap::new();
        for span in spans.iter().filter(|span| span.activity != Activity::Unit) {
            let kind = span.name.trim_start_matches("the ").split(' ').next().unwrap_or_default();
            let totals = if span.activity == Activity::Wait { &mut by_axis } else { &mut seconds };
            *totals.entry(kind.to_owned()).or_default() += per_step(span.end - span.start);
        }
        let step_seconds = per_step(spans.iter().map(|span| span.end).fold(0.0, f64::max));
        Self {
            steps,
            step_seconds,
            exposed_communication_seconds: time_in(&[Activity::Unit, Activity::Collective, Activity::Peer])
                - time_in(&[Activity::Unit])
                + by_axis.values().sum::<f64>(),
            exposed_seconds_by_axis: by_axis,
            idle_seconds: step_seconds
                - time_in(&[Activity::Unit, Activity::Collective, Activity::Peer, Activity::Kernel]),
            seconds,
        }
    }
}

/// The length of the union of intervals.
fn covered(mut intervals: Vec<[f64; 2]>) -> f64 {
    intervals.sort_by(|a, b| a[0].total_cmp(&b[0]));
    let mut length = 0.0;
    let mut reached = f64::NEG_INFINITY;
    for [start, end] in intervals {
        length += (end - start.max(reached)).max(0.0);
        reached = reached.max(end);
    }
    length
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds: Vec<_> = self.seconds.iter().map(|(kind, &seconds)| (kind.as_str(), seconds)).collect();
        kinds.sort_by(|a, b| b.1.total_cmp(&a.1));
        let by_axis = Vec::from_iter(
            self.exposed_seconds_by_axis.iter().map(|(axis, &seconds)| (format!("  along {axis}"), seconds)),
        );
        let mut totals = vec![("exposed communication", self.exposed_communication_seconds)];
        totals.extend(by_axis.iter().map(|(name, seconds)| (name.as_str(), *seconds)));
        totals.push(("idle", self.idle_seconds));
        write!(f, "  {:<22}{:>10.2} ms", "a step", 1e3 * self.step_seconds)?;
        for (name, seconds) in kinds.into_iter().chain(totals) {
            write!(f, "\n  {name:<22}{:>10.2} ms{:>6.1}%", 1e3 * seconds, 100.0 * seconds / self.step_seconds)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_communication_without_compute_beside_it_is_exposed() {
        let span =
            |activity, name: &str, start, end| Span { stream: "any".into(), activity, name: name.into(), start, end };
        let spans = [
            span(Activity::Collective, "all-gather of a", 1.0, 3.0),
            span(Activity::Unit, "a", 3.0, 9.0),
            span(Activity::Kernel, "matmul [1, 2, 3]", 3.0, 8.0),
            span(Activity::Collective, "all-gather of b", 4.0, 6.0),
            span(Activity::Collective, "reduce-scatter of a", 8.0, 12.0),
        ];
        let summary = Summary::new(&spans, 2);
        assert_eq!(
            [summary.step_seconds, summary.exposed_communication_seconds, summary.idle_seconds],
            [6.0, 2.5, 0.5]
        );
        assert_eq!([summary.seconds["all-gather"], summary.seconds["matmul"]], [2.0, 2.5]);

        let waits = [span(Activity::Wait, "tensor axis, in a", 8.0, 9.0)];
        let summary = Summary::new(&[&spans[..], &waits].concat(), 2);
        assert_eq!([summary.exposed_communication_seconds, summary.exposed_seconds_by_axis["tensor"]], [3.0, 0.5]);
    }
}
