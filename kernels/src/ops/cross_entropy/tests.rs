use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

fn losses_and_gradients_match_f64(device: &Device) {
    const TOKENS: usize = 5;
    in_every_setting(device, |fixture| {
        for (vocab, size, weighted) in
            [(1, 1.0, false), (37, 200.0, false), (2048, 5.0, true), (50_257, 8.0, true), (65_544, 8.0, false)]
        {
            let logits = fixture.random([TOKENS, vocab], size);
            let weights = fixture.random_of(DType::F32, [1, TOKENS], 1.0);
            let targets = [0, vocab as u32 - 1, IGNORED, vocab as u32 / 2, vocab as u32 / 3];
            let mut expected = Vec::new();
            let mut gradient = Vec::new();
            for (token, row) in logits.values.chunks(vocab).enumerate() {
                let target = targets[token] as usize;
                let sum = row.iter().map(|logit| logit.exp()).sum::<f64>();
                let weight = if target >= vocab {
                    0.0
                } else if weighted {
                    weights.values[token]
                } else {
                    1.0
                };
                expected.push(weight * (sum.ln() - row.get(target).unwrap_or(&0.0)));
                gradient.extend((0..vocab).map(|i| 3.0 * weight * (row[i].exp() / sum - f64::from(i == target))));
            }
            for scale in [None, Some(3.0)] {
                let losses = fixture.blank(DType::F32, [1, TOKENS]);
                let targets = fixture.indices(&targets);
                let weights = weighted.then(|| weights.view());
                cross_entropy(fixture.device.stream(), logits.view(), targets.view(), weights, losses.view(), scale)
                    .unwrap();
                fixture.expect(&losses, &expected, size / 2.0);
                fixture.expect(&logits, if scale.is_some() { &gradient } else { &logits.values }, 0.5);
            }
        }
    });
}

fn bad_logits_and_targets_do_not_pass_for_numbers(device: &Device) {
    let loss = |logits: [f32; 2], target: u32| {
        let logits = device.tensor(&logits, 1, 2)?;
        let losses = device.zeros(DType::F32, 1, 1)?;
        let targets = device.tensor(&[target], 1, 1)?;
        cross_entropy(device.stream(), logits.view(), targets.view(), None, losses.view(), Some(1.0))?;
        Ok::<_, crate::Error>((
            device.stream().read::<f32>(losses.view())?[0],
            device.stream().read::<f32>(logits.view())?,
        ))
    };
    assert_eq!(loss([f32::NEG_INFINITY, 1.0], 1).unwrap(), (0.0, vec![0.0, 0.0]));
    assert_eq!(loss([f32::NAN, 1.0], IGNORED).unwrap(), (0.0, vec![0.0, 0.0]));
    for bad in [f32::NAN, f32::INFINITY] {
        let (loss, gradient) = loss([bad, 1.0], 1).unwrap();
        assert!(loss.is_nan() && gradient[1].is_nan());
    }
    match loss([0.0, 1.0], 2) {
        Ok((loss, _)) => assert!(device.is_cuda() && loss.is_nan()),
        Err(error) => assert_eq!(error.to_string(), "cross_entropy: target 2 of token 0 is not below 2"),
    }
}

on_both_devices!(losses_and_gradients_match_f64, bad_logits_and_targets_do_not_pass_for_numbers);
