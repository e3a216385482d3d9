//! CPU loops that the compiler turns into SIMD for the processor at hand.
//!
//! Most are plain scalar code with a fixed number of partial sums, so the vector width, the alignment and the
//! position of an element in its slice never change a bit of the result.

use pulp::{Arch, Simd};

/// The fp32 elements of a cache line.
pub(crate) const LINE: usize = 16;

/// Partial sums of a reduction.
const LANES: usize = 16;

/// Sums of this many elements are added in f64: one long fp32 sum would lose the many small terms beside the few
/// large ones.
pub(crate) const SHORT_SUM: usize = 1024;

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
    arch().dispatch(body)
}

/// The best SIMD of this processor.
#[inline(always)]
pub(crate) fn arch() -> Arch {
    #[cfg(test)]
    if let Some(arch) = levels::CHOSEN.get() {
        return arch;
    }
    Arch::new()
}

/// Lets tests run the code for lesser processors.
#[cfg(test)]
pub(crate) mod levels {
    use std::cell::Cell;

    use pulp::Arch;

    use crate::Device;
    use crate::stream::StreamInternals;

    thread_local!(pub(super) static CHOSEN: Cell<Option<Arch>> = const { Cell::new(None) });

    /// The narrowest vectors that this processor can run.
    pub(crate) fn narrowest() -> Arch {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = pulp::x86::V3::try_new() {
            return Arch::V3(avx2);
        }
        Arch::new()
    }

    /// A CPU with one thread, whose operations use `arch`.
    pub(crate) fn cpu_with(arch: Arch) -> Device {
        let device = Device::cpu_with_threads(1);
        device.stream().enqueue_host(move || {
            CHOSEN.set(Some(arch));
            Ok(())
        });
        device
    }
}

/// Where [`prefetch`] puts a line.
#[derive(Clone, Copy)]
pub(crate) enum Cache {
    L1,
    L2,
    /// This core's alone, so that it can be written at once.
    Own,
}

/// Asks for the cache line at `address`, which need not be valid. Only x86 has a stable way to ask.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T, cache: Cache) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: x86-64 processors run or ignore these instructions, which never fault.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
        match cache {
            Cache::L1 => _mm_prefetch::<_MM_HINT_T0>(address.cast()),
            Cache::L2 => _mm_prefetch::<_MM_HINT_T1>(address.cast()),
            Cache::Own => {
                std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly))
            }
        }
    }
    let _ = (address, cache);
}

/// Writes the eight columns of `rows` from `col` on as the starts of the rows of `to`, which are `stride` apart.
#[inline(always)]
pub(crate) fn transpose_8x8<S: Simd>(_: S, rows: &[&[f32]; 8], col: usize, to: &mut [f32], stride: usize) {
    let to = &mut to[..7 * stride + 8];
    #[cfg(target_arch = "x86_64")]
    if S::F32_LANES >= 8
        && let Some(simd) = pulp::x86::V3::try_new()
    {
        let avx = simd.avx;
        for half in [0, 4] {
            // Each vector holds four columns of two rows, so that no shuffle has to cross its middle.
            let mut pairs = [avx._mm256_setzero_ps(); 4];
            for (row, pair) in pairs.iter_mut().enumerate() {
                let low = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&rows[row][col + half..][..4]));
                let high = bytemuck::pod_read_unaligned(bytemuck::cast_slice(&rows[row + 4][col + half..][..4]));
                *pair = avx._mm256_set_m128(high, low);
            }
            let [a, b, c, d] = pairs;
            let ab_low = avx._mm256_unpacklo_ps(a, b);
            let ab_high = avx._mm256_unpackhi_ps(a, b);
            let cd_low = avx._mm256_unpacklo_ps(c, d);
            let cd_high = avx._mm256_unpackhi_ps(c, d);
            let columns = [
                avx._mm256_shuffle_ps::<0x44>(ab_low, cd_low),
                avx._mm256_shuffle_ps::<0xee>(ab_low, cd_low),
                avx._mm256_shuffle_ps::<0x44>(ab_high, cd_high),
                avx._mm256_shuffle_ps::<0xee>(ab_high, cd_high),
            ];
            for (index, column) in columns.into_iter().enumerate() {
                to[(half + index) * stride..][..8].copy_from_slice(&bytemuck::cast::<_, [f32; 8]>(column));
            }
        }
        return;
    }
    for (index, row) in rows.iter().enumerate() {
        for (step, &value) in row[col..col + 8].iter().enumerate() {
            to[step * stride + index] = value;
        }
    }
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
    let b = &b[..a.len()];
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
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

/// Replaces each `x` by `exp(x - top)`, and returns their sum.
#[inline(always)]
pub(crate) fn exponentiate(values: &mut [f32], top: f32) -> f64 {
    let mut total = 0.0;
    for piece in values.chunks_mut(SHORT_SUM) {
        for x in piece.iter_mut() {
            *x = exp(*x - top);
        }
        total += f64::from(sum(piece));
    }
    total
}

/// [`dot`] for rows of any length.
#[inline(always)]
pub(crate) fn long_dot(a: &[f32], b: &[f32]) -> f64 {
    let mut total = 0.0;
    for (a, b) in a.chunks(SHORT_SUM).zip(b.chunks(SHORT_SUM)) {
        total += f64::from(dot(a, b));
    }
    total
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
