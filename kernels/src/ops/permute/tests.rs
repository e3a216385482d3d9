use super::*;
use crate::Device;
use crate::ops::IGNORED;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

/// Three tokens with two picks each, of which one has no row.
const SOURCES: [u32; 7] = [4, 0, IGNORED, 1, 5, 2, 6];
const ROWS: [u32; 6] = [1, 3, 5, IGNORED, 0, 4];
const SCORES: [f32; 6] = [0.5, 0.25, 0.3, f32::NAN, -2.0, 1.5];

fn rows_go_out_and_are_summed_as_in_f64(device: &Device) {
    in_every_setting(device, |fixture| {
        for (cols, has_scores) in [(1, true), (37, false), (2104, true)] {
            let stream = &fixture.device.stream().clone();
            let scores = fixture.device.tensor(&SCORES, 3, 2).unwrap();
            let scores = has_scores.then(|| scores.view());
            let score = |pick: usize| if has_scores { f64::from(SCORES[pick]) } else { 1.0 };

            let x = fixture.random([3, cols], 1.0);
            let out = fixture.blank(fixture.dtype, [7, cols]);
            permute(stream, x.view(), fixture.indices(&SOURCES).view(), 2, scores, out.view()).unwrap();
            let element = |at: usize| match SOURCES[at / cols] as usize {
                pick @ 0..6 => x.values[pick / 2 * cols + at % cols] * score(pick),
                _ => 0.0,
            };
            fixture.expect(&out, &Vec::from_iter((0..7 * cols).map(element)), 0.2);

            let rows = fixture.device.tensor(&ROWS, 3, 2).unwrap();
            let sources = fixture.indices(&SOURCES);
            let unused = sources.view();
            let order = Sorted { alignment: 1, offsets: unused, counts: unused, rows: rows.view(), sources: unused };
            let out = fixture.blank(fixture.dtype, [7, cols]);
            order.permute(stream, x.view(), scores, out.view()).unwrap();
            fixture.expect(&out, &Vec::from_iter((0..7 * cols).map(element)), 0.2);

            let sorted = fixture.random([7, cols], 1.0);
            for (write, out) in [(Write::Set, fixture.blank(fixture.dtype, [3, cols])), (Write::Add, x)] {
                unpermute(stream, sorted.view(), rows.view(), scores, out.view(), write).unwrap();
                let mut sums = if write == Write::Set { vec![0.0; 3 * cols] } else { out.values.clone() };
                for (pick, &row) in ROWS.iter().enumerate().filter(|&(_, &row)| row != IGNORED) {
                    for col in 0..cols {
                        sums[pick / 2 * cols + col] += sorted.values[row as usize * cols + col] * score(pick);
                    }
                }
                fixture.expect(&out, &sums, 1.0);
            }
        }
    });
}

fn dots_match_f64(device: &Device) {
    in_every_setting(device, |fixture| {
        for cols in [1, 37, 776] {
            let [a, b] = [(); 2].map(|()| fixture.random([11, cols], 1.0));
            let dots = fixture.blank(DType::F32, [1, 11]);
            row_dots(fixture.device.stream(), a.view(), b.view(), dots.view()).unwrap();
            let dot = |row: usize| (row * cols..(row + 1) * cols).map(|at| a.values[at] * b.values[at]).sum();
            fixture.expect(&dots, &Vec::from_iter((0..11).map(dot)), (cols as f64).sqrt());
        }
    });
}

on_both_devices!(rows_go_out_and_are_summed_as_in_f64, dots_match_f64);
