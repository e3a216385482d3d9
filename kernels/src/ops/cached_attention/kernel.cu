// For fp32, and for heads that tensor cores cannot load. A warp takes one pair, and each lane one key of 32.

extern "C" __global__ void __launch_bounds__(128) cached_attention(const Args a) {
    await_previous_kernel();
    constexpr int SHARE = (D + 31) / 32;
    __shared__ float queries[4][D];
    const Work work(a);
    if (work.pairs == 0) return;
    work.store_in_cache<T>(a);
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32, pair = blockIdx.y * 4 + warp;
    if (pair >= work.pairs) return;
    float* query = queries[warp];
    for (int i = lane; i < D; i += 32) query[i] = to_float(*a.q.at(work.row(pair), work.head(pair) * D + i));
    __syncwarp();

    float top = LOWEST_SCORE, sum = 0, out[SHARE] = {};
    const int last = work.position(pair);
    for (int first = work.first_seen(a, pair); first <= last; first += 32) {
        const KeyAndValue own = work.at(a, min(first + (int)lane, last));
        float score = 0;
#pragma unroll 8
        for (int i = 0; i < D; i++) score = fmaf(query[i], to_float(own.key[i]), score);
        score = first + lane <= last ? score * a.scale : minus_infinity();
        float new_top = fmaxf(top, score);
        EACH(level, 5) new_top = fmaxf(new_top, __shfl_xor_sync(~0u, new_top, 1 << level));
        const float shrink = expf(top - new_top), weight = expf(score - new_top);
        top = new_top;
        sum = fmaf(sum, shrink, lane_sum(weight));
        EACH(i, SHARE) out[i] *= shrink;
#pragma unroll 8
        for (int key = 0; key < 32; key++) {
            const T* value = (const T*)__shfl_sync(~0u, (u64)own.value, key);
            const float factor = __shfl_sync(~0u, weight, key);
            EACH(i, SHARE) if (32 * i + lane < D) out[i] = fmaf(factor, to_float(value[32 * i + lane]), out[i]);
        }
    }
    T* to = a.out.at(work.row(pair), work.head(pair) * D);
    EACH(i, SHARE) if (32 * i + lane < D) to[32 * i + lane] = from_float<T>(out[i] / sum);
    if (lane == 0) work.store_lse(a, pair, top + logf(sum));
}
