//! What `--split` holds out of a file. It is decided when a run first sees the file, and saved with the run.

use std::ops::Range;

use super::order::mix;
use super::part::Part;
use super::position::FilePosition;
use super::ranges::Ranges;
use super::source::Source;

/// Holds out shares of the files of `source` for which `is_new` holds. `files` are the positions of all its files.
pub(crate) fn hold_out(
    source: &Source,
    files: &mut [FilePosition],
    is_new: &[bool],
    split: [f64; 2],
    seq_length: usize,
) {
    let [train, validation] = split;
    let unused = (1.0 - train - validation).max(0.0);
    if train >= 1.0 {
        return;
    }
    // What rounding to whole samples has left over, so that many short files still give their share together.
    let mut owed = 0.0;
    // What is held out if the shares round to nothing: the record that came closest, or a file's last sample.
    let mut closest: Option<(f64, &Part, usize, Range<u64>)> = None;
    for part in &source.parts {
        for extent in part.extents.iter().filter(|extent| is_new[extent.file]) {
            let track = files[extent.file].track_mut(part);
            let mut consider = |draw: f64, units: Range<u64>| {
                if closest.as_ref().is_none_or(|&(least, ..)| draw <= least) {
                    closest = Some((draw, part, extent.file, units));
                }
            };
            // One long document, such as a book, is split as a token file is.
            let records_needed = if part.stream().is_some() { 2 } else { 1 };
            if part.records(extent.units.clone()).nth(records_needed - 1).is_some() {
                let mut for_validation = Vec::new();
                let mut left_unused = Vec::new();
                for (units, id) in part.records(extent.units.clone()) {
                    let units = units.start - extent.units.start..units.end - extent.units.start;
                    // By its text alone, so that a record is on the same side in any file and any run.
                    let draw = (mix(id.hash) >> 11) as f64 / (1u64 << 53) as f64;
                    if draw < validation {
                        for_validation.push(units);
                    } else if draw >= 1.0 - unused {
                        left_unused.push(units);
                    } else {
                        consider(draw, units);
                    }
                }
                track.validation = for_validation.into_iter().collect();
                track.unused = left_unused.into_iter().collect();
            } else {
                let end = track.len - (track.len as f64 * unused).round() as u64;
                let sample = if part.stream().is_some() { end.clamp(1, seq_length as u64) } else { 1 };
                owed += track.len as f64 * validation;
                let held = end.min((owed / sample as f64).round() as u64 * sample);
                owed -= held as f64;
                // An edited file brings along what its predecessor held out.
                track.validation = track.validation.union(&(end - held..end).into());
                track.unused = track.unused.union(&(end..track.len).into()).without(&track.validation);
                consider(1.0, end.saturating_sub(sample)..end);
            }
        }
    }

    let has_none = files.iter().all(|file| file.tokens.validation.is_empty() && file.records.validation.is_empty());
    if let Some((_, part, file, units)) = closest
        && validation > 0.0
        && has_none
    {
        files[file].track_mut(part).validation = Ranges::from(units);
    }
}
