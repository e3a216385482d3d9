// Fitting scales to amaxes, and quantizing to E4M3. The kernels that also write the transpose take 128 × 128 elements
// in a block: see `TransposeTile`.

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

DEVICE void fit_matrix(Matrix<T> src, Index rows, Index cols, float* scale) {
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

extern "C" __global__ void fit_scale(Matrix<T> src, Index rows, Index cols, float* scale) {
    await_previous_kernel();
    fit_matrix(src, rows, cols, scale);
}

extern "C" __global__ void fit_row_scales(Matrix<T> src, Index cols, Matrix<float> scales) {
    await_previous_kernel();
    fit_matrix({src.at(blockIdx.y, 0), 0}, 1, cols, scales.at(blockIdx.y, 0));
}

extern "C" __global__ void quantize_rows(Matrix<T> src, Matrix<float> scales, Matrix<u8> out, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    if (at.count == 0) return;
    const float factor = inverse(scales.at(at.row, 0));
    store_bytes(out.at(at.row, at.col), encode(load(src.at(at.row, at.col), at.count), factor), at.count);
}

// A warp takes a row, and finds it in the cache the second time.
extern "C" __global__ void fit_and_quantize_rows(
    Matrix<T> src, Matrix<float> scales, Matrix<u8> out, Index rows, Index cols) {
    await_previous_kernel();
    const Index row = (Index)block_from_end() * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    Fit<T> fit(nullptr);
#pragma unroll 4
    for (Index col = threadIdx.x % 32 * 8; col < cols; col += 256) {
        const auto values = load(src.at(row, col), inside(col, cols));
        EACH(i, 8) fit.add(values[i]);
    }
    const float scale = __uint_as_float(fit.scale_for(__reduce_max_sync(~0u, __float_as_uint(fit.largest))));
    if (threadIdx.x % 32 == 0) *scales.at(row, 0) = scale;
#pragma unroll 4
    for (Index col = threadIdx.x % 32 * 8; col < cols; col += 256) {
        const int count = inside(col, cols);
        store_bytes(out.at(row, col), encode(load(src.at(row, col), count), inverse(&scale)), count);
    }
}

extern "C" __global__ void apply_row_scales(Matrix<T> values, Matrix<float> scales, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    if (at.count == 0) return;
    const auto old = load(values.at(at.row, at.col), at.count);
    float scaled[8];
    EACH(i, 8) scaled[i] = old[i] * *scales.at(at.row, 0);
    store(values.at(at.row, at.col), scaled, at.count);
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
struct TransposeTile {
    u32 across, down;
    // `out_row` is the first of this thread's rows in the transpose.
    Index top, left, row, col, out_row;
    uint2 bytes[8];

    DEVICE explicit TransposeTile(Index cols) : across(threadIdx.x % 16), down(threadIdx.x / 16) {
        const u32 per_row = (cols + 127) / 128;
        top = (Index)(blockIdx.x / per_row) * 128, left = (Index)(blockIdx.x % per_row) * 128;
        row = top + 8 * down, col = left + 8 * across, out_row = left + 8 * down;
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
        const Index out_col = top + 8 * across;
        const int count = inside(out_col, out_cols);
        EACH(i, 8) if (out_row + i < out_rows) {
            store_bytes(out.at(out_row + i, out_col), swapped[8 * down + i][across ^ down], count);
        }
    }
};

// Writes `quantize_pack` of each pack in both layouts.
template <class F>
DEVICE void quantize_tile(Matrix<T> src, Matrix<u8> out, Matrix<u8> transposed, Index rows, Index cols,
                          Index padded_rows, F quantize_pack) {
    TransposeTile tile(cols);
    const int count = inside(tile.col, cols);
    Pack<T> values[8];
    EACH(i, 8) values[i] = load(src.at(tile.row + i, tile.col), tile.row + i < rows ? count : 0);
    EACH(i, 8) {
        tile.bytes[i] = make_uint2(0, 0);
        if (tile.row + i < rows) {
            tile.bytes[i] = quantize_pack(values[i], tile.row + i, tile.col);
            store_bytes(out.at(tile.row + i, tile.col), tile.bytes[i], count);
        }
    }
    tile.store_transposed(transposed, cols, padded_rows);
}

extern "C" __global__ void __launch_bounds__(256) quantize_and_transpose(
    Matrix<T> src, const float* scale, Matrix<u8> out, Matrix<u8> transposed, Index rows, Index cols, Index padded_rows) {
    await_previous_kernel();
    const float factor = inverse(scale);
    quantize_tile(src, out, transposed, rows, cols, padded_rows,
                  [=](const Pack<T>& x, u32, u32) { return encode(x, factor); });
}

// As `dither` in cpu.rs.
DEVICE float dither(u32 row, u32 col, float value) {
    const u32 random = row * 0x9e3779b1 + col * 0xc13fa9a9 + (__float_as_uint(value) >> 16) * 0x91e10da5;
    return __uint_as_float(0x3b000000 | random >> 9) - 0x1.8p-9f;
}

extern "C" __global__ void __launch_bounds__(256) quantize_with_dither(
    Matrix<T> src, const float* scale, Matrix<u8> out, Matrix<u8> transposed, Index rows, Index cols, Index padded_rows,
    const float* row_factors) {
    await_previous_kernel();
    const float common = inverse(scale);
    quantize_tile(src, out, transposed, rows, cols, padded_rows, [=](const Pack<T>& x, u32 row, u32 col) {
        const float factor = row_factors ? common * row_factors[row] : common;
        float y[8];
        EACH(i, 8) y[i] = fmaf(x[i], factor, dither(row, col + i, x[i]));
        return make_uint2(encode(y[0], y[1], y[2], y[3]), encode(y[4], y[5], y[6], y[7]));
    });
}

extern "C" __global__ void __launch_bounds__(256) transpose(Matrix<u8> src, Matrix<u8> out, Index rows, Index cols) {
    await_previous_kernel();
    TransposeTile tile(cols);
    const int count = inside(tile.col, cols);
    EACH(i, 8) tile.bytes[i] = load_bytes(src.at(tile.row + i, tile.col), tile.row + i < rows ? count : 0);
    tile.store_transposed(out, cols, rows);
}

#if __CUDA_ARCH__ >= 900
// Two codes times a pair of fp16 powers of two.
DEVICE u16 rescale(u16 codes, u32 factors) {
    asm("{ .reg .b32 pair; cvt.rn.f16x2.e4m3x2 pair, %0; mul.f16x2 pair, pair, %1; cvt.rn.satfinite.e4m3x2.f16x2 %0, pair; }"
        : "+h"(codes) : "r"(factors));
    return codes;
}

// See Note [Quantizing in the epilogue]. A warp takes four neighbouring fragments. `ups` is the first column of the ups,
// or 0 if the fragments have none. A block then has 64 columns of gates and 64 of ups.
extern "C" __global__ void __launch_bounds__(256) join_fragments(
    const Fragment* fragments, const float* scale, Matrix<u8> out, Matrix<u8> transposed, Index rows, Index cols,
    Index padded_rows, Index ups) {
    await_previous_kernel();
    // Rows of 144 bytes spread a warp's stores over all banks.
    __shared__ __align__(16) u16 pairs[128][72];
    TransposeTile tile(cols);
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Index per_row = (cols + 31) / 32, first = tile.left / 32;
    const Fragment* own = fragments + (tile.top / 16 + warp) * per_row + first;
    uint4 codes[4] = {};
    u32 exponents[4] = {};
    EACH(k, 4) if (tile.top + 16 * warp < rows && first + k < per_row) {
        codes[k] = own[k].codes[lane];
        exponents[k] = own[k].exponents[lane];
    }
    const float common = inverse(scale);
    EACH(k, 4) {
        const u32 factors = from_float<f16>(__uint_as_float(exponents[k] << 23) * common).bits * 0x10001u;
        const u32 words[4] = {codes[k].x, codes[k].y, codes[k].z, codes[k].w};
        EACH(i, 8) {
            const int col = ups ? 16 * k + i / 2 % 2 * 8 + i / 4 * 64 : 32 * k + i / 2 * 8;
            pairs[16 * warp + lane / 4 + i % 2 * 8][col / 2 + lane % 4] = rescale(words[i / 2] >> i % 2 * 16, factors);
        }
    }
    __syncthreads();
    if (ups) {
        auto column = [&](u32 pack) {
            const Index gate = tile.left / 2 + pack % 8 * 8;
            return gate < ups ? gate + pack / 8 * ups : cols;
        };
        tile.col = column(tile.across);
        tile.out_row = column(tile.down);
    }
    EACH(i, 8) {
        tile.bytes[i] = *(const uint2*)&pairs[8 * tile.down + i][4 * tile.across];
        if (tile.row + i < rows) store_bytes(out.at(tile.row + i, tile.col), tile.bytes[i], inside(tile.col, cols));
    }
    if (transposed.data) tile.store_transposed(transposed, cols, padded_rows);
}
#endif
