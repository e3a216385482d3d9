use super::*;
use crate::Device;
use crate::ops::{IGNORED, convert};
use crate::test_support::on_both_devices;

const PLAIN: Sampler = Sampler { repetition_penalty: 1.0, temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0 };

/// Draws `rows` times from the same logits. All of `marked` but the last `banned` are penalised.
fn draw(
    device: &Device,
    dtype: DType,
    sampler: Sampler,
    logits: &[f32],
    rows: usize,
    marked: &[u32],
    banned: usize,
) -> Vec<u32> {
    let stream = device.stream();
    let wide = device.tensor(&logits.repeat(rows), rows, logits.len()).unwrap();
    let narrow = device.zeros(dtype, rows, logits.len()).unwrap();
    convert(stream, wide.view(), narrow.view(), crate::Write::Set).unwrap();
    let draws = Vec::from_iter((0..rows as u32).map(|row| Draw {
        key: [row.wrapping_mul(0x9e37_79b9), row.wrapping_mul(0x2545_f491) ^ 7],
        first_marked: 1,
        penalised: (marked.len() - banned) as u32,
        banned: banned as u32,
    }));
    let draws = device.tensor(bytemuck::cast_slice::<_, u32>(&draws), rows, Draw::WORDS).unwrap();
    let marked = device.tensor(&[&[0], marked].concat(), 1, marked.len() + 1).unwrap();
    let [workspace, tokens] =
        [Sampler::workspace_cols(logits.len()), 1].map(|cols| device.zeros(DType::U32, rows, cols).unwrap());
    sampler.sample(stream, narrow.view(), draws.view(), marked.view(), workspace.view(), tokens.view()).unwrap();
    stream.read(tokens.view()).unwrap()
}

/// Pearson's test, which a right sampler fails about once in a million.
fn assert_drawn_from(classes: impl Iterator<Item = usize>, weights: &[f64]) {
    let mut counts = vec![0.0; weights.len()];
    classes.for_each(|class| counts[class] += 1.0);
    let per_weight = counts.iter().sum::<f64>() / weights.iter().sum::<f64>();
    let term = |(count, weight): (&f64, &f64)| (count - weight * per_weight).powi(2) / (weight * per_weight).max(1e-9);
    let chi_square: f64 = counts.iter().zip(weights).map(term).sum();
    assert!(chi_square < 24.0 + 2.5 * weights.len() as f64, "{counts:?} for {weights:?}: {chi_square}");
}

fn tokens_come_up_as_often_as_their_probability_says(device: &Device) {
    let logits = [0.1f32, 0.4, 0.0, 0.2, 0.3].map(f32::ln);
    for (sampler, marked, banned, weights) in [
        (PLAIN, &[][..], 0, [1.0, 4.0, 0.0, 2.0, 3.0]),
        (Sampler { temperature: 0.0, ..PLAIN }, &[], 0, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (Sampler { temperature: 0.5, top_k: 99, ..PLAIN }, &[], 0, [1.0, 16.0, 0.0, 4.0, 9.0]),
        (Sampler { top_k: 2, ..PLAIN }, &[], 0, [0.0, 4.0, 0.0, 0.0, 3.0]),
        (Sampler { top_p: 0.75, ..PLAIN }, &[], 0, [0.0, 4.0, 0.0, 2.0, 3.0]),
        (Sampler { top_p: 0.01, ..PLAIN }, &[], 0, [0.0, 1.0, 0.0, 0.0, 0.0]),
        // Of the three that top-k leaves, the first two have 7 / 9.
        (Sampler { top_k: 3, top_p: 0.75, ..PLAIN }, &[], 0, [0.0, 4.0, 0.0, 0.0, 3.0]),
        (Sampler { min_p: 0.6, ..PLAIN }, &[], 0, [0.0, 4.0, 0.0, 0.0, 3.0]),
        (Sampler { repetition_penalty: 2.0, ..PLAIN }, &[1, 1, 99, 4], 1, [1.0, 1.6, 0.0, 2.0, 0.0]),
    ] {
        let tokens = draw(device, DType::F32, sampler, &logits, 20_000, marked, banned);
        assert_drawn_from(tokens.into_iter().map(|token| token as usize), &weights);
    }
}

fn a_long_tail_gets_its_share(device: &Device) {
    // Eight classes of 1,250 tokens, whose logits bf16 holds exactly.
    let logits = Vec::from_iter((0..10_000).map(|token| (token % 8) as f32 * -0.5));
    let weights = Vec::from_iter((0..8).map(|class| (f64::from(class) * -0.5).exp()));
    // Top-k and top-p both end within the third class.
    for (sampler, kept) in [(PLAIN, 8), (Sampler { top_k: 2600, ..PLAIN }, 3), (Sampler { top_p: 0.7, ..PLAIN }, 3)] {
        let tokens = draw(device, DType::BF16, sampler, &logits, 600, &[], 0);
        assert_drawn_from(tokens.iter().map(|&token| token as usize % 8), &weights[..kept]);
        assert_drawn_from(tokens.iter().map(|&token| token as usize / 1000), &[1.0; 10]);
        if device.is_cuda() {
            assert_eq!(tokens, draw(&Device::cpu(), DType::BF16, sampler, &logits, 600, &[], 0));
        }
    }
}

fn logits_that_are_not_finite_give_no_token(device: &Device) {
    for logits in [[0.0, f32::NAN], [0.0, f32::INFINITY], [f32::NEG_INFINITY; 2]] {
        assert_eq!(draw(device, DType::F32, PLAIN, &logits, 1, &[], 0), [IGNORED]);
    }
    assert_eq!(draw(device, DType::F32, Sampler { temperature: 0.0, ..PLAIN }, &[1.0, 2.0, 2.0], 1, &[], 0), [1]);
}

on_both_devices!(
    tokens_come_up_as_often_as_their_probability_says,
    a_long_tail_gets_its_share,
    logits_that_are_not_finite_give_no_token
);
