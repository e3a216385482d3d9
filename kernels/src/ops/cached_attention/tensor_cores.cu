// Cached attention on `mma.sync`, for 16-bit heads that start and end at multiples of 16 bytes.
//
// Each of a block's `WARPS` takes 16 pairs: in decoding, one token's query heads. Together they stream tiles of `KEYS`
// keys and values through `STAGES` buffers. Tiles start at multiples of `KEYS` in the sample, and one that a row does
// not see changes none of its bits. See Note [Batch invariance].
//
//   D up to   WARPS                            KEYS   STAGES, which `cp.async` fills
//   128       4, or 1 to decode many samples   32     3
//   256       the same                         32     2
//
// Of a tile's scores or of the output, a thread's value i lies in row `lane / 4 + 8 * (i / 2 % 2)` and in column
// `i / 4 * 8 + 2 * (lane % 4) + i % 2`.

constexpr int THREADS = 32 * WARPS, PAIRS = 16 * WARPS, PADDED = (D + 15) / 16 * 16;
// 16 spare bytes a row keep `ldmatrix` free of bank conflicts.
constexpr int PITCH = PADDED + 8, TILE = KEYS * PITCH;

extern __shared__ __align__(16) u8 shared_bytes[];

DEVICE T* stage_of(int tile) { return (T*)shared_bytes + tile % STAGES * 2 * TILE; }

// Eight threads take a row.
constexpr int ROWS_AT_ONCE = THREADS / 8;

// Many samples read more keys than the L2 cache holds, and each once, so these should not push anything else out.
DEVICE void stream_in(void* to, const void* from, bool real) {
    if (WARPS > 1) return copy_async(to, from, real);
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;"
                 ::"r"(shared_address(to)), "l"(from), "r"(real ? 16 : 0), "l"(policy) : "memory");
}

DEVICE void fetch_row(int tile, int row, KeyAndValue from, bool is_real) {
    T* to = stage_of(tile) + row * PITCH;
    EACH(across, (PADDED + 63) / 64) if (const int column = 64 * across + threadIdx.x % 8 * 8; column < PADDED) {
        stream_in(to + column, from.key + column, is_real && column < D);
        stream_in(to + TILE + column, from.value + column, is_real && column < D);
    }
}

// Starts to copy a tile's keys and values, with zeros after position `last`.
DEVICE void fetch(const Args& a, const Work& work, int tile, int last) {
    const int start = tile * KEYS;
    if (start + KEYS <= min((int)work.span.cached, last + 1)) {
        // Most tiles of decoding lie in the cache, whole.
        EACH(down, KEYS / ROWS_AT_ONCE) {
            const int row = ROWS_AT_ONCE * down + threadIdx.x / 8;
            fetch_row(tile, row, work.in_cache(a, start + row), true);
        }
    } else if (start <= last) {
        EACH(down, KEYS / ROWS_AT_ONCE) {
            const int row = ROWS_AT_ONCE * down + threadIdx.x / 8;
            fetch_row(tile, row, work.at(a, min(start + row, last)), start + row <= last);
        }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
}

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// A warp's 16 pairs, of which each thread has a share of two.
struct Queries {
    u32 pairs[2], operand[PADDED / 4];
    int first[2], last[2];
    float top[2] = {LOWEST_SCORE, LOWEST_SCORE}, sum[2] = {}, out[PADDED / 2] = {};

    // Rows past the span's end repeat its last.
    DEVICE Queries(const Args& a, const Work& work, u32 first_pair) {
        EACH(r, 2) {
            pairs[r] = first_pair + threadIdx.x % 32 / 4 + 8 * r;
            const u32 pair = min(pairs[r], work.pairs - 1);
            first[r] = work.first_seen(a, pair), last[r] = work.position(pair);
            const T* query = a.q.at(work.row(pair), work.head(pair) * D + threadIdx.x % 4 * 2);
            EACH(i, PADDED / 8) operand[2 * i + r] = 8 * i < D ? *(const u32*)(query + 8 * i) : 0;
        }
    }

    DEVICE void attend(int tile, float scale2) {
        const int lane = threadIdx.x % 32;
        const u32 keys = shared_address(stage_of(tile) + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 8);
        const u32 values = shared_address(stage_of(tile) + TILE + lane % 16 * PITCH + lane / 16 * 8);
        float scores[KEYS / 2] = {};
        u32 right[4];
        EACH(k, PADDED / 16) EACH(n, KEYS / 16) {
            load_matrices(right, keys + 2 * (16 * n * PITCH + 16 * k));
            EACH(half, 2) mma(scores + 8 * n + 4 * half, operand + 4 * k, right + 2 * half);
        }
        weigh(scores, tile * KEYS + lane % 4 * 2, scale2);
        EACH(k, KEYS / 16) {
            u32 weights[4];
            EACH(i, 4) weights[i] = Words<T>::make(scores + 8 * k, i);
            EACH(n, PADDED / 16) {
                load_transposed_matrices(right, values + 2 * (16 * k * PITCH + 16 * n));
                EACH(half, 2) mma(out + 8 * n + 4 * half, weights, right + 2 * half);
            }
        }
    }

    // Turns scores into weights relative to the highest so far. `position` is that of the thread's first.
    DEVICE void weigh(float (&scores)[KEYS / 2], int position, float scale2) {
        float high[2] = {top[0], top[1]}, shrink[2];
        EACH(i, KEYS / 2) {
            const int r = i / 2 % 2;
            const bool is_seen = (u32)(position + i / 4 * 8 + i % 2 - first[r]) <= (u32)(last[r] - first[r]);
            scores[i] = is_seen ? __fmul_rn(scores[i], scale2) : minus_infinity();
            high[r] = fmaxf(high[r], scores[i]);
        }
        EACH(r, 2) {
            EACH(level, 2) high[r] = fmaxf(high[r], __shfl_xor_sync(~0u, high[r], 1 << level));
            shrink[r] = fast_exp2(top[r] - high[r]);
            top[r] = high[r];
            sum[r] = __fmul_rn(sum[r], shrink[r]);
        }
        EACH(i, KEYS / 2) {
            scores[i] = fast_exp2(scores[i] - top[i / 2 % 2]);
            sum[i / 2 % 2] += scores[i];
        }
        EACH(i, PADDED / 2) out[i] *= shrink[i / 2 % 2];
    }

    DEVICE void finish(const Args& a, const Work& work) {
        constexpr float LN_2 = 0.6931471805599453f;
        EACH(r, 2) {
            const float total = lane_sum<4>(sum[r]), factor = __frcp_rn(total);
            if (pairs[r] >= work.pairs) continue;
            T* to = a.out.at(work.row(pairs[r]), work.head(pairs[r]) * D + threadIdx.x % 4 * 2);
            EACH(i, D / 8) {
                const float two[2] = {out[4 * i + 2 * r] * factor, out[4 * i + 2 * r + 1] * factor};
                *(u32*)(to + 8 * i) = Words<T>::make(two, 0);
            }
            if (threadIdx.x % 4 == 0) work.store_lse(a, pairs[r], fmaf(top[r], LN_2, logf(total)));
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS) cached_attention(const Args a) {
    await_previous_kernel();
    constexpr float LOG2_E = 1.4426950408889634f;
    const Work work(a);
    const u32 first_pair = blockIdx.y * PAIRS;
    if (first_pair >= work.pairs) return;
    const int first_tile = work.first_seen(a, first_pair) / KEYS;
    const int last = work.position(min(first_pair + PAIRS - 1, work.pairs - 1));
    EACH(ahead, STAGES - 1) fetch(a, work, first_tile + ahead, last);

    // If only one warp computes, it is another in each block, so that they spread over an SM's four schedulers.
    const u32 own_pair = first_pair + (threadIdx.x / 32 + blockIdx.x) % WARPS * 16;
    Queries queries(a, work, own_pair);
    work.store_in_cache<uint4>(a);
    for (int tile = first_tile; tile * KEYS <= last; tile++) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        __syncthreads();
        fetch(a, work, tile + STAGES - 1, last);
        if (own_pair < work.pairs) queries.attend(tile, a.scale * LOG2_E);
    }
    if (own_pair < work.pairs) queries.finish(a, work);
}
