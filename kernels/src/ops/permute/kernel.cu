extern "C" __global__ void permute(
    Matrix<T> x, const u32* sources, const float* scores, u32 k, u32 picks, Matrix<T> out, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols, block_from_end());
    if (at.count == 0) return;
    const u32 pick = sources[at.row];
    float values[8] = {};
    if (pick < picks) {
        const auto row = load(x.at(pick / k, at.col), at.count);
        const float score = scores ? scores[pick] : 1.0f;
        EACH(i, 8) values[i] = row[i] * score;
    }
    store(out.at(at.row, at.col), values, at.count);
}

// The same from the side of `x`, which is then read once and not k times. Its threads also share the rows of padding.
extern "C" __global__ void permute_sorted(
    Matrix<T> x, const u32* __restrict__ rows, const u32* __restrict__ sources, const float* __restrict__ scores, u32 k,
    Matrix<T> out, u32 out_rows, u32 tokens, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(tokens, cols);
    if (at.count == 0) return;
    const u32 token = at.row;
    const auto of_token = load(x.at(token, at.col), at.count);
#pragma unroll 8
    for (u32 pick = token * k; pick < (token + 1) * k; ++pick) {
        const u32 row = rows[pick];
        const float score = scores ? scores[pick] : 1.0f;
        float values[8];
        EACH(i, 8) values[i] = of_token[i] * score;
        store(out.at(row, at.col), values, row < out_rows ? at.count : 0);
    }
    const float zeros[8] = {};
#pragma unroll 8
    for (u32 row = token; row < out_rows; row += tokens) {
        if (sources[row] >= tokens * k) store(out.at(row, at.col), zeros, at.count);
    }
}

extern "C" __global__ void unpermute(
    Matrix<T> x, Index x_rows, const u32* rows, const float* scores, Index k, Matrix<T> out, Index tokens, Index cols,
    int add) {
    await_previous_kernel();
    const ThreadCoord<> at(tokens, cols);
    if (at.count == 0) return;
    const auto old = load(out.at(at.row, at.col), add ? at.count : 0);
    float sums[8];
    EACH(i, 8) sums[i] = old[i];
#pragma unroll 4
    for (Index pick = at.row * k; pick < (at.row + 1) * k; ++pick) {
        const u32 row = rows[pick];
        const auto values = load(x.at(row, at.col), row < x_rows ? at.count : 0);
        const float score = scores && row < x_rows ? scores[pick] : 1.0f;
        EACH(i, 8) sums[i] = fmaf(values[i], score, sums[i]);
    }
    store(out.at(at.row, at.col), sums, at.count);
}

// A warp takes a row.
extern "C" __global__ void row_dots(Matrix<T> a, Matrix<T> b, float* dots, Index rows, Index cols) {
    await_previous_kernel();
    const Index row = (Index)block_from_end() * (blockDim.x / 32) + threadIdx.x / 32;
    if (row >= rows) return;
    float sum = 0;
#pragma unroll 4
    for (Index col = threadIdx.x % 32 * 8; col < cols; col += 256) {
        const auto of_a = load(a.at(row, col), inside(col, cols)), of_b = load(b.at(row, col), inside(col, cols));
        EACH(i, 8) sum = fmaf(of_a[i], of_b[i], sum);
    }
    sum = lane_sum(sum);
    if (threadIdx.x % 32 == 0) dots[row] = sum;
}
