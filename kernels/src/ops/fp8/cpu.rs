//! The same roundings as kernel.cu.

use crate::ops::simd::vectorised;

const LARGEST: f32 = 448.0;
const NAN: u8 = 0x7f;

#[inline(always)]
fn encode(value: f32) -> u8 {
    let size = value.abs().min(LARGEST);
    let bits = size.to_bits();
    let normal = (bits.wrapping_add(0x7_ffff + (bits >> 20 & 1)) >> 20).wrapping_sub(120 << 3);
    // Below 2⁻⁶ the step is 2⁻⁹, which is also that of an fp32 near 2¹⁴.
    let code = if size < 0.015_625 { (size + 16384.0).to_bits() } else { normal };
    if value.is_nan() { NAN } else { (code | value.to_bits() >> 31 << 7) as u8 }
}

#[inline(always)]
fn decode(code: u8) -> f32 {
    let size = u32::from(code & 0x7f);
    let value = if size < 8 { size as f32 / 512.0 } else { f32::from_bits((size + (120 << 3)) << 20) };
    if code & 0x7f == NAN { f32::NAN } else { f32::from_bits(value.to_bits() | u32::from(code >> 7) << 31) }
}

/// Noise of up to half of FP8's smallest step, either way. It follows from the value too, so it differs between steps.
#[inline(always)]
fn dither(row: u32, col: u32, value: f32) -> f32 {
    let place = row.wrapping_mul(0x9e37_79b1).wrapping_add(col.wrapping_mul(0xc13f_a9a9));
    let random = place.wrapping_add((value.to_bits() >> 16).wrapping_mul(0x91e1_0da5));
    // From 2⁻⁹ up to 2⁻⁸, less the middle of that.
    f32::from_bits(0x3b00_0000 | random >> 9) - 1.5 / 512.0
}

fn inverse(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { scale.recip() }
}

/// For the `values` from `[row, col]` on, each times `row_factor`.
pub(super) fn quantize_with_dither(
    values: &[f32],
    [row, col]: [usize; 2],
    row_factor: f32,
    scale: f32,
    codes: &mut [u8],
) {
    let factor = inverse(scale) * row_factor;
    for (index, (&value, code)) in values.iter().zip(codes).enumerate() {
        *code = encode(value.mul_add(factor, dither(row as u32, (col + index) as u32, value)));
    }
}

vectorised! {
    /// The bits of the scale that fits `values`. Of two scales, the larger has the larger bits, and NaN the largest.
    pub(super) fn scale_bits(values: &[f32]) -> u32 {
        let mut largest = 0;
        for value in values {
            largest = largest.max(value.abs().to_bits());
        }
        if largest >= f32::INFINITY.to_bits() {
            return f32::NAN.to_bits();
        }
        // 448 is 1.75·2⁸, so a mantissa above 1.75 carries into the next exponent.
        (((largest + 0x1f_ffff) >> 23).max(9) - 8) << 23
    }

    pub(super) fn quantize(values: &[f32], scale: f32, codes: &mut [u8]) {
        let factor = inverse(scale);
        for (value, code) in values.iter().zip(codes) {
            *code = encode(value * factor);
        }
    }

    pub(in crate::ops) fn dequantize(codes: &[u8], scale: f32, values: &mut [f32]) {
        for (code, value) in codes.iter().zip(values) {
            *value = decode(*code) * scale;
        }
    }
}
