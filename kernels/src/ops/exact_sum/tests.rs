use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

fn words_after(device: &Device, add: fn(&Stream, View, View) -> Result<()>, parts: &[View]) -> Vec<i64> {
    let acc = device.zeros(DType::I64, 1, ExactSum::LEN).unwrap();
    for &part in parts.iter() {
        add(device.stream(), part, acc.view()).unwrap();
    }
    device.stream().read(acc.view()).unwrap()
}

fn the_sum_of_squares_does_not_depend_on_the_cut(device: &Device) {
    in_every_setting(device, |fixture| {
        let len = 1031 * BLOCK;
        let cut = 3 * BLOCK;
        let values: Vec<f64> =
            (0..len).map(|i| fixture.uniform() * 1.5f64.powi((i / BLOCK % 40) as i32 - 20)).collect();
        let src = fixture.matrix(DType::F32, [1, len], &values);
        let whole = words_after(&fixture.device, add_squares, &[src.view()]);
        let parts = [cut..len, 0..0, 0..cut].map(|range| src.view().slice(range).unwrap());
        assert_eq!(words_after(&fixture.device, add_squares, &parts), whole);
        let expected: f64 = src.values.iter().map(|value| value * value).sum();
        assert!((ExactSum::value(&whole) / expected - 1.0).abs() < 1e-7);
    });
}

fn values_add_exactly_and_a_non_finite_one_shows(device: &Device) {
    let sum = |add, values: &[f32]| {
        let src = device.tensor(values, 1, values.len()).unwrap();
        ExactSum::value(&words_after(device, add, &[src.view()]))
    };
    assert_eq!(sum(add_values, &[]), 0.0);
    assert_eq!(sum(add_values, &[f32::MAX, 0.375, f32::MAX, -f32::MAX, -f32::MAX, -1.0]), -0.625);
    assert_eq!(sum(add_values, &[f32::MAX; 3]), 3.0 * f64::from(f32::MAX));
    assert_eq!(sum(add_values, &[1e-45, 1e-38]), f64::from(1e-45f32) + f64::from(1e-38f32));
    assert_eq!(sum(add_values, &vec![0.1; 300_001]), 300_001.0 * f64::from(0.1f32));
    for bad in [f32::NAN, f32::NEG_INFINITY] {
        let mut values = [1.0; 2 * BLOCK];
        values[200] = bad;
        assert!(sum(add_values, &values).is_nan() && sum(add_squares, &values).is_nan());
    }
}

on_both_devices!(the_sum_of_squares_does_not_depend_on_the_cut, values_add_exactly_and_a_non_finite_one_shows);
