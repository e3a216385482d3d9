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
            let settings =
                AdamWStep { lr: 0.1, beta1: 0.9, beta2: 0.999, eps: 1e-3, weight_decay: 0.2, step, grad_scale: 0.25 };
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
            let settings = SgdStep { lr: 0.1, momentum: 0.9, weight_decay: 0.2, grad_scale: 0.25 };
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

on_both_devices!(adamw_follows_pytorch, sgd_follows_pytorch_with_and_without_momentum);
