use super::*;
use crate::Device;
use crate::ops::testing::Fixture;
use crate::test_support::on_both_devices;

const SETTINGS: NewtonSchulz = NewtonSchulz { steps: 5, coefficients: [3.4445, -4.775, 2.0315], eps: 1e-7 };

/// `a · b`, where `a` has `k` columns.
fn product(a: &[f64], b: &[f64], k: usize) -> Vec<f64> {
    let n = b.len() / k;
    Vec::from_iter((0..a.len() / k * n).map(|at| (0..k).map(|i| a[at / n * k + i] * b[i * n + at % n]).sum()))
}

/// PyTorch's formula. `X · Xᵀ` serves a tall matrix too, since `p(X · Xᵀ) · X = X · p(Xᵀ · X)`.
fn in_f64(x: &[f64], rows: usize, cols: usize) -> Vec<f64> {
    let [a, b, c] = SETTINGS.coefficients.map(f64::from);
    let norm = x.iter().map(|value| value * value).sum::<f64>().sqrt().max(1e-7);
    let mut x = Vec::from_iter(x.iter().map(|value| value / norm));
    for _ in 0..SETTINGS.steps {
        let transposed = Vec::from_iter((0..x.len()).map(|at| x[at % rows * cols + at / rows]));
        let gram = product(&x, &transposed, cols);
        let once = product(&gram, &x, rows);
        let twice = product(&gram, &once, rows);
        x = Vec::from_iter((0..x.len()).map(|at| a * x[at] + b * once[at] + c * twice[at]));
    }
    x
}

/// PyTorch's own bf16 iterations are off by 1 to 2% on such matrices.
fn each_matrix_is_as_near_to_f64_as_bf16_allows(device: &Device) {
    let fixture = &mut Fixture::new(device, DType::BF16, 0);
    for [rows, cols] in [[64, 192], [128, 64], [64, 64], [37, 50], [21, 5]] {
        for is_grouped in [false, true] {
            let shape = Stacked { count: 3, rows, cols, is_grouped };
            let len = rows * cols;
            let values = Vec::from_iter((0..3 * len).map(|at| fixture.uniform() * [1e-4, 0.0, 30.0][at / len]));
            let x = fixture.matrix(DType::BF16, [1, 3 * len], &values);
            let workspace = device.zeros(DType::U8, 1, shape.workspace_bytes()).unwrap();
            SETTINGS.run(device.stream(), x.view(), shape, workspace.view()).unwrap();
            for (found, given) in fixture.read(&x).chunks(len).zip(x.values.chunks(len)) {
                let exact = in_f64(given, rows, cols);
                let error: f64 = found.iter().zip(&exact).map(|(found, exact)| (found - exact).powi(2)).sum();
                let size: f64 = exact.iter().map(|value| value * value).sum();
                assert!(error.sqrt() <= 0.04 * size.sqrt(), "{shape:?}: {}", (error / size).sqrt());
            }
        }
    }
}

on_both_devices!(each_matrix_is_as_near_to_f64_as_bf16_allows);
