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

DEVICE uint2 encode(const Pack<T>& x, float factor) {
    return make_uint2(encode(x[0] * factor, x[1] * factor, x[2] * factor, x[3] * factor),
                      encode(x[4] * factor, x[5] * factor, x[6] * factor, x[7] * factor));
}

DEVICE float inverse(const float* scale) { return *scale == 0.0f ? 0.0f : 1.0f / *scale; }

DEVICE uint2 load_bytes(const u8* from, int count) {
    if (count == 8 && (Index)from % 8 == 0) return *(const uint2*)from;
    u32 words[2] = {};
    EACH(i, 8) if (i < count) words[i / 4] |= (u32)from[i] << i % 4 * 8;
    return make_uint2(words[0], words[1]);
}

DEVICE void store_bytes(u8* to, uint2 bytes, int count) {
    if (count == 8 && (Index)to % 8 == 0) {
        store_words(to, bytes.x, bytes.y);
    } else {
        EACH(i, 8) if (i < count) to[i] = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8;
    }
}

extern "C" __global__ void fit_scale(Matrix<T> src, Index rows, Index cols, float* scale) {
    await_previous_kernel();
    constexpr int AHEAD = 4;
    const Index packs = (cols + 7) / 8;
    Fit<T> fit(scale);
    Pack<T> values[AHEAD];
    EACH(k, AHEAD) {
        const Index pack = ((Index)blockIdx.x * AHEAD + k) * blockDim.x + threadIdx.x;
        const Index row = rows == 1 ? 0 : pack / packs, col = (pack - row * packs) * 8;
        values[k] = load(src.at(row, col), row < rows ? inside(col, cols) : 0);
    }
    EACH(k, AHEAD) EACH(i, 8) fit.add(values[k][i]);
    fit.finish_block();
}

extern "C" __global__ void largest_scales(Matrix<u32> candidates, u32* scales, Index rows, Index cols) {
    await_previous_kernel();
    const Index col = (Index)blockIdx.x * blockDim.x + threadIdx.x;
    if (col >= cols) return;
    u32 largest = 0;
    for (Index row = 0; row < rows; ++row) largest = max(largest, *candidates.at(row, col));
    scales[col] = largest;
}

extern "C" __global__ void quantize(Matrix<T> src, const float* scale, Matrix<u8> out, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    store_bytes(out.at(at.row, at.col), encode(load(src.at(at.row, at.col), at.count), inverse(scale)), at.count);
}

extern "C" __global__ void dequantize(Matrix<u8> src, const float* scale, Matrix<T> out, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    const uint2 bytes = load_bytes(src.at(at.row, at.col), at.count);
    float values[8];
    EACH(i, 8) {
        const u32 code = (i < 4 ? bytes.x : bytes.y) >> i % 4 * 8, size = code & 0x7f;
        const float value = __uint_as_float(code >> 7 << 31 | size << 20) * 0x1p120f;
        values[i] = size == 0x7f ? not_a_number() : value * *scale;
    }
    store(out.at(at.row, at.col), values, at.count);
}

// A block of 256 threads holds 128 × 128 elements, and each thread 8 × 8 of them.
struct Square {
    u32 across, down;
    Index top, left, row, col;
    uint2 bytes[8];

    DEVICE explicit Square(Index cols) : across(threadIdx.x % 16), down(threadIdx.x / 16) {
        const u32 per_row = (cols + 127) / 128;
        top = (Index)(blockIdx.x / per_row) * 128, left = (Index)(blockIdx.x % per_row) * 128;
        row = top + 8 * down, col = left + 8 * across;
    }

    // Each thread transposes its part in registers. The parts then swap places in shared memory, so that writes are as
    // long as reads; the XOR spreads both of its accesses over all banks.
    DEVICE void store_transposed(Matrix<u8> out, Index out_rows, Index out_cols) const {
        __shared__ uint2 swapped[128][16];
        u32 columns[8][2];
        EACH(y, 2) EACH(x, 2) {
            u32 w[4];
            EACH(i, 4) w[i] = x ? bytes[4 * y + i].y : bytes[4 * y + i].x;
            EACH(half, 2) {
                const u32 pick = half ? 0x7362 : 0x5140;
                const u32 upper = __byte_perm(w[0], w[1], pick), lower = __byte_perm(w[2], w[3], pick);
                columns[4 * x + 2 * half][y] = __byte_perm(upper, lower, 0x5410);
                columns[4 * x + 2 * half + 1][y] = __byte_perm(upper, lower, 0x7632);
            }
        }
        EACH(i, 8) swapped[8 * across + i][down ^ across] = make_uint2(columns[i][0], columns[i][1]);
        __syncthreads();
        const Index out_row = left + 8 * down, out_col = top + 8 * across;
        const int count = inside(out_col, out_cols);
        EACH(i, 8) if (out_row + i < out_rows) {
            store_bytes(out.at(out_row + i, out_col), swapped[8 * down + i][across ^ down], count);
        }
    }
};

extern "C" __global__ void __launch_bounds__(256) quantize_and_transpose(
    Matrix<T> src, const float* scale, Matrix<u8> out, Matrix<u8> transposed, Index rows, Index cols, Index padded_rows) {
    await_previous_kernel();
    Square square(cols);
    const int count = inside(square.col, cols);
    Pack<T> values[8];
    EACH(i, 8) values[i] = load(src.at(square.row + i, square.col), square.row + i < rows ? count : 0);
    const float factor = inverse(scale);
    EACH(i, 8) {
        square.bytes[i] = make_uint2(0, 0);
        if (square.row + i < rows) {
            square.bytes[i] = encode(values[i], factor);
            store_bytes(out.at(square.row + i, square.col), square.bytes[i], count);
        }
    }
    square.store_transposed(transposed, cols, padded_rows);
}

extern "C" __global__ void __launch_bounds__(256) transpose(Matrix<u8> src, Matrix<u8> out, Index rows, Index cols) {
    await_previous_kernel();
    Square square(cols);
    const int count = inside(square.col, cols);
    EACH(i, 8) square.bytes[i] = load_bytes(src.at(square.row + i, square.col), square.row + i < rows ? count : 0);
    square.store_transposed(out, cols, rows);
}
