use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

fn fill_sets_every_element_and_no_other(device: &Device) {
    in_every_setting(device, |fixture| {
        for shape in [[0, 5], [3, 0], [1, 1], [7, 13], [3, 40_000]] {
            let dst = fixture.blank(fixture.dtype, shape);
            fill(fixture.device.stream(), dst.view(), 0.3).unwrap();
            fixture.expect(&dst, &vec![0.3; shape[0] * shape[1]], 0.01);
        }
    });
    let words = device.tensor(&[-1i64; 4], 1, 4).unwrap();
    fill(device.stream(), words.view().slice(1..3).unwrap(), 0.0).unwrap();
    assert_eq!(device.stream().read::<i64>(words.view()).unwrap(), [-1, 0, 0, -1]);
    assert!(fill(device.stream(), words.view(), 1.0).is_err());
    assert!(fill(device.stream(), words.view().read_only(), 0.0).is_err());
}

fn normals(device: &Device, key: u64, first_index: u64, len: usize) -> Vec<f32> {
    let dst = device.zeros(DType::F32, 1, len).unwrap();
    fill_normal(device.stream(), dst.view(), key, first_index, 0.5).unwrap();
    device.stream().read(dst.view()).unwrap()
}

fn normal_values_depend_only_on_key_and_index(device: &Device) {
    let first = (1 << 32) - 1000;
    let whole = normals(&Device::cpu_with_threads(1), 7, first, 200_001);
    assert!(normals(device, 7, first, 200_001) == whole);
    assert!(normals(device, 7, first + 1237, 5003) == whole[1237..6240]);
}

on_both_devices!(fill_sets_every_element_and_no_other, normal_values_depend_only_on_key_and_index);

#[test]
fn normal_values_have_the_right_moments_and_are_uncorrelated() {
    const LEN: usize = 1_000_000;
    let [a, b] = [0, 1].map(|key| normals(&Device::cpu(), key, 0, LEN + 1));
    let mean = |term: &dyn Fn(usize) -> f32| (0..LEN).map(|i| f64::from(term(i))).sum::<f64>() / LEN as f64;
    // Four standard errors each.
    assert!(mean(&|i| 2.0 * a[i]).abs() < 0.004);
    assert!((mean(&|i| (2.0 * a[i]).powi(2)) - 1.0).abs() < 0.006);
    assert!((mean(&|i| (2.0 * a[i]).powi(4)) - 3.0).abs() < 0.04);
    assert!(mean(&|i| 4.0 * a[i] * a[i + 1]).abs() < 0.004);
    assert!(mean(&|i| 4.0 * a[i] * b[i]).abs() < 0.004);
}

#[test]
fn quantiles_match_the_normal_distribution() {
    // Python's NormalDist().inv_cdf((1 + x) / 2).
    for (x, expected) in [
        (0.125, 0.157310685),
        (0.5, 0.674489750),
        (0.96875, 2.153874694),
        (1.0 - 1.0 / 1024.0, 3.297193346),
        (1.0 - 1.0 / 16_777_216.0, 5.419983175),
    ] {
        assert!((f64::from(cpu::normal_quantile(x)) / expected - 1.0).abs() < 1e-6, "{x}");
        assert_eq!(cpu::normal_quantile(-x), -cpu::normal_quantile(x));
    }
}
