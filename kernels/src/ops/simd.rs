//! CPU loops that the compiler turns into SIMD for the processor at hand.
//!
//! They are plain scalar code with a fixed number of partial sums, so the vector width, the alignment and the
//! position of an element in its slice never change a bit of the result.

/// Partial sums of a reduction.
const LANES: usize = 16;

/// Defines functions whose bodies, and all that is inlined into them, use the best SIMD of this processor.
macro_rules! vectorised {
    ($($(#[$meta:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$meta])*
        $vis fn $name($($arg: $type),*) $(-> $result)? {
            // A function of its own keeps the knowledge that its slices do not overlap.
            #[inline(always)]
            fn body($($arg: $type),*) $(-> $result)? $body

            $crate::ops::simd::dispatch(
                #[inline(always)]
                move || body($($arg),*),
            )
        }
    )*};
}
pub(crate) use vectorised;

/// The bound makes the closure a plain `FnOnce`. Any other kind is called through a shim that need not be inlined, and
/// is then compiled without SIMD or fused multiply-adds.
#[inline(always)]
pub(crate) fn dispatch<R>(body: impl FnOnce() -> R) -> R {
    pulp::Arch::new().dispatch(body)
}

/// `e^x`, within 2 units in the last place; zero below -87, and infinite above 88.3.
#[inline(always)]
pub(crate) fn exp(x: f32) -> f32 {
    // Adding 1.5·2²³ rounds to an integer, and leaves that integer in the low bits.
    const ROUND: f32 = 12_582_912.0;
    let shifted = x.mul_add(std::f32::consts::LOG2_E, ROUND);
    let n = shifted - ROUND;
    let r = n.mul_add(2.121_944_4e-4, n.mul_add(-0.693_359_4, x));
    let mut series = 1.0f32 / 5040.0;
    for coefficient in [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series.mul_add(r, coefficient);
    }
    let value = series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    let value = if x > 88.3 { f32::INFINITY } else { value };
    if x < -87.0 { 0.0 } else { value }
}

/// Folds the elements of `a` and `b` into [`LANES`] partial results, and merges those in a fixed order.
#[inline(always)]
fn reduce(a: &[f32], b: &[f32], start: f32, fold: impl Fn(f32, f32, f32) -> f32, merge: fn(f32, f32) -> f32) -> f32 {
    let mut lanes = [start; LANES];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b[..a.len()].as_chunks::<LANES>());
    for (a, b) in a.iter().zip(b) {
        for i in 0..LANES {
            lanes[i] = fold(lanes[i], a[i], b[i]);
        }
    }
    // Hiding the lanes here stops the compiler from narrowing the loop above to suit the code below.
    let mut lanes = std::hint::black_box(lanes);
    for ((lane, &a), &b) in lanes.iter_mut().zip(a_rest).zip(b_rest) {
        *lane = fold(*lane, a, b);
    }
    for width in [8, 4, 2, 1] {
        for i in 0..width {
            lanes[i] = merge(lanes[i], lanes[i + width]);
        }
    }
    lanes[0]
}

/// The sum of `values`.
#[inline(always)]
pub(crate) fn sum(values: &[f32]) -> f32 {
    reduce(values, values, 0.0, |sum, value, _| sum + value, |a, b| a + b)
}

/// The scalar product of two slices of one length.
#[inline(always)]
pub(crate) fn dot(a: &[f32], b: &[f32]) -> f32 {
    reduce(a, b, 0.0, |sum, a, b| a.mul_add(b, sum), |a, b| a + b)
}

/// The largest of `values`, leaving out NaNs; minus infinity if there is none.
#[inline(always)]
pub(crate) fn max(values: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if b > a { b } else { a };
    reduce(values, values, f32::NEG_INFINITY, |top, value, _| larger(top, value), larger)
}

vectorised! {
    /// `sums += values`.
    pub fn add_to(sums: &mut [f32], values: &[f32]) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_whole_range() {
        for x in (-87_000..88_300).map(|i| i as f32 / 1000.0) {
            let expected = f64::from(x).exp();
            assert!((f64::from(exp(x)) / expected - 1.0).abs() < 2.0 * f64::from(f32::EPSILON), "exp({x})");
        }
        assert_eq!([f32::NEG_INFINITY, -1e30, 0.0, 1e30].map(exp), [0.0, 0.0, 1.0, f32::INFINITY]);
        assert!(exp(f32::NAN).is_nan());
    }

    #[test]
    fn reductions_count_every_element() {
        for len in [0, 1, 15, 16, 17, 100] {
            let values: Vec<f32> = (1..=len).map(|i| i as f32).collect();
            assert_eq!(sum(&values), (len * (len + 1) / 2) as f32);
            assert_eq!(dot(&values, &values), (len * (len + 1) * (2 * len + 1) / 6) as f32);
            assert_eq!(max(&values), if len == 0 { f32::NEG_INFINITY } else { len as f32 });
        }
    }
}
