// Cross-entropy in two passes over a row: an online softmax, and then the gradient in place of the logits. A block of up
// to 512 threads goes in rounds, in which each thread loads `AHEAD` packs. The first `kept_rounds` stay in shared memory.

constexpr unsigned IGNORED = 0xffffffffu;
constexpr int AHEAD = 4;

// One block for each token.
extern "C" __global__ void __launch_bounds__(512) cross_entropy(
    Matrix<T> logits, const unsigned* targets, const float* weights, float* losses, unsigned vocab, float scale,
    int with_gradient, unsigned kept_rounds) {
    await_previous_kernel();
    extern __shared__ __align__(16) u8 kept_bytes[];
    // Each thread keeps its own packs of the first rounds for the second pass.
    auto kept = [&](unsigned round, int k) -> Pack<T>& {
        return ((Pack<T>*)kept_bytes)[(round * AHEAD + k) * blockDim.x + threadIdx.x];
    };
    const unsigned token = block_from_end();
    T* row = logits.at(token, 0);
    const unsigned target = targets[token];
    const unsigned first = threadIdx.x * 8, step = blockDim.x * 8, rounds = (vocab + step * AHEAD - 1) / (step * AHEAD);
    if (target == IGNORED) {
        const float zeros[8] = {};
        if (with_gradient) for (unsigned col = first; col < vocab; col += step) store(row + col, zeros, inside(col, vocab));
        if (threadIdx.x == 0) losses[token] = 0.0f;
        return;
    }
    const float weight = target >= vocab ? not_a_number() : weights ? weights[token] : 1.0f;
    const float target_logit = threadIdx.x == 0 && target < vocab ? to_float(row[target]) : 0.0f;

    Softmax softmax;
    for (unsigned round = 0; round < rounds; ++round) {
        const unsigned start = first + round * step * AHEAD;
        Pack<T> packs[AHEAD];
        EACH(k, AHEAD) packs[k] = load(row + start + k * step, inside(start + k * step, vocab));
        if (round < kept_rounds) EACH(k, AHEAD) kept(round, k) = packs[k];
        EACH(k, AHEAD) if (start + k * step < vocab) softmax.add(packs[k], inside(start + k * step, vocab));
    }
    softmax.merge_block();
    if (threadIdx.x == 0) losses[token] = weight * (logf(softmax.sum) - (target_logit - softmax.top));
    if (!with_gradient) return;

    // Backwards, because the end of the row is the part that is still in the cache.
    const float one = scale * weight, factor = one / softmax.sum;
    for (unsigned round = rounds; round-- > 0;) {
        const unsigned start = first + round * step * AHEAD;
        Pack<T> packs[AHEAD];
        if (round < kept_rounds) EACH(k, AHEAD) packs[k] = kept(round, k);
        else EACH(k, AHEAD) packs[k] = load(row + start + k * step, inside(start + k * step, vocab));
        EACH(k, AHEAD) if (const unsigned col = start + k * step; col < vocab) {
            float gradient[8];
            EACH(i, 8) gradient[i] = exponential(packs[k][i] - softmax.top) * factor;
            if (target - col < 8) EACH(i, 8) if (col + i == target) gradient[i] -= one;
            store(row + col, gradient, inside(col, vocab));
        }
    }
}
