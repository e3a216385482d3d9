extern "C" __global__ void fill(Matrix<T> dst, Index rows, Index cols, float value) {
    await_previous_kernel();
    constexpr int N = 16 / sizeof(T);
    const ThreadCoord<N> at(rows, cols);
    float values[N];
    EACH(i, N) values[i] = value;
    store(dst.at(at.row, at.col), values, at.count);
}

// The same operations as `fill_normal` in cpu.rs, none left to the compiler to fuse: both give the same bits.
DEVICE float standard_normal(Index seed, Index index) {
    Index z = seed + index * 0x9e3779b97f4a7c15ull;
    z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
    z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
    const float x = __fmul_rn((float)((int)(z >> 32) >> 7 | 1), 1.0f / 16777216.0f);

    const int bits = __float_as_int(fmaf(-x, x, 1.0f)), exponent = (bits - 0x3f3504f3) >> 23;
    const float mantissa = __int_as_float(bits - exponent * (1 << 23));
    const float s = __fdiv_rn(mantissa - 1.0f, mantissa + 1.0f), s2 = __fmul_rn(s, s);
    const float series = fmaf(fmaf(fmaf(2.0f / 7.0f, s2, 2.0f / 5.0f), s2, 2.0f / 3.0f), s2, 2.0f);
    const float w = -fmaf((float)exponent, 0.6931472f, __fmul_rn(s, series));

    const float centre[9] = {2.8102264e-8f, 3.4327394e-7f, -3.5233877e-6f, -4.3915065e-6f, 2.1858087e-4f,
                             -1.253725e-3f, -4.1776816e-3f, 0.24664073f, 1.5014094f};
    const float tail[9] = {-2.0021426e-4f, 1.0095056e-4f, 1.3493432e-3f, -3.6734284e-3f, 5.7395077e-3f,
                           -7.6224613e-3f, 9.4388705e-3f, 1.001674f, 2.8329768f};
    const bool central = w < 5.0f;
    const float t = central ? w - 2.5f : __fsqrt_rn(w) - 3.0f;
    float p = 0.0f;
    EACH(i, 9) p = fmaf(p, t, central ? centre[i] : tail[i]);
    return __fmul_rn(__fmul_rn(p, x), 1.4142135f);
}

extern "C" __global__ void fill_normal(float* dst, Index len, Index seed, Index first_index, float deviation) {
    await_previous_kernel();
    const ThreadCoord<4> at(1, len);
    float values[4];
    EACH(i, 4) values[i] = __fmul_rn(standard_normal(seed, first_index + at.col + i), deviation);
    store(dst + at.col, values, at.count);
}
