// One block for each token. A target before `first_word` wraps around, and so lies beyond `words` too.

constexpr u32 IGNORED = 0xffffffffu;

extern "C" __global__ void __launch_bounds__(512) row_statistics(
    Matrix<T> logits, const u32* targets, Index first_word, Index words, Statistics* statistics) {
    await_previous_kernel();
    const u32 token = blockIdx.x;
    const T* row = logits.at(token, 0);
    Softmax softmax;
    for (Index col = 8 * threadIdx.x; col < words; col += 8 * blockDim.x) {
        softmax.add(load(row + col, inside(col, words)), inside(col, words));
    }
    softmax.merge_block();
    if (threadIdx.x != 0) return;
    const Index target = targets[token] - first_word;
    statistics[token] = {softmax.top + logf(softmax.sum), target < words ? to_float(row[target]) : minus_infinity()};
}

extern "C" __global__ void __launch_bounds__(512) losses_and_gradient(
    Matrix<T> logits, const u32* targets, const float* weights, Index first_word, Index words, const Statistics* all,
    Index ranks, float* losses, float scale, int with_gradient) {
    await_previous_kernel();
    const u32 token = block_from_end();
    const bool counts = targets[token] != IGNORED;
    const Statistics whole = Statistics::combine(all, ranks, gridDim.x, token);
    const float weight = weights ? weights[token] : 1.0f;
    if (threadIdx.x == 0) losses[token] = counts ? weight * (whole.lse - whole.target_logit) : 0.0f;
    if (!with_gradient) return;

    T* row = logits.at(token, 0);
    const Index target = targets[token] - first_word;
    for (Index col = 8 * threadIdx.x; col < words; col += 8 * blockDim.x) {
        const auto pack = load(row + col, inside(col, words));
        float gradient[8];
        EACH(i, 8) gradient[i] = counts ? scale * weight * (exponential(pack[i] - whole.lse) - (col + i == target)) : 0.0f;
        store(row + col, gradient, inside(col, words));
    }
}
