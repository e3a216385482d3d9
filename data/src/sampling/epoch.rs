//! Cutting some of a source's units into numbered samples.

use std::ops::Range;

use super::config::SamplingConfig;
use super::part::{Content, Part};
use super::ranges::Ranges;

/// Where each row starts among a part's chosen units, counted as if there were no gaps between those.
#[derive(Debug)]
enum Rows {
    Every(u64),
    At(Vec<u64>),
}

/// One part's samples.
#[derive(Debug)]
struct PartSamples {
    /// Each range of chosen units, with the count of those before it.
    ranges: Vec<(u64, Range<u64>)>,
    units: u64,
    rows: Rows,
}

impl PartSamples {
    fn new(part: &Part, chosen: Ranges, sampling: SamplingConfig) -> Self {
        let length = sampling.seq_length;
        let (chosen, rows) = match &part.content {
            Content::Tokens(_) | Content::Text(..) => (chosen, Rows::Every(length as u64)),
            Content::Mock(..) => (chosen, Rows::Every(1)),
            Content::Samples(samples) => {
                let places = |unit: u64| samples.places(unit, sampling.chat_limit());
                let unusable = chosen.iter().flatten().filter(|&unit| places(unit) == 0).map(|unit| unit..unit + 1);
                let usable = chosen.without(&unusable.collect());
                let rows = match sampling.pack {
                    true => Rows::At(pack(usable.iter().flatten().map(places), length as u64)),
                    false => Rows::Every(1),
                };
                (usable, rows)
            }
        };
        let mut ranges = Vec::new();
        let mut units = 0;
        for range in chosen.iter() {
            ranges.push((units, range.clone()));
            units += range.end - range.start;
        }
        Self { ranges, units, rows }
    }

    fn samples(&self) -> u64 {
        match &self.rows {
            Rows::Every(units) => self.units.div_ceil(*units),
            Rows::At(starts) => starts.len() as u64,
        }
    }

    fn units_of(&self, samples: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let [start, end] = [samples.start, samples.end].map(|sample| match &self.rows {
            Rows::Every(units) => self.units.min(sample * units),
            Rows::At(starts) => starts.get(sample as usize).map_or(self.units, |&start| start),
        });
        let first = self.ranges.partition_point(|&(before, _)| before <= start).saturating_sub(1);
        let overlapping = self.ranges[first..].iter().take_while(move |&&(before, _)| before < end);
        overlapping.map(move |(before, range)| {
            range.start + start.saturating_sub(*before)..range.end.min(range.start + end - before)
        })
    }
}

/// Fills each row with as many samples as fit, in their order, and returns each row's first. A longer sample is a
/// row of its own.
fn pack(places: impl Iterator<Item = u64>, seq_length: u64) -> Vec<u64> {
    let mut starts = Vec::new();
    let mut free = 0;
    for (number, places) in (0..).zip(places) {
        if places > free {
            starts.push(number);
            free = seq_length;
        }
        free = free.saturating_sub(places);
    }
    starts
}

/// The samples of one pass over a source, or over what is left of it. Each chosen unit is in exactly one.
#[derive(Debug)]
pub(crate) struct Epoch {
    /// For each part, the number of its first sample, and its samples.
    cuts: Vec<(u64, PartSamples)>,
    samples: u64,
}

impl Epoch {
    /// `chosen` gives the units of each part.
    pub fn new(parts: &[Part], sampling: SamplingConfig, chosen: impl Fn(&Part) -> Ranges) -> Self {
        let mut cuts = Vec::new();
        let mut samples = 0;
        for part in parts {
            let cut = PartSamples::new(part, chosen(part).within(part.units()).collect(), sampling);
            let first = samples;
            samples += cut.samples();
            cuts.push((first, cut));
        }
        Self { cuts, samples }
    }

    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// A sample's part, and its units: one range, unless it spans a gap.
    pub fn sample(&self, number: u64) -> (usize, impl Iterator<Item = Range<u64>> + '_) {
        let part = self.cuts.partition_point(|&(first, _)| first <= number) - 1;
        let (first, cut) = &self.cuts[part];
        (part, cut.units_of(number - first..number - first + 1))
    }

    /// The units of one part that these samples hold.
    pub fn units_of(&self, part: usize, samples: &Ranges) -> Ranges {
        let (first, cut) = &self.cuts[part];
        let own = samples.relative_to(*first..first + cut.samples());
        own.iter().flat_map(|samples| cut.units_of(samples)).collect()
    }
}
