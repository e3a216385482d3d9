// The small kernels around the matmul: see Note [The loss in the epilogue]. Each block takes one row.

constexpr u32 IGNORED = 0xffffffffu;

// A row without a target gets an infinite shift, and so only zeros.
extern "C" __global__ void target_logits(
    Matrix<T> x, Matrix<T> weight, const u32* targets, Index hidden, Index first_word, Index vocab, float* shifts,
    float* excess, u32* needs_second_pass) {
    await_previous_kernel();
    const u32 row = blockIdx.x;
    const bool counts = targets[row] != IGNORED;
    const Index target = targets[row] - first_word < vocab ? targets[row] - first_word : 0;
    float sum = 0.0f;
    for (Index col = 8 * threadIdx.x; col < hidden && counts; col += 8 * blockDim.x) {
        const auto a = load(x.at(row, col), inside(col, hidden)), b = load(weight.at(target, col), inside(col, hidden));
        EACH(i, 8) sum = fmaf(a[i], b[i], sum);
    }
    sum = block_sum(sum);
    if (threadIdx.x != 0) return;
    // Rounded as the logits are, so that the target's exponential is usually just 1.
    shifts[row] = counts ? to_float(from_float<T>(sum)) : -minus_infinity();
    excess[row] = 0.0f;
    if (row == 0) *needs_second_pass = 0;
}

DEVICE float total_of(Matrix<float> sums, u32 row, Index tiles) {
    float total = 0.0f;
    for (Index tile = threadIdx.x; tile < tiles; tile += blockDim.x) total += *sums.at(row, tile);
    return block_sum(total);
}

extern "C" __global__ void finish_losses(
    Matrix<T> exponentials, Matrix<float> sums, Index tiles, const float* excess, const u32* targets, const float* weights,
    Index vocab, float scale, float* losses, float* factors, float* fp8_scale) {
    await_previous_kernel();
    const u32 row = blockIdx.x, target = targets[row];
    const float total = total_of(sums, row, tiles);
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

// The two halves of `finish_losses` for a part of the vocabulary. `factors` holds each row's total in between.
extern "C" __global__ void shard_statistics(
    Matrix<T> exponentials, Matrix<float> sums, Index tiles, const float* shifts, const float* excess, const u32* targets,
    Index first_word, Index vocab, Statistics* statistics, float* factors) {
    await_previous_kernel();
    const u32 row = blockIdx.x;
    const float total = total_of(sums, row, tiles);
    if (threadIdx.x != 0) return;
    const Index target = targets[row] - first_word;
    float target_logit = minus_infinity();
    if (target < vocab) target_logit = shifts[row] + (excess[row] > 0.0f ? 0.0f : logf(to_float(*exponentials.at(row, target))));
    statistics[row] = {shifts[row] + excess[row] + logf(total), target_logit};
    factors[row] = total;
}

// The target's element is divided by the rank's share. One this small changes no bit of it, and cannot overflow it.
constexpr float LEAST_SHARE = 1.0f / (1 << 24);

extern "C" __global__ void finish_shard_losses(
    Matrix<T> exponentials, const Statistics* own, const Statistics* all, Index ranks, const u32* targets,
    const float* weights, Index first_word, Index vocab, float scale, float* losses, float* factors, float* fp8_scale) {
    await_previous_kernel();
    const u32 row = blockIdx.x;
    if (threadIdx.x != 0) return;
    if (targets[row] == IGNORED) {
        losses[row] = factors[row] = 0.0f;
        return;
    }
    const Statistics whole = Statistics::combine(all, ranks, gridDim.x, row);
    const float weight = weights ? weights[row] : 1.0f;
    losses[row] = weight * (whole.lse - whole.target_logit);

    const Index target = targets[row] - first_word;
    float share = expf(own[row].lse - whole.lse);
    if (target < vocab && share < LEAST_SHARE) share = LEAST_SHARE;
    const float total = factors[row];
    factors[row] = scale * weight * share / total;
    // No element of the row is larger than the sum of all, or than the target's if that is here.
    float largest = total;
    if (target < vocab) {
        largest = to_float(*exponentials.at(row, target)) - total / share;
        *exponentials.at(row, target) = from_float<T>(largest);
    }
    if (fp8_scale) Fit<float>(fp8_scale).raise(__float_as_uint(fabsf(largest * factors[row])));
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
