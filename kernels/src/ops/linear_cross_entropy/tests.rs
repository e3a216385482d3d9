use super::*;
use crate::Device;
use crate::ops::testing::Fixture;
use crate::ops::{IGNORED, Quantized};
use crate::test_support::on_both_devices;

const HIDDEN: usize = 16;
const SCALE: f64 = 3.0;

fn gap(found: &[f64], expected: &[f64]) -> f64 {
    let squares: f64 = found.iter().zip(expected).map(|(found, expected)| (found - expected).powi(2)).sum();
    (squares / expected.iter().map(|value| value * value).sum::<f64>()).sqrt()
}

/// Logits are whole multiples of `unit` up to 256 of them, which bf16 holds exactly. FP8 holds their factors.
/// Another rank has the words before `first_word`.
fn check(device: &Device, [tokens, vocab]: [usize; 2], unit: f64, first_word: usize) {
    let fixture = &mut Fixture::new(device, DType::BF16, 8);
    let stream = device.stream();
    let mut whole_numbers = |rows: usize, unit: f64| {
        let values = Vec::from_iter((0..rows * HIDDEN).map(|_| (4.4 * fixture.uniform()).round() * unit));
        fixture.matrix(DType::BF16, [rows, HIDDEN], &values)
    };
    let x = whole_numbers(tokens, 1.0);
    let weight = whole_numbers(vocab, unit);
    let all_weights = [&whole_numbers(first_word.max(1), unit).values[..first_word * HIDDEN], &weight.values].concat();
    let words = first_word + vocab;
    let token_weights = fixture.random_of(DType::F32, [1, tokens], 1.0);

    let mut targets = Vec::new();
    let mut losses = Vec::new();
    let mut their_statistics = Vec::new();
    let mut dx = vec![0.0; tokens * HIDDEN];
    let mut dw = vec![0.0; vocab * HIDDEN];
    for (token, row) in x.values.chunks(HIDDEN).enumerate() {
        let dot = |other: &[f64]| row.iter().zip(other).map(|(a, b)| a * b).sum::<f64>();
        let logits = Vec::from_iter(all_weights.chunks(HIDDEN).map(dot));
        let best = (0..words).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap();
        let target = [words - 1, best, token * 31 % words, 0][token % 4];
        let factor = if token % 7 == 3 { 0.0 } else { token_weights.values[token] };
        targets.push(if token % 7 == 3 { IGNORED } else { target as u32 });
        let sum: f64 = logits.iter().map(|logit| (logit - logits[best]).exp()).sum();
        losses.push(factor * (sum.ln() + logits[best] - logits[target]));
        let theirs = &logits[..first_word];
        let top = theirs.iter().copied().fold(f64::MIN, f64::max);
        their_statistics.push((top + theirs.iter().map(|logit| (logit - top).exp()).sum::<f64>().ln()) as f32);
        their_statistics.push(theirs.get(target).map_or(f32::NEG_INFINITY, |&logit| logit as f32));
        for (word, logit) in logits[first_word..].iter().enumerate() {
            let gradient =
                SCALE * factor * ((logit - logits[best]).exp() / sum - f64::from(first_word + word == target));
            for col in 0..HIDDEN {
                dx[token * HIDDEN + col] += gradient * weight.values[word * HIDDEN + col];
                dw[word * HIDDEN + col] += gradient * row[col];
            }
        }
    }

    let targets = fixture.indices(&targets);
    let found_losses = fixture.blank(DType::F32, [1, tokens]);
    let found_dw = fixture.blank(DType::F32, [vocab, HIDDEN]);
    let [found_dx, scaled_x] = [(); 2].map(|()| fixture.blank(DType::BF16, [tokens, HIDDEN]));
    let logits = fixture.blank(DType::BF16, [tokens, vocab.next_multiple_of(64)]);
    let workspace = fixture.blank(DType::F32, [1, LinearCrossEntropy::workspace_len(tokens, vocab)]);
    let all_gather = |own: View, all: View| {
        stream.write(all.slice_rows(0..tokens)?, &their_statistics)?;
        stream.copy(own, all.slice_rows(tokens..2 * tokens)?)
    };
    let rooms = [tokens, 2 * tokens].map(|rows| device.zeros(DType::F32, rows, 2).unwrap());
    let [statistics, all_statistics] = rooms.each_ref().map(|room| room.view());
    let operation = LinearCrossEntropy {
        shard: (first_word > 0).then_some(VocabShard {
            first_word,
            statistics,
            all_statistics,
            all_gather: &all_gather,
        }),
        x: x.view(),
        weight: weight.view(),
        targets: targets.view(),
        token_weights: Some(token_weights.view()),
        losses: found_losses.view(),
        gradient_scale: SCALE as f32,
        dx: found_dx.view(),
        logits: logits.view(),
        scaled_x: scaled_x.view(),
        workspace: workspace.view(),
    };
    // One rounding to bf16 is up to 2⁻⁸, and less than half of that in the mean of squares. A loss has those of its
    // terms, and a gradient three in a row.
    let rounding = 0.5f64.powi(8);
    let mut compare = |gradient_rounding: f64| {
        for (found, expected) in fixture.read(&found_losses).into_iter().zip(&losses) {
            assert!((found - expected).abs() <= rounding + 1e-6 * expected.abs(), "a loss is {found}, not {expected}");
        }
        for (found, expected) in [(&found_dx, &dx), (&found_dw, &dw)] {
            let gap = gap(&fixture.read(found), expected);
            assert!(gap < gradient_rounding, "{:?} is off by {gap}", found.view());
        }
        fixture.read(&logits);
        fixture.read(&workspace);
    };

    let [dy, input] = operation.run(stream).unwrap();
    let is_hopper = stream.cuda().is_some_and(|cuda| cuda.context().architecture() == 90);
    assert_eq!(input.address() == scaled_x.view().address(), is_hopper, "which path has run");
    matmul(stream, dy.t(), input, found_dw.view(), Write::Set).unwrap();
    compare(rounding);

    let padded = logits.view().cols();
    let rooms = [[padded, HIDDEN], [tokens, HIDDEN], [tokens, padded]].map(|[rows, cols]| {
        [(DType::F32, 1, 1), (DType::F8E4M3, rows, cols), (DType::F8E4M3, cols, rows.next_multiple_of(16))]
            .map(|(dtype, rows, cols)| device.zeros(dtype, rows, cols).unwrap())
    });
    let [weight, x, dy] = rooms.each_ref().map(|[scale, plain, transposed]| Quantized {
        scale: scale.view(),
        plain: plain.view(),
        transposed: Some(transposed.view()),
    });
    Fp8Operands::write_weight(stream, operation.weight, weight).unwrap();
    for old in [operation.losses, operation.dx] {
        crate::ops::fill(stream, old, f32::NAN).unwrap();
    }
    let [dy, input] = operation.run_in_fp8(stream, Fp8Operands { weight, x, dy }).unwrap();
    matmul(stream, dy.t(), input, found_dw.view(), Write::Set).unwrap();
    // The logits' gradient is rounded to FP8: by up to 2⁻⁴, and about half of that in the mean of squares.
    compare(0.6 * 0.5f64.powi(4));
}

fn losses_and_gradients_match_f64_however_large_the_logits(device: &Device) {
    // A GPU needs enough tiles for its epilogue: of three panels, and of four.
    let shapes: &[_] = if device.is_cuda() { &[[250, 12_099], [500, 8_448]] } else { &[[90, 131]] };
    for &shape in shapes {
        // With the larger unit, losses reach several hundred.
        for unit in [1.0 / 16.0, 2.0] {
            check(device, shape, unit, 0);
            check(device, shape, unit, shape[1] / 2);
        }
    }
}

on_both_devices!(losses_and_gradients_match_f64_however_large_the_logits);
