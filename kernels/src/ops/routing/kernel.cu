// cpu.rs says what these compute. Sorting takes three kernels and no atomics, so its order never changes.

constexpr u32 IGNORED = ~0u, CHUNK = 64;

struct Shape {
    u32 tokens, experts, k, renormalizes;
};

DEVICE Index token_of_warp() { return (Index)blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32; }

// A warp takes a token. Each pick is the greatest key below the one before.
extern "C" __global__ void top_k(float* probabilities, const u32* is_real, u32* picks, float* scores, Shape shape) {
    await_previous_kernel();
    const Index token = token_of_warp();
    const u32 lane = threadIdx.x % 32;
    if (token >= shape.tokens) return;
    probabilities += token * shape.experts, picks += token * shape.k, scores += token * shape.k;
    if (is_real && !is_real[token]) {
        for (u32 expert = lane; expert < shape.experts; expert += 32) probabilities[expert] = 0;
        for (u32 i = lane; i < shape.k; i += 32) picks[i] = IGNORED, scores[i] = 0;
        return;
    }
    u64 previous = ~0ull;
    float sum = 0;
    for (u32 i = 0; i < shape.k; ++i) {
        u64 best = 0;
        for (u32 expert = lane; expert < shape.experts; expert += 32) {
            const u64 key = (u64)__float_as_uint(probabilities[expert]) << 32 | (shape.experts - expert);
            if (key < previous && key > best) best = key;
        }
        EACH(level, 5) {
            const u64 other = __shfl_xor_sync(~0u, best, 1 << level);
            if (other > best) best = other;
        }
        previous = best;
        const float probability = __uint_as_float((u32)(best >> 32));
        sum += probability;
        if (lane == i % 32) picks[i] = shape.experts - (u32)best, scores[i] = probability;
    }
    if (shape.renormalizes) for (u32 i = lane; i < shape.k; i += 32) scores[i] /= sum;
}

// The picks of this block's tokens.
struct Chunk {
    u32 first, end;
    DEVICE Chunk(Shape shape)
        : first(blockIdx.x * CHUNK * shape.k), end(min((blockIdx.x + 1) * CHUNK, shape.tokens) * shape.k) {}
};

// Calls `visit(pick)` for those of this block's picks that name `expert`, in order. A whole warp takes 32 experts. It
// loads 32 picks at once, and votes on their bits, so that each lane learns which are its own.
template <class F>
DEVICE void for_picks_of(u32 expert, const u32* __restrict__ picks, Chunk chunk, F visit) {
    const u32 lane = threadIdx.x % 32;
#pragma unroll 4
    for (u32 first = chunk.first; first < chunk.end; first += 32) {
        const u32 picked = first + lane < chunk.end ? picks[first + lane] : IGNORED;
        u32 matches = __ballot_sync(~0u, picked / 32 == expert / 32);
        EACH(bit, 5) {
            const u32 with_bit = __ballot_sync(~0u, picked >> bit & 1);
            matches &= lane >> bit & 1 ? with_bit : ~with_bit;
        }
        for (; matches; matches &= matches - 1) visit(first + __ffs(matches) - 1);
        __syncwarp();
    }
}

// A block takes a chunk, and a thread an expert. `by_chunk` is `[experts, chunks]`.
extern "C" __global__ void count_picks(const u32* picks, u32* by_chunk, Shape shape) {
    await_previous_kernel();
    for (u32 expert = threadIdx.x; expert / 32 * 32 < shape.experts; expert += blockDim.x) {
        u32 count = 0;
        for_picks_of(expert, picks, Chunk(shape), [&](u32) { count++; });
        if (expert < shape.experts) by_chunk[(Index)expert * gridDim.x + blockIdx.x] = count;
    }
}

// One block. It turns each chunk's count into that of the chunks before it, with a warp for each expert.
extern "C" __global__ void __launch_bounds__(1024) scan_counts(
    u32* by_chunk, float* counts, u32* offsets, u32* sources, u32 alignment, u32 most_rows, Shape shape) {
    await_previous_kernel();
    const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32, chunks = (shape.tokens + CHUNK - 1) / CHUNK;
    // Adds `value` up over the lanes. It returns what came before this lane's, and moves `total` on.
    auto scan = [&](u32 value, u32& total) {
        u32 sum = value;
        EACH(level, 5) {
            const u32 below = __shfl_up_sync(~0u, sum, 1 << level);
            if (lane >= 1 << level) sum += below;
        }
        const u32 before = total + sum - value;
        total += __shfl_sync(~0u, sum, 31);
        return before;
    };
    for (u32 expert = warp; expert < shape.experts; expert += 32) {
        u32 total = 0;
        u32* of_expert = by_chunk + (Index)expert * chunks;
        for (u32 first = lane; first - lane < chunks; first += 8 * 32) {
            // All loads come first, so that they overlap.
            u32 ahead[8];
            EACH(i, 8) ahead[i] = first + 32 * i < chunks ? of_expert[first + 32 * i] : 0;
            EACH(i, 8) {
                const u32 before = scan(ahead[i], total);
                if (first + 32 * i < chunks) of_expert[first + 32 * i] = before;
            }
        }
        if (lane == 0) counts[expert] = total;
    }
    __syncthreads();
    if (warp == 0) {
        u32 total = 0;
        for (u32 expert = lane; expert - lane <= shape.experts; expert += 32) {
            const u32 count = expert < shape.experts ? (u32)counts[expert] : 0;
            const u32 before = scan((count + alignment - 1) / alignment * alignment, total);
            if (expert <= shape.experts) offsets[expert] = before;
        }
    }
    __syncthreads();
    for (u32 expert = warp; expert < shape.experts; expert += 32) {
        const u32 end = min(offsets[expert + 1], most_rows);
        for (u32 row = offsets[expert] + (u32)counts[expert] + lane; row < end; row += 32) sources[row] = IGNORED;
    }
    for (u32 row = offsets[shape.experts] + threadIdx.x; row < most_rows; row += 1024) sources[row] = IGNORED;
}

// As `count_picks`. No row is past the end, since the offsets come from the same picks.
extern "C" __global__ void place_picks(
    const u32* picks, const u32* by_chunk, const u32* offsets, u32* rows, u32* sources, Shape shape) {
    await_previous_kernel();
    const Chunk chunk(shape);
    for (u32 pick = chunk.first + threadIdx.x; pick < chunk.end; pick += blockDim.x) {
        if (picks[pick] >= shape.experts) rows[pick] = IGNORED;
    }
    for (u32 expert = threadIdx.x; expert / 32 * 32 < shape.experts; expert += blockDim.x) {
        const bool exists = expert < shape.experts;
        u32 row = exists ? offsets[expert] + by_chunk[(Index)expert * gridDim.x + blockIdx.x] : 0;
        for_picks_of(expert, picks, chunk, [&](u32 pick) {
            if (exists) rows[pick] = row, sources[row++] = pick;
        });
    }
}

// A warp takes a token.
extern "C" __global__ void router_backward(
    const float* probabilities, const u32* picks, const float* scores, const u32* rows, const float* dots,
    Index dots_len, const float* balance, float factor, Matrix<T> d_logits, Shape shape) {
    await_previous_kernel();
    const Index token = token_of_warp();
    const u32 lane = threadIdx.x % 32;
    if (token >= shape.tokens) return;
    probabilities += token * shape.experts, picks += token * shape.k, scores += token * shape.k, rows += token * shape.k;
    auto dot = [&](u32 i) { return rows[i] < dots_len ? dots[rows[i]] : 0.0f; };
    auto of_balance = [&](u32 expert) { return balance ? factor * balance[expert] : 0.0f; };
    float all_dots = 0, mean = 0;
    for (u32 i = lane; i < shape.k; i += 32) all_dots += dot(i);
    for (u32 expert = lane; expert < shape.experts; expert += 32) mean += probabilities[expert] * of_balance(expert);
    all_dots = lane_sum(all_dots);
    mean = lane_sum(mean) + (shape.renormalizes ? 0.0f : all_dots);
    for (u32 expert = lane; expert < shape.experts; expert += 32) {
        float gradient[8] = {probabilities[expert] * (of_balance(expert) - mean)};
        for (u32 i = 0; i < shape.k; ++i) {
            if (picks[i] == expert) gradient[0] += dot(i) - (shape.renormalizes ? scores[i] * all_dots : 0.0f);
        }
        store(d_logits.at(token, expert), gradient, 1);
    }
}
