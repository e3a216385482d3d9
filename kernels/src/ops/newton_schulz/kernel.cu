// In both kernels of the norm, a block of 256 threads has a row of the grid for each matrix.

constexpr int PARTIALS = 256;

extern "C" __global__ void sum_squares(const T* x, float* partials, Index len) {
    await_previous_kernel();
    x += blockIdx.y * len;
    float sum = 0;
#pragma unroll 4
    for (Index at = (blockIdx.x * 256 + threadIdx.x) * 8; at < len; at += PARTIALS * 256 * 8) {
        const auto values = load(x + at, inside(at, len));
        EACH(i, 8) sum = fmaf(values[i], values[i], sum);
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) partials[blockIdx.y * PARTIALS + blockIdx.x] = sum;
}

extern "C" __global__ void normalize(const T* x, const float* partials, T* out, Index len, float eps) {
    await_previous_kernel();
    const float factor = 1 / fmaxf(sqrtf(block_sum(partials[blockIdx.y * PARTIALS + threadIdx.x])), eps);
    x += blockIdx.y * len, out += blockIdx.y * len;
#pragma unroll 4
    for (Index at = (blockIdx.x * 256 + threadIdx.x) * 8; at < len; at += gridDim.x * 256 * 8) {
        const auto values = load(x + at, inside(at, len));
        float scaled[8];
        EACH(i, 8) scaled[i] = values[i] * factor;
        store(out + at, scaled, inside(at, len));
    }
}

extern "C" __global__ void polynomial(Matrix<T> gram, Matrix<T> square, Index rows, Index side, float a, float b, float c) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, side);
    const auto first = load(gram.at(at.row, at.col), at.count), second = load(square.at(at.row, at.col), at.count);
    const Index diagonal = (u32)at.row % (u32)side;
    float sums[8];
    EACH(i, 8) sums[i] = fmaf(c, second[i], fmaf(b, first[i], at.col + i == diagonal ? a : 0.0f));
    store(square.at(at.row, at.col), sums, at.count);
}
