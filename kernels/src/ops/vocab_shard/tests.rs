use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

/// The other rank's statistics are worked out in f64, and written in place of a collective.
fn a_part_of_the_vocabulary_gets_its_part_of_the_whole_gradient(device: &Device) {
    const TOKENS: usize = 4;
    in_every_setting(device, |fixture| {
        for (first_word, words, size) in [(1, 1, 1.0), (20, 37, 100.0), (9, 16_392, 8.0)] {
            let stream = fixture.device.stream().clone();
            let theirs = fixture.random([TOKENS, first_word], size).values;
            let logits = fixture.random([TOKENS, words], size);
            let weights = fixture.random_of(DType::F32, [1, TOKENS], 1.0);
            let targets = [0, first_word as u32, IGNORED, (first_word + words - 1) as u32];

            let mut their_statistics = Vec::new();
            let mut expected = Vec::new();
            let mut gradient = Vec::new();
            for (token, (theirs, own)) in theirs.chunks(first_word).zip(logits.values.chunks(words)).enumerate() {
                let target = targets[token] as usize;
                let row = [theirs, own].concat();
                let sum_of = |logits: &[f64]| logits.iter().map(|logit| logit.exp()).sum::<f64>();
                their_statistics.push(sum_of(theirs).ln() as f32);
                their_statistics.push(theirs.get(target).map_or(f32::NEG_INFINITY, |&logit| logit as f32));
                let sum = sum_of(&row);
                let weight = if target < row.len() { weights.values[token] } else { 0.0 };
                expected.push(weight * (sum.ln() - row.get(target).unwrap_or(&0.0)));
                gradient.extend(
                    (first_word..row.len()).map(|i| 3.0 * weight * (row[i].exp() / sum - f64::from(i == target))),
                );
            }

            let all_gather = |own: View, all: View| {
                stream.write(all.slice_rows(0..TOKENS)?, &their_statistics)?;
                stream.copy(own, all.slice_rows(TOKENS..2 * TOKENS)?)
            };
            let rooms = [TOKENS, 2 * TOKENS].map(|rows| fixture.device.zeros(DType::F32, rows, 2).unwrap());
            let [statistics, all_statistics] = rooms.each_ref().map(|room| room.view());
            let shard = VocabShard { first_word, statistics, all_statistics, all_gather: &all_gather };
            for scale in [None, Some(3.0)] {
                let losses = fixture.blank(DType::F32, [1, TOKENS]);
                let targets = fixture.indices(&targets);
                shard
                    .cross_entropy(&stream, logits.view(), targets.view(), Some(weights.view()), losses.view(), scale)
                    .unwrap();
                fixture.expect(&losses, &expected, size);
                // The log of the sum travels in fp32, so its error grows with the logits.
                fixture.expect(&logits, if scale.is_some() { &gradient } else { &logits.values }, size);
            }
        }
    });
}

on_both_devices!(a_part_of_the_vocabulary_gets_its_part_of_the_whole_gradient);
