use super::*;
use crate::Device;
use crate::ops::testing::{Fixture, Sample, in_every_setting};
use crate::test_support::on_both_devices;

const LEN: usize = 70_003;

fn expect_rounded_copy(fixture: &mut Fixture, main: &Sample, compute: &Sample) {
    let rounded: Vec<f64> =
        fixture.read(main).into_iter().map(|value| fixture.dtype.round(value as f32).into()).collect();
    assert!(fixture.read(compute) == rounded);
}

fn adamw_follows_pytorch(device: &Device) {
    in_every_setting(device, |fixture| {
        let main = fixture.random_of(DType::F32, [1, LEN], 1.0);
        let compute = fixture.blank(fixture.dtype, [1, LEN]);
        let [m, v] = [(); 2].map(|()| fixture.random_of(DType::F32, [1, LEN], 0.0));
        let [mut weights, mut means, mut squares] = [&main, &m, &v].map(|sample| sample.values.clone());
        for step in 1..=3 {
            let grad = fixture.random_of(DType::F32, [1, LEN], 4.0);
            let settings = AdamWStep {
                lr: 0.1,
                beta1: 0.9,
                beta2: 0.999,
                eps: 1e-3,
                weight_decay: 0.2,
                step,
                grad_scale: 0.25,
                rounding: Rounding::default(),
            };
            adamw(
                fixture.device.stream(),
                grad.view(),
                main.view(),
                m.view(),
                v.view(),
                Some(compute.view()),
                settings,
            )
            .unwrap();
            for i in 0..LEN {
                let g = grad.values[i] * 0.25;
                means[i] = 0.9 * means[i] + 0.1 * g;
                squares[i] = 0.999 * squares[i] + 0.001 * g * g;
                let mean = means[i] / (1.0 - 0.9f64.powi(step as i32));
                let square = squares[i] / (1.0 - 0.999f64.powi(step as i32));
                weights[i] = weights[i] * (1.0 - 0.1 * 0.2) - 0.1 * mean / (square.sqrt() + 1e-3);
            }
        }
        fixture.expect(&main, &weights, 1.0);
        fixture.expect(&m, &means, 0.1);
        fixture.expect(&v, &squares, 0.003);
        expect_rounded_copy(fixture, &main, &compute);
    });
}

fn sgd_follows_pytorch_with_and_without_momentum(device: &Device) {
    in_every_setting(device, |fixture| {
        for with_momentum in [false, true] {
            let [grad, main, velocity] = [(); 3].map(|()| fixture.random_of(DType::F32, [1, LEN], 1.0));
            let compute = fixture.blank(fixture.dtype, [1, LEN]);
            let settings =
                SgdStep { lr: 0.1, momentum: 0.9, weight_decay: 0.2, grad_scale: 0.25, rounding: Rounding::default() };
            let momentum = with_momentum.then(|| velocity.view());
            sgd(fixture.device.stream(), grad.view(), main.view(), momentum, Some(compute.view()), settings).unwrap();
            let carried = if with_momentum { 0.9 } else { 0.0 };
            let direction: Vec<f64> =
                (0..LEN).map(|i| 0.25 * grad.values[i] + 0.2 * main.values[i] + carried * velocity.values[i]).collect();
            fixture.expect(&main, &(0..LEN).map(|i| main.values[i] - 0.1 * direction[i]).collect::<Vec<_>>(), 0.1);
            fixture.expect(&velocity, if with_momentum { &direction } else { &velocity.values }, 0.2);
            expect_rounded_copy(fixture, &main, &compute);
        }
    });
}

/// 300 updates of a thousandth each. Rounded to the nearest, the moments would never leave 1.
fn decayed_bf16_moments(device: &Device, cut: usize) -> [Vec<f64>; 2] {
    const LEN: usize = 4099;
    let fixture = &mut Fixture::new(device, DType::BF16, 0);
    let [grad, main] = [(); 2].map(|()| fixture.random_of(DType::F32, [1, LEN], 0.0));
    let moments = [(); 2].map(|()| fixture.matrix(DType::BF16, [1, LEN], &[1.0; LEN]));
    for (step, range) in (1..=300u64).flat_map(|step| [(step, 0..cut), (step, cut..LEN)]) {
        let rounding = Rounding { key: step.wrapping_mul(0x9e37_79b9_7f4a_7c15), first: range.start as u64 };
        let settings = AdamWStep {
            lr: 0.0,
            beta1: 0.999,
            beta2: 0.999,
            eps: 1.0,
            weight_decay: 0.0,
            step,
            grad_scale: 1.0,
            rounding,
        };
        let [grad, main, m, v] =
            [&grad, &main, &moments[0], &moments[1]].map(|all| all.view().slice(range.clone()).unwrap());
        adamw(device.stream(), grad, main, m, v, None, settings).unwrap();
    }
    moments.each_ref().map(|moment| fixture.read(moment))
}

fn bf16_moments_keep_their_mean_and_their_bits_wherever_they_are_cut(device: &Device) {
    let moments = decayed_bf16_moments(device, 1001);
    for moment in &moments {
        let mean = moment.iter().sum::<f64>() / moment.len() as f64;
        // Each is off by about 0.025, so their mean by 0.0004.
        assert!((mean - 0.999f64.powi(300)).abs() < 2e-3, "{mean}");
    }
    assert!(moments[0] != moments[1]);
    assert!(moments == decayed_bf16_moments(&Device::cpu(), 7));
}

fn muons_halves_follow_pytorch(device: &Device) {
    in_every_setting(device, |fixture| {
        let stream = &fixture.device.stream().clone();
        for nesterov in [false, true] {
            let [grad, average, main] = [(); 3].map(|()| fixture.random_of(DType::F32, [1, LEN], 1.0));
            let [direction, compute] = [(); 2].map(|()| fixture.blank(fixture.dtype, [1, LEN]));
            let step = MomentumStep { momentum: 0.75, nesterov, grad_scale: 0.5, rounding: Rounding::default() };
            momentum(stream, grad.view(), average.view(), direction.view(), step).unwrap();
            let towards_grad = |old: &[f64]| Vec::from_iter((0..LEN).map(|i| 0.75 * old[i] + 0.125 * grad.values[i]));
            let new_average = towards_grad(&average.values);
            fixture.expect(&average, &new_average, 0.5);
            fixture.expect(&direction, &if nesterov { towards_grad(&new_average) } else { new_average }, 0.5);

            descend(stream, direction.view(), main.view(), Some(compute.view()), 0.875, 0.25).unwrap();
            let step = fixture.read(&direction);
            fixture.expect(&main, &Vec::from_iter((0..LEN).map(|i| 0.875 * main.values[i] - 0.25 * step[i])), 0.5);
            expect_rounded_copy(fixture, &main, &compute);
        }
    });
}

on_both_devices!(
    adamw_follows_pytorch,
    bf16_moments_keep_their_mean_and_their_bits_wherever_they_are_cut,
    muons_halves_follow_pytorch,
    sgd_follows_pytorch_with_and_without_momentum
);
