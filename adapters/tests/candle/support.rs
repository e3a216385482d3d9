//! Inputs and comparisons that the tests share.

use candle_core::{DType, Device, Tensor};
use flatshard_collectives::World;
use flatshard_kernels::Error;

pub type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Irregular values in (-1, 1), the same in every run.
pub fn values(shape: &[usize], salt: usize) -> Tensor {
    let value = |index: usize| (((index + 1) * (index + 3 + 7 * salt)) as f64 * 0.618).sin() as f32;
    Tensor::from_iter((0..shape.iter().product()).map(value), &Device::Cpu).unwrap().reshape(shape).unwrap()
}

pub fn flat(tensor: &Tensor) -> Vec<f64> {
    tensor.flatten_all().unwrap().to_dtype(DType::F64).unwrap().to_vec1().unwrap()
}

/// The largest difference, or NaN if there is any.
pub fn distance(a: &[f64], b: &[f64]) -> f64 {
    assert_eq!(a.len(), b.len());
    a.iter().zip(b).map(|(a, b)| (a - b).abs()).max_by(f64::total_cmp).unwrap()
}

#[track_caller]
pub fn assert_close(a: &[f64], b: &[f64], tolerance: f64, what: &str) {
    let distance = distance(a, b);
    assert!(distance <= tolerance, "{what}: off by {distance:e}");
}

pub fn on_ranks<T: Send>(ranks: usize, body: impl Fn(&World) -> Outcome<T> + Sync) -> Vec<Result<T, Error>> {
    World::run_threads(ranks, |world| body(world).map_err(Error::caller))
}

pub fn on_all<T: Send>(ranks: usize, body: impl Fn(&World) -> Outcome<T> + Sync) -> Vec<T> {
    on_ranks(ranks, body).into_iter().map(Result::unwrap).collect()
}
