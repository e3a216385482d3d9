// The small kernels around the matmul: see Note [The loss in the epilogue]. Each block takes one row.

constexpr u32 IGNORED = 0xffffffffu;

// A row without a target gets an infinite shift, and so only zeros.
extern "C" __global__ void target_logits(
    Matrix<T> x, Matrix<T> weight, const u32* targets, Index hidden, Index vocab, float* shifts, float* excess,
    u32* needs_second_pass) {
    await_previous_kernel();
    const u32 row = blockIdx.x, target = targets[row];
    float sum = 0.0f;
    for (Index col = 8 * threadIdx.x; col < hidden && target < vocab; col += 8 * blockDim.x) {
        const auto a = load(x.at(row, col), inside(col, hidden)), b = load(weight.at(target, col), inside(col, hidden));
        EACH(i, 8) sum = fmaf(a[i], b[i], sum);
    }
    sum = block_sum(sum);
    if (threadIdx.x != 0) return;
    // Rounded as the logits are, so that the target's exponential is usually just 1.
    shifts[row] = target < vocab ? to_float(from_float<T>(sum)) : -minus_infinity();
    excess[row] = 0.0f;
    if (row == 0) *needs_second_pass = 0;
}

extern "C" __global__ void finish_losses(
    Matrix<T> exponentials, Matrix<float> sums, Index tiles, const float* excess, const u32* targets, const float* weights,
    Index vocab, float scale, float* losses, float* factors, float* fp8_scale) {
    await_previous_kernel();
    const u32 row = blockIdx.x, target = targets[row];
    float total = 0.0f;
    for (Index tile = threadIdx.x; tile < tiles; tile += blockDim.x) total += *sums.at(row, tile);
    total = block_sum(total);
    if (threadIdx.x != 0) return;
    if (target >= vocab) {
        losses[row] = factors[row] = target == IGNORED ? 0.0f : not_a_number();
        return;
    }
    const float weight = weights ? weights[row] : 1.0f;
    const float own = to_float(*exponentials.at(row, target));
    // With an excess, the target's own exponential may have underflowed.
    losses[row] = weight * (excess[row] > 0.0f ? logf(total) + excess[row] : logf(total / own));
    factors[row] = scale * weight / total;
    *exponentials.at(row, target) = from_float<T>(own - total);
    // No element of a row's gradient is larger than the target's.
    if (fp8_scale) Fit<float>(fp8_scale).raise(__float_as_uint(fabsf((own - total) * factors[row])));
}

extern "C" __global__ void scale_rows(Matrix<T> src, Matrix<T> dst, const float* factors, Index cols) {
    await_previous_kernel();
    const u32 row = blockIdx.x;
    const float factor = factors[row];
    for (Index col = 8 * threadIdx.x; col < cols; col += 8 * blockDim.x) {
        const auto old = load(src.at(row, col), inside(col, cols));
        float values[8];
        EACH(i, 8) values[i] = old[i] * factor;
        store(dst.at(row, col), values, inside(col, cols));
    }
}
