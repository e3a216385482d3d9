// Rounding to FP8, for every kernel that does it.

// Four values as FP8 (E4M3), rounded to nearest and limited to ±448; the first is the lowest byte.
DEVICE u32 encode(float a, float b, float c, float d) {
    u32 word = 0;
// CUDA 12.0 cannot assemble the instruction for Ada.
#if __CUDA_ARCH__ >= (__CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ == 0 ? 900 : 890)
    asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3; mov.b32 %0, {l, h}; }"
        : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
#else
    // As `encode` in cpu.rs.
    const float values[4] = {a, b, c, d};
    EACH(i, 4) {
        const float size = fminf(fabsf(values[i]), 448.0f);
        const u32 bits = __float_as_uint(size), normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
        const u32 code = size < 0.015625f ? __float_as_uint(size + 16384.0f) & 0xff : normal;
        word |= (values[i] != values[i] ? 0x7f : code | __float_as_uint(values[i]) >> 31 << 7) << 8 * i;
    }
#endif
    return word;
}

// Note [Quantizing in the epilogue]
// A tensor's scale is known only once all of it has been computed. So a matmul's epilogue stores fragments, in which each
// lane's 16 values have a power-of-two scale of their own. `join_fragments` then brings them to the tensor's scale, which
// changes only their exponents, and writes both layouts. The tensor never reaches memory in 16 bits.
//
// A fragment is 16 rows by 32 columns, as a warp holds its accumulators. A gated unit's gradient has 16 columns of gates
// in each, and then the same 16 of ups.
struct Fragment {
    uint4 codes[32];
    // Each lane's scale, as the exponent of an fp32.
    u8 exponents[32];

    // Returns the lane's amax.
    DEVICE float store(const float (&values)[16]) {
        Fit<float> fit(nullptr, false);
        EACH(i, 16) fit.add(values[i]);
        const u32 exponent = fitting_exponent(__float_as_uint(fit.largest));
        const float factor = __uint_as_float(254 - exponent << 23);
        u32 words[4];
        EACH(i, 4) {
            const float* four = values + 4 * i;
            words[i] = encode(four[0] * factor, four[1] * factor, four[2] * factor, four[3] * factor);
        }
        store_words(codes + threadIdx.x % 32, words[0], words[1], words[2], words[3]);
        exponents[threadIdx.x % 32] = exponent;
        return fit.largest;
    }
};
