extern "C" __global__ void sum_slices(Matrix<T> src, float* dst, unsigned count, Index len, unsigned interleave, int add) {
    await_previous_kernel();
    const ThreadCoord<4> at(1, len);
    const auto old = load<4>(dst + at.col, add ? at.count : 0);
    float sums[4];
    EACH(i, 4) sums[i] = old[i];
    for (unsigned t = 0; t < count; ++t) {
        const auto slice = load<4>(src.at(t % interleave * (count / interleave) + t / interleave, at.col), at.count);
        EACH(i, 4) sums[i] += slice[i];
    }
    store(dst + at.col, sums, at.count);
}

extern "C" __global__ void sum_parts(Matrix<T> parts, Index count, Index own_index, const T* own, T* dst, Index len) {
    await_previous_kernel();
    const ThreadCoord<> at(1, len);
    float sums[8] = {};
    for (Index part = 0; part < count; ++part) {
        const auto values = load(part == own_index ? own + at.col : parts.at(part, at.col), at.count);
        EACH(i, 8) sums[i] += values[i];
    }
    store(dst + at.col, sums, at.count);
}

// A block of 1024 threads sums 32 columns: four threads across, 256 down.
extern "C" __global__ void __launch_bounds__(1024) sum_rows(Matrix<T> src, float* dst, Index rows, Index cols, int add) {
    await_previous_kernel();
    __shared__ float by_warp[32][33];
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Index first = (Index)blockIdx.x * 32, col = first + lane % 4 * 8;
    const int count = inside(col, cols);
    float sums[8] = {};
    for (Index row = threadIdx.x / 4; row < rows; row += 512) {
        const auto a = load(src.at(row, col), count), b = load(src.at(row + 256, col), row + 256 < rows ? count : 0);
        EACH(i, 8) sums[i] += a[i] + b[i];
    }
    EACH(i, 8) {
        EACH(level, 3) sums[i] += __shfl_xor_sync(~0u, sums[i], 4 << level);
        if (lane < 4) by_warp[warp][lane * 8 + i] = sums[i];
    }
    __syncthreads();
    const float total = lane_sum(by_warp[lane][warp]);
    if (lane == 0 && first + warp < cols) dst[first + warp] = add ? dst[first + warp] + total : total;
}
