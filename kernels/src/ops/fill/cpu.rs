//! Normal values from a counter, with the same bits as kernel.cu.

use crate::ops::simd::vectorised;

const GOLDEN_RATIO: u64 = 0x9e37_79b9_7f4a_7c15;

/// Giles's approximation of the inverse error function, for its middle and for its ends.
#[rustfmt::skip]
const CENTRE: [f32; 9] = [
    2.810_226_4e-8, 3.432_739_4e-7, -3.523_387_7e-6, -4.391_506_5e-6, 2.185_808_7e-4,
    -1.253_725e-3, -4.177_681_6e-3, 0.246_640_73, 1.501_409_4,
];
#[rustfmt::skip]
const TAIL: [f32; 9] = [
    -2.002_142_6e-4, 1.009_505_6e-4, 1.349_343_2e-3, -3.673_428_4e-3, 5.739_507_7e-3,
    -7.622_461_3e-3, 9.438_870_5e-3, 1.001_674, 2.832_976_8,
];

/// SplitMix64's mixing, without its last step, which leaves the high bits as they are.
#[inline(always)]
fn mix(z: u64) -> u64 {
    let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb)
}

/// Where a key's sequence starts: neighbouring keys start far apart.
pub(super) fn seed(key: u64) -> u64 {
    mix(key.wrapping_add(GOLDEN_RATIO))
}

/// The normal value with the same quantile as `x` has in (-1, 1). It uses only operations that IEEE 754 defines
/// exactly, hence its own logarithm: kernel.cu repeats them and gets the same bits.
#[inline(always)]
pub(super) fn normal_quantile(x: f32) -> f32 {
    let bits = (-x).mul_add(x, 1.0).to_bits() as i32;
    let exponent = bits.wrapping_sub(0x3f35_04f3) >> 23;
    let mantissa = f32::from_bits(bits.wrapping_sub(exponent << 23) as u32);
    let s = (mantissa - 1.0) / (mantissa + 1.0);
    let series = (2.0f32 / 7.0).mul_add(s * s, 2.0 / 5.0).mul_add(s * s, 2.0 / 3.0).mul_add(s * s, 2.0);
    let w = -(exponent as f32).mul_add(std::f32::consts::LN_2, s * series);

    let central = w < 5.0;
    let t = if central { w - 2.5 } else { w.sqrt() - 3.0 };
    let mut p = 0.0f32;
    for i in 0..9 {
        p = p.mul_add(t, if central { CENTRE[i] } else { TAIL[i] });
    }
    p * x * std::f32::consts::SQRT_2
}

vectorised! {
    pub(super) fn fill_normal(out: &mut [f32], seed: u64, first_index: u64, std: f32) {
        let mut counter = seed.wrapping_add(first_index.wrapping_mul(GOLDEN_RATIO));
        for value in out {
            // An odd multiple of 2⁻²⁴: symmetric about zero, and never ±1.
            let uniform = (((mix(counter) >> 32) as i32 >> 7) | 1) as f32 * (1.0 / 16_777_216.0);
            *value = normal_quantile(uniform) * std;
            counter = counter.wrapping_add(GOLDEN_RATIO);
        }
    }
}
