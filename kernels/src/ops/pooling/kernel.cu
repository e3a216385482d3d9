// Rows `first` to `end - 1`. It is not a uint2, since a view of u32 need not be aligned for that.
struct Span {
    u32 first, end;
};

DEVICE bool is_valid(const Span* spans, Index index, Index rows) {
    const Span span = spans[index];
    return span.first <= span.end && span.end <= rows && (index == 0 || spans[index - 1].end <= span.first);
}

// One block for each span and 256 columns. Its warps take turns at the rows, and the first adds up their sums.
constexpr int WARPS = 8;
extern "C" __global__ void __launch_bounds__(32 * WARPS) mean_rows(
    Matrix<T> x, const Span* spans, Matrix<T> y, Index rows, Index cols) {
    await_previous_kernel();
    __shared__ float by_warp[WARPS][8][32];
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const Index col = ((Index)blockIdx.y * 32 + lane) * 8;
    const int count = inside(col, cols);
    const bool valid = is_valid(spans, blockIdx.x, rows);
    const Span span = valid ? spans[blockIdx.x] : Span{0, 0};
    float sums[8] = {};
#pragma unroll 4
    for (Index row = (Index)span.first + warp; row < span.end; row += WARPS) {
        const auto values = load(x.at(row, col), count);
        EACH(i, 8) sums[i] += values[i];
    }
    EACH(i, 8) by_warp[warp][i][lane] = sums[i];
    __syncthreads();
    if (warp > 0) return;
    for (int other = 1; other < WARPS; ++other) EACH(i, 8) sums[i] += by_warp[other][i][lane];
    const float length = valid ? max(span.end - span.first, 1u) : not_a_number();
    EACH(i, 8) sums[i] /= length;
    store(y.at(blockIdx.x, col), sums, count);
}

extern "C" __global__ void mean_rows_backward(
    Matrix<T> dy, const Span* spans, Matrix<T> dx, Index span_count, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    if (at.count == 0) return;
    // Bisects for the first span that ends after this row.
    Index index = 0;
    for (Index high = span_count; index < high;) {
        const Index middle = (index + high) / 2;
        if (spans[middle].end <= at.row) index = middle + 1;
        else high = middle;
    }
    float values[8] = {};
    if (index < span_count && spans[index].first <= at.row) {
        const float length = is_valid(spans, index, rows) ? spans[index].end - spans[index].first : not_a_number();
        const auto d = load(dy.at(index, at.col), at.count);
        EACH(i, 8) values[i] = d[i] / length;
    }
    store(dx.at(at.row, at.col), values, at.count);
}
