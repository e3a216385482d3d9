use super::*;
use crate::Device;
use crate::ops::testing::{Fixture, Sample, results};
use crate::test_support::on_both_devices;

/// A random `rows × cols` operand, and its values row by row.
fn operand(fixture: &mut Fixture, [rows, cols]: [usize; 2], transposed: bool) -> (Sample, Vec<f64>) {
    let sample = fixture.random(if transposed { [cols, rows] } else { [rows, cols] }, 1.0);
    let at = |i: usize| sample.values[if transposed { i % cols * rows + i / cols } else { i }];
    let values = (0..rows * cols).map(at).collect();
    (sample, values)
}

/// Random operands, and their product in f64.
pub(super) struct Case {
    operands: [(Sample, bool); 2],
    pub(super) product: Vec<f64>,
    /// For `Fixture::expect`. TF32 or a 16-bit partial sum would be off by ten times as much or more.
    pub(super) size: f64,
}

impl Case {
    pub(super) fn new(fixture: &mut Fixture, [m, n, k]: [usize; 3], transposed: [bool; 2]) -> Self {
        let (a, left) = operand(fixture, [m, k], transposed[0]);
        let (b, right) = operand(fixture, [k, n], transposed[1]);
        let mut product = vec![0.0; m * n];
        for (index, left) in left.iter().enumerate() {
            let sums = &mut product[index / k * n..][..n];
            let right = &right[index % k * n..][..n];
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum += left * right;
            }
        }
        Self { operands: [(a, transposed[0]), (b, transposed[1])], product, size: 1.0 + k as f64 / 8.0 }
    }

    pub(super) fn operands(&self) -> [Operand<'_>; 2] {
        self.operands.each_ref().map(|(x, transposed)| if *transposed { x.view().t() } else { x.view().into() })
    }

    pub(super) fn added_to(&self, sample: &Sample) -> Vec<f64> {
        self.product.iter().zip(&sample.values).map(|(a, b)| a + b).collect()
    }
}

fn check_product(fixture: &mut Fixture, [m, n, k]: [usize; 3], transposed: [bool; 2]) {
    let case = Case::new(fixture, [m, n, k], transposed);
    let [a, b] = case.operands();
    let product = &case.product;
    let size = case.size;
    for dtype in [fixture.dtype, DType::F32] {
        let set = fixture.blank(dtype, [m, n]);
        let added = fixture.random_of(dtype, [m, n], 1.0);
        matmul(fixture.device.stream(), a, b, set.view(), Write::Set).unwrap();
        matmul(fixture.device.stream(), a, b, added.view(), Write::Add).unwrap();
        fixture.expect(&set, product, size);
        let sums = case.added_to(&added);
        if fixture.device.is_cuda() && dtype != DType::F32 {
            // Some of cuBLASLt's kernels add in the output's type, and so round twice.
            fixture.expect_after_rounding(&added, &sums, size, |i| product[i]);
        } else {
            fixture.expect(&added, &sums, size);
        }
    }
}

fn products_match_f64_for_every_layout_and_type(device: &Device) {
    // Alignment may change cuBLASLt's algorithm, so the runs are not compared.
    results(device, |fixture| {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            for shape in
                [[3, 5, 0], [0, 2, 3], [1, 1, 1], [1, 9, 33], [13, 1, 7], [17, 35, 2], [37, 19, 67], [32, 64, 48]]
            {
                check_product(fixture, shape, transposed);
            }
        }
        check_product(fixture, [3, 1030, 5], [false, true]);
        check_product(fixture, [1030, 3, 5], [false, false]);
        check_product(fixture, [8, 16, 4099], [true, false]);
    });
}

on_both_devices!(products_match_f64_for_every_layout_and_type);

#[test]
fn threads_and_alignment_change_no_bit_on_a_cpu() {
    let runs = results(&Device::cpu_with_threads(4), |fixture| {
        for [m, n, k] in [[67, 131, 1100], [201, 293, 600], [900, 70, 50], [2, 3000, 600]] {
            let x = fixture.random([m, k], 1.0);
            let w = fixture.random([n, k], 1.0);
            let dy = fixture.random([m, n], 1.0);
            for (a, b) in
                [(x.view().into(), w.view().t()), (dy.view().into(), w.view().into()), (dy.view().t(), x.view().into())]
            {
                let a: Operand = a;
                let b: Operand = b;
                let out = fixture.random_of(DType::F32, [a.shape().0, b.shape().1], 1.0);
                matmul(fixture.device.stream(), a, b, out.view(), Write::Add).unwrap();
                fixture.read(&out);
            }
        }
    });
    assert!(runs.iter().all(|[four, one]| four == one));
}

#[test]
fn wrong_operands_are_named() {
    let device = Device::cpu();
    let [a, square] = [[2, 3], [3, 3]].map(|[rows, cols]| device.zeros(DType::BF16, rows, cols).unwrap());
    let a = a.view();
    let square = square.view();
    let error = |a: View, b: View, out| matmul(device.stream(), a, b, out, Write::Set).unwrap_err().to_string();
    assert_eq!(error(a, a, square), "matmul: cannot multiply bf16[2, 3] by bf16[2, 3]");
    assert_eq!(error(a, square, square), "matmul: out is bf16[3, 3], not bf16[2, 3]");
    assert_eq!(error(a, square, a), "matmul: a and out overlap");
    assert_eq!(error(square, square, square.read_only()), "matmul: out is read-only");
}
