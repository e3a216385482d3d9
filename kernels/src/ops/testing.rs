//! Matrices for the operations' tests, made and read without the operations' help.

use super::simd::levels;
use crate::{DType, Device, Scalar, Tensor, View, bf16, f16};

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

/// What surrounds a matrix. No operation may change it.
const FENCE: f32 = -96.0;

/// Runs `test` for each floating-point type, on aligned contiguous matrices and on misaligned strided ones, which a CPU
/// gets with another thread count and its narrowest vectors. Both must give the same bits.
pub(super) fn in_every_setting(device: &Device, test: impl Fn(&mut Fixture)) {
    for [plain, odd] in results(device, test) {
        assert!(plain == odd, "alignment, the thread count or the vector width changed a result");
    }
}

/// The same runs, without comparing them: all that each has checked, by type.
pub(super) fn results(device: &Device, test: impl Fn(&mut Fixture)) -> [[Vec<u64>; 2]; 3] {
    let other = if device.is_cuda() { device.clone() } else { levels::cpu_with(levels::narrowest()) };
    FLOATS.map(|dtype| {
        [(device, 0), (&other, 1)].map(|(device, margin)| {
            let mut fixture = Fixture::new(device, dtype, margin);
            test(&mut fixture);
            fixture.seen
        })
    })
}

/// One setting of a test.
pub(super) struct Fixture {
    pub(super) device: Device,
    pub(super) dtype: DType,
    /// Columns of fence to the left of each matrix; twice as many lie to its right.
    margin: usize,
    state: u64,
    seen: Vec<u64>,
}

/// A matrix inside a fence, and the values that it started with.
pub(super) struct Sample {
    tensor: Tensor,
    margin: usize,
    pub(super) values: Vec<f64>,
}

impl Sample {
    pub(super) fn view(&self) -> View<'_> {
        let whole = self.tensor.view();
        let rows = whole.slice_rows(0..whole.rows() - 1).unwrap();
        rows.slice_cols(self.margin..whole.cols() - 2 * self.margin).unwrap()
    }
}

impl Fixture {
    pub(super) fn new(device: &Device, dtype: DType, margin: usize) -> Self {
        Self { device: device.clone(), dtype, margin, state: 1, seen: Vec::new() }
    }

    /// Uniform in (-1, 1).
    pub(super) fn uniform(&mut self) -> f64 {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.state >> 40) as f64 / f64::from(1 << 23) - 1.0
    }

    /// A matrix of the setting's type, uniform in `(-size, size)`.
    pub(super) fn random(&mut self, shape: [usize; 2], size: f64) -> Sample {
        self.random_of(self.dtype, shape, size)
    }

    pub(super) fn random_of(&mut self, dtype: DType, [rows, cols]: [usize; 2], size: f64) -> Sample {
        let values: Vec<f64> = (0..rows * cols).map(|_| self.uniform() * size).collect();
        self.matrix(dtype, [rows, cols], &values)
    }

    /// An output full of NaN, which shows if an operation reads it or leaves part of it out.
    pub(super) fn blank(&self, dtype: DType, [rows, cols]: [usize; 2]) -> Sample {
        self.matrix(dtype, [rows, cols], &vec![f64::NAN; rows * cols])
    }

    pub(super) fn matrix(&self, dtype: DType, [rows, cols]: [usize; 2], values: &[f64]) -> Sample {
        let values: Vec<f64> = values.iter().map(|&value| dtype.round(value as f32).into()).collect();
        let stride = cols + 3 * self.margin;
        let mut all = vec![FENCE; (rows + 1) * stride];
        for (index, &value) in values.iter().enumerate() {
            all[index / cols * stride + self.margin + index % cols] = value as f32;
        }
        let tensor = match dtype {
            DType::BF16 => self.upload(&all, bf16::from_f32, [rows + 1, stride]),
            DType::F16 => self.upload(&all, f16::from_f32, [rows + 1, stride]),
            _ => self.upload(&all, f32::from, [rows + 1, stride]),
        };
        Sample { tensor, margin: self.margin, values }
    }

    fn upload<T: Scalar>(&self, values: &[f32], round: fn(f32) -> T, [rows, cols]: [usize; 2]) -> Tensor {
        self.device.tensor(&values.iter().copied().map(round).collect::<Vec<T>>(), rows, cols).unwrap()
    }

    pub(super) fn indices(&self, indices: &[u32]) -> Tensor {
        self.device.tensor(indices, 1, indices.len()).unwrap()
    }

    /// The present values, after a check of the fence.
    pub(super) fn read(&mut self, sample: &Sample) -> Vec<f64> {
        let stream = self.device.stream();
        let whole = sample.tensor.view();
        let view = sample.view();
        let all: Vec<f64> = match whole.dtype() {
            DType::BF16 => stream.read::<bf16>(whole).unwrap().into_iter().map(f64::from).collect(),
            DType::F16 => stream.read::<f16>(whole).unwrap().into_iter().map(f64::from).collect(),
            _ => stream.read::<f32>(whole).unwrap().into_iter().map(f64::from).collect(),
        };
        let mut values = Vec::new();
        for (index, value) in all.into_iter().enumerate() {
            let row = index / whole.cols();
            let col = index % whole.cols();
            if row < view.rows() && (sample.margin..sample.margin + view.cols()).contains(&col) {
                values.push(value);
            } else {
                assert_eq!(value, f64::from(FENCE), "the fence of {view:?} was written at [{row}, {col}]");
            }
        }
        self.seen.extend(values.iter().map(|value| value.to_bits()));
        values
    }

    /// Allows one rounding to the matrix's type, and a few fp32 roundings of intermediate values as large as `size`.
    #[track_caller]
    pub(super) fn expect(&mut self, sample: &Sample, expected: &[f64], size: f64) {
        self.expect_after_rounding(sample, expected, size, |_| 0.0);
    }

    /// Also allows for a `term` of each element that was rounded to the matrix's type on the way.
    #[track_caller]
    pub(super) fn expect_after_rounding(
        &mut self,
        sample: &Sample,
        expected: &[f64],
        size: f64,
        term: impl Fn(usize) -> f64,
    ) {
        let view = sample.view();
        let found = self.read(sample);
        let (relative, tiniest) = match view.dtype() {
            DType::BF16 => (0.5f64.powi(8), 0.0),
            DType::F16 => (0.5f64.powi(11), 0.5f64.powi(25)),
            _ => (0.5f64.powi(24), 0.0),
        };
        assert_eq!(found.len(), expected.len());
        for (index, (found, expected)) in found.iter().zip(expected).enumerate() {
            let allowed = relative * (expected.abs() + term(index).abs()) + tiniest + 1e-6 * size;
            assert!((found - expected).abs() <= allowed, "element {index} of {view:?} is {found}, not {expected}");
        }
    }
}

/// The least power of two with which `values` fit in FP8.
pub(super) fn scale_for(values: &[f64]) -> f64 {
    let largest = values.iter().fold(0.0, |largest: f64, value| largest.max(value.abs()));
    (-126..128).map(|exponent| 2f64.powi(exponent)).find(|scale| largest / scale <= 448.0).unwrap()
}

/// The slope of `function` at `x`, by central differences.
pub(super) fn slope(function: impl Fn(f64) -> f64, x: f64) -> f64 {
    (function(x + 1e-5) - function(x - 1e-5)) / 2e-5
}
