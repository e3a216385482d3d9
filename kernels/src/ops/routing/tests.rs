use super::*;
use crate::ops::testing::{Fixture, slope};
use crate::test_support::on_both_devices;
use crate::{Device, Tensor};

/// Tokens, experts and k: more of each than a warp has lanes, more chunks too, and all experts picked.
const SHAPES: [[usize; 3]; 4] = [[1, 1, 1], [70, 5, 2], [2100, 70, 3], [9, 40, 40]];

struct Case {
    logits: Vec<Vec<f64>>,
    is_real: Vec<u32>,
    tensors: [Tensor; 3],
    renormalizes: bool,
}

fn softmax(logits: &[f64]) -> Vec<f64> {
    let sum: f64 = logits.iter().map(|logit| logit.exp()).sum();
    logits.iter().map(|logit| logit.exp() / sum).collect()
}

impl Case {
    /// Logits have few values, so many are equal. Expert 1 is the worst for all, and some tokens are padding.
    fn route(device: &Device, [tokens, experts, k]: [usize; 3], renormalizes: bool) -> Self {
        let mut fixture = Fixture::new(device, DType::F32, 0);
        let mut logit = |expert| if expert == 1 { -9.0 } else { (fixture.uniform() * 4.0).round() / 2.0 };
        let logits = Vec::from_iter((0..tokens).map(|_| Vec::from_iter((0..experts).map(&mut logit))));
        let probabilities = Vec::from_iter(logits.iter().flat_map(|row| softmax(row)).map(|p| p as f32));
        let is_real = Vec::from_iter((0..tokens).map(|token| u32::from(token % 7 != 3)));
        let tensors = [
            device.tensor(&probabilities, tokens, experts).unwrap(),
            device.zeros(DType::U32, tokens, k).unwrap(),
            device.zeros(DType::F32, tokens, k).unwrap(),
        ];
        let case = Self { logits, is_real, tensors, renormalizes };
        case.routing().top_k(device.stream(), Some(fixture.indices(&case.is_real).view())).unwrap();
        case
    }

    fn routing(&self) -> Routing<'_> {
        let [probabilities, picks, scores] = self.tensors.each_ref().map(Tensor::view);
        Routing { probabilities, picks, scores, renormalizes: self.renormalizes }
    }

    fn best(&self, token: usize) -> Vec<usize> {
        let logits = &self.logits[token];
        let mut experts = Vec::from_iter(0..logits.len());
        experts.sort_by(|&a, &b| logits[b].partial_cmp(&logits[a]).unwrap());
        experts.truncate(self.routing().picks.cols());
        experts
    }

    fn scores(&self, logits: &[f64], best: &[usize]) -> Vec<f64> {
        let probabilities = softmax(logits);
        let divisor = if self.renormalizes { best.iter().map(|&expert| probabilities[expert]).sum() } else { 1.0 };
        best.iter().map(|&expert| probabilities[expert] / divisor).collect()
    }
}

fn the_best_experts_are_picked_and_sorted_in_order(device: &Device) {
    let stream = device.stream();
    for (shape @ [tokens, experts, k], alignment) in SHAPES.into_iter().zip([64, 1, 64, 4]) {
        let case = Case::route(device, shape, alignment > 4);
        let picks = stream.read::<u32>(case.routing().picks).unwrap();
        let scores = stream.read::<f32>(case.routing().scores).unwrap();
        for token in 0..tokens {
            let best = case.best(token);
            for (index, score) in case.scores(&case.logits[token], &best).into_iter().enumerate() {
                let (pick, score) = if case.is_real[token] == 1 { (best[index] as u32, score) } else { (IGNORED, 0.0) };
                assert_eq!(picks[token * k + index], pick);
                assert!((f64::from(scores[token * k + index]) - score).abs() < 1e-6);
            }
        }

        let most_rows = Sorted::most_rows(tokens * k, experts, alignment);
        let lens = [experts + 1, tokens * k, most_rows, Routing::workspace_len(tokens, experts)];
        let tensors = lens.map(|len| device.tensor(&vec![7u32; len], 1, len).unwrap());
        let [offsets, rows, sources, workspace] = tensors.each_ref().map(Tensor::view);
        let counts = device.zeros(DType::F32, 1, experts).unwrap();
        let sorted = Sorted { alignment, offsets, counts: counts.view(), rows, sources };
        case.routing().sort(stream, sorted, workspace).unwrap();

        let mut expected = Vec::new();
        let mut starts = vec![0];
        for (expert, count) in (0..).zip(stream.read::<f32>(counts.view()).unwrap()) {
            let own = Vec::from_iter((0..).zip(&picks).filter(|&(_, &pick)| pick == expert).map(|(index, _)| index));
            assert_eq!(count, own.len() as f32);
            expected.extend(own);
            expected.resize(expected.len().next_multiple_of(alignment), IGNORED);
            starts.push(expected.len() as u32);
        }
        expected.resize(most_rows, IGNORED);
        assert_eq!(stream.read::<u32>(offsets).unwrap(), starts);
        assert_eq!(stream.read::<u32>(sources).unwrap(), expected);
        for (pick, row) in stream.read::<u32>(rows).unwrap().into_iter().enumerate() {
            assert!(if picks[pick] == IGNORED { row == IGNORED } else { expected[row as usize] == pick as u32 });
        }
    }
}

fn the_gradient_matches_finite_differences(device: &Device) {
    for (shape @ [tokens, experts, k], renormalizes) in [([9, 5, 2], true), ([9, 70, 33], false)] {
        for dtype in [DType::F32, DType::BF16] {
            let case = Case::route(device, shape, renormalizes);
            let mut fixture = Fixture::new(device, dtype, 1);
            let d_scores = Vec::from_iter((0..tokens * k).map(|_| fixture.uniform()));
            let balance = Vec::from_iter((0..experts).map(|_| fixture.uniform() as f32));
            let mut dots = vec![0.0; tokens * k];
            let mut rows = vec![IGNORED; tokens * k];
            let mut expected = vec![0.0; tokens * experts];
            for token in (0..tokens).filter(|&token| case.is_real[token] == 1) {
                let best = case.best(token);
                let d_scores = &d_scores[token * k..][..k];
                for (index, score) in case.scores(&case.logits[token], &best).into_iter().enumerate() {
                    let row = tokens * k - 1 - (token * k + index);
                    rows[token * k + index] = row as u32;
                    dots[row] = (score * d_scores[index]) as f32;
                }
                for expert in 0..experts {
                    let objective = |logit| {
                        let mut logits = case.logits[token].clone();
                        logits[expert] = logit;
                        let of_scores: f64 = case.scores(&logits, &best).iter().zip(d_scores).map(|(s, d)| s * d).sum();
                        of_scores
                            + softmax(&logits).iter().zip(&balance).map(|(p, &d)| p * f64::from(d)).sum::<f64>() / 2.0
                    };
                    expected[token * experts + expert] = slope(objective, case.logits[token][expert]);
                }
            }
            let [dots, balance] = [dots, balance].map(|values| device.tensor(&values, 1, values.len()).unwrap());
            let rows = fixture.indices(&rows);
            let d_logits = fixture.blank(dtype, [tokens, experts]);
            let balance = Some((balance.view(), 0.5));
            case.routing().backward(device.stream(), rows.view(), dots.view(), balance, d_logits.view()).unwrap();
            fixture.expect(&d_logits, &expected, 1.0);
        }
    }
}

fn probabilities_that_are_not_numbers_still_pick_distinct_experts(device: &Device) {
    let probabilities = device.tensor(&[f32::NAN, f32::from_bits(u32::MAX), f32::NAN], 1, 3).unwrap();
    let [picks, scores] = [DType::U32, DType::F32].map(|dtype| device.zeros(dtype, 1, 3).unwrap());
    let routing =
        Routing { probabilities: probabilities.view(), picks: picks.view(), scores: scores.view(), renormalizes: true };
    routing.top_k(device.stream(), None).unwrap();
    assert_eq!(device.stream().read::<u32>(picks.view()).unwrap(), [1, 0, 2]);
    assert!(device.stream().read::<f32>(scores.view()).unwrap().iter().all(|score| score.is_nan()));
}

on_both_devices!(
    the_best_experts_are_picked_and_sorted_in_order,
    the_gradient_matches_finite_differences,
    probabilities_that_are_not_numbers_still_pick_distinct_experts
);
