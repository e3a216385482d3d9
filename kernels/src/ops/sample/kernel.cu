// One block for each row, which it reads a few times from the L2 cache: for the highest score, for top-k and top-p if
// they are on, and for the draw. Sums of probabilities are in fixed point, so their order changes no bit.

constexpr u32 IGNORED = 0xffffffffu;
constexpr int AHEAD = 4, BINS = 2048;

// These two mirror the structs of mod.rs.
struct Draw {
    u32 key[2], first_marked, penalised, banned;
};

struct Sampler {
    float repetition_penalty, temperature;
    u32 top_k;
    float top_p, min_p;
};

struct Scores {
    float of[8];

    // NaN if one is.
    DEVICE float highest() const {
        float high = of[0];
        EACH(i, 7) asm("max.NaN.f32 %0, %0, %1;" : "+f"(high) : "f"(of[i + 1]));
        return high;
    }
};

struct Row {
    const T* logits;
    // A bit for each penalised token and then for each banned one, or null.
    const u32* marks;
    u32 vocab;
    float penalty;

    // Calls `visit(first, scores)` for this thread's packs of eight tokens, in their order.
    template <class Visit> DEVICE void for_each_pack(Visit visit) const {
        const u32 step = blockDim.x * 8;
        for (u32 start = threadIdx.x * 8; start < vocab; start += step * AHEAD) {
            Pack<T> packs[AHEAD];
            EACH(k, AHEAD) packs[k] = load(logits + start + k * step, inside(start + k * step, vocab));
            EACH(k, AHEAD) if (const u32 first = start + k * step; first < vocab) visit(first, scores_of(first, packs[k]));
        }
    }

    template <class Visit> DEVICE void for_each_score(Visit visit) const {
        for_each_pack([&](u32 first, const Scores& scores) { EACH(i, 8) if (i < inside(first, vocab)) visit(scores.of[i]); });
    }

    DEVICE Scores pack_at(u32 first) const { return scores_of(first, load(logits + first, inside(first, vocab))); }

    DEVICE Scores scores_of(u32 first, const Pack<T>& pack) const {
        Scores scores;
        EACH(i, 8) scores.of[i] = pack[i];
        if (first + 8 > vocab) EACH(i, 8) if (first + i >= vocab) scores.of[i] = minus_infinity();
        if (marks) apply_marks(first, scores.of);
        return scores;
    }

    DEVICE void apply_marks(u32 first, float (&scores)[8]) const {
        const u32 penalised = __ldcg(marks + first / 32) >> first % 32 & 255;
        const u32 banned = __ldcg(marks + (vocab + 31) / 32 + first / 32) >> first % 32 & 255;
        if (penalised | banned) EACH(i, 8) {
            if (penalised >> i & 1) scores[i] = scores[i] < 0 ? scores[i] * penalty : scores[i] / penalty;
            if (banned >> i & 1) scores[i] += minus_infinity();
        }
    }
};

DEVICE void write_marks(u32* marks, u32 vocab, const Draw& draw, const u32* marked, u32 marked_len) {
    const u32 words = (vocab + 31) / 32;
    for (u32 word = threadIdx.x; word < 2 * words; word += blockDim.x) marks[word] = 0;
    __syncthreads();
    const Index count = (Index)draw.penalised + draw.banned;
    for (Index i = threadIdx.x; i < count && draw.first_marked + i < marked_len; i += blockDim.x) {
        const u32 token = marked[draw.first_marked + i];
        if (token < vocab) atomicOr(marks + (i < draw.penalised ? 0 : words) + token / 32, 1u << token % 32);
    }
    __syncthreads();
}

struct Best {
    float score = minus_infinity();
    u32 token = IGNORED;

    DEVICE void add(float other, u32 of_token) {
        if (other > score) score = other, token = of_token;
    }

    DEVICE void merge_warp() {
        EACH(level, 5) {
            const float other = __shfl_xor_sync(~0u, score, 1 << level);
            const u32 of_token = __shfl_xor_sync(~0u, token, 1 << level);
            if (other > score || (other == score && of_token < token)) score = other, token = of_token;
        }
    }

    // Gives every thread the block's.
    DEVICE void merge_block() {
        __shared__ float scores[32];
        __shared__ u32 tokens[32];
        const u32 lane = threadIdx.x % 32;
        merge_warp();
        __syncthreads();
        if (lane == 0) scores[threadIdx.x / 32] = score, tokens[threadIdx.x / 32] = token;
        __syncthreads();
        *this = Best();
        if (lane < blockDim.x / 32) score = scores[lane], token = tokens[lane];
        merge_warp();
    }
};

// How far a score lies below the highest, after the temperature, in steps of 2⁻²⁴. It saturates.
struct Distance {
    float top, inverse_temperature;

    DEVICE float log_weight(float score) const { return (score - top) * inverse_temperature; }
    DEVICE u32 of(float score) const { return __float2uint_ru(-log_weight(score) * 16777216.0f); }
};

// The least distance within which the tokens weigh `wanted`, or else `farthest`. A radix select, 11 bits at a time.
template <class Weigh> DEVICE u32 select(const Row& row, Distance distance, u32 farthest, u32 wanted, Weigh weigh) {
    __shared__ u32 bins[BINS], found, nearer;
    u32 prefix = 0, known = 0;
#pragma unroll 1
    for (int pass = 0; pass < 3; pass++) {
        const int shift = pass == 0 ? 21 : pass == 1 ? 10 : 0;
        __syncthreads();
        for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x) bins[bin] = 0;
        if (threadIdx.x == 0) found = IGNORED;
        __syncthreads();
        row.for_each_score([&](float score) {
            const u32 own = distance.of(score);
            if ((own & known) == prefix && own <= farthest) atomicAdd(bins + ((own & ~known) >> shift), weigh(score));
        });
        __syncthreads();
        if (threadIdx.x < 32) {
            // Each lane sums a run of bins, and the one whose run reaches the weight searches it.
            constexpr u32 RUN = BINS / 32;
            u32 own = 0;
            for (u32 i = 0; i < RUN; i++) own += bins[threadIdx.x * RUN + (i + threadIdx.x) % RUN];
            u32 through = own;
            EACH(level, 5) if (const u32 before = __shfl_up_sync(~0u, through, 1 << level); threadIdx.x >= 1 << level) through += before;
            if (through - own < wanted && wanted <= through) {
                u32 bin = threadIdx.x * RUN, sum = through - own;
                while (sum + bins[bin] < wanted) sum += bins[bin++];
                found = bin, nearer = sum;
            }
        }
        __syncthreads();
        if (found == IGNORED) return farthest;
        prefix |= found << shift, known = ~0u << shift, wanted -= nearer;
    }
    return prefix;
}

DEVICE u32 farthest_kept(const Row& row, Distance distance, const Sampler& sampler) {
    u32 farthest = IGNORED;
    if (sampler.top_k > 0 && sampler.top_k < row.vocab) {
        farthest = select(row, distance, farthest, sampler.top_k, [](float) { return 1u; });
    }
    if (sampler.top_p < 1) {
        constexpr float ONE = 2147483648.0f;
        float sum = 0;
        row.for_each_score([&](float score) { sum += distance.of(score) <= farthest ? __expf(distance.log_weight(score)) : 0; });
        const float unit = ONE / block_sum(sum);
        const auto weigh = [&](float score) { return __float2uint_rn(__expf(distance.log_weight(score)) * unit); };
        farthest = select(row, distance, farthest, max(__float2uint_ru(sampler.top_p * ONE), 1u), weigh);
    }
    return min(farthest, __float2uint_ru(-logf(sampler.min_p) * 16777216.0f));
}

DEVICE u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x85ebca6bu;
    x = (x ^ x >> 13) * 0xc2b2ae35u;
    return x ^ x >> 16;
}

// The highest noise comes from the smallest uniform numbers, where floats are dense.
DEVICE float uniform_of(const Draw& draw, u32 counter) {
    return fminf(((float)mix(mix(counter ^ draw.key[0]) + draw.key[1]) + 0.5f) * 2.3283064e-10f, 0.9999999f);
}

DEVICE float gumbel(float uniform) { return -logf(-log1pf(-uniform)); }

// `top` is the pack with the highest score, and `own_top` the highest score of this thread's packs. See mod.rs.
DEVICE u32 draw_token(const Row& row, const Draw& draw, const Sampler& sampler, Best top, float own_top) {
    constexpr float LN_8 = 2.08f;
    constexpr u32 TOKEN_NOISE = 1u << 31;
    const Distance distance = {top.score, 1 / sampler.temperature};
    const u32 farthest = farthest_kept(row, distance, sampler);
    const auto weight = [&](float score) { return distance.of(score) <= farthest ? expf(distance.log_weight(score)) : 0; };

    // What some pack has reached. Threads race to write it, and it only spares work: no result depends on it.
    __shared__ volatile float bar;
    if (threadIdx.x == 0) bar = gumbel(uniform_of(draw, top.token / 8));
    __syncthreads();
    Best pack;
    for (u32 first = threadIdx.x * 8; first < row.vocab; first += blockDim.x * 8) {
        const float uniform = uniform_of(draw, first / 8);
        // The noise is below -log(uniform), so most packs need not be read again.
        if (distance.log_weight(own_top) + LN_8 - __logf(uniform) + 0.01f < bar) continue;
        const Scores scores = row.pack_at(first);
        float sum = 0;
        EACH(i, 8) sum += weight(scores.of[i]);
        pack.add(logf(sum) + gumbel(uniform), first);
        if (pack.score > bar) bar = pack.score;
    }
    pack.merge_block();

    Best token;
    const Scores scores = row.pack_at(pack.token);
    EACH(i, 8) if (threadIdx.x == i) {
        token.add(logf(weight(scores.of[i])) + gumbel(uniform_of(draw, TOKEN_NOISE + i)), pack.token + i);
    }
    token.merge_warp();
    return token.token;
}

extern "C" __global__ void __launch_bounds__(1024) sample(
    Matrix<T> logits, const Draw* draws, const u32* marked, Matrix<u32> workspace, u32* tokens, u32 vocab, u32 marked_len,
    Sampler sampler) {
    await_previous_kernel();
    const Draw draw = draws[blockIdx.x];
    u32* marks = draw.penalised | draw.banned ? workspace.at(blockIdx.x, 0) : nullptr;
    if (marks) write_marks(marks, vocab, draw, marked, marked_len);
    const Row row = {logits.at(blockIdx.x, 0), marks, vocab, sampler.repetition_penalty};

    Best top;
    bool is_broken = false;
    row.for_each_pack([&](u32 first, const Scores& scores) {
        const float highest = scores.highest();
        is_broken |= !(highest < -minus_infinity());
        top.add(highest, first);
    });
    const float own_top = top.score;
    top.merge_block();

    u32 token = IGNORED;
    if (!__syncthreads_or(is_broken) && top.token != IGNORED) {
        const Scores scores = row.pack_at(top.token);
        EACH(i, 8) if (scores.of[7 - i] == top.score) token = top.token + 7 - i;
        if (sampler.temperature > 0) token = draw_token(row, draw, sampler, top, own_top);
    }
    if (threadIdx.x == 0) tokens[blockIdx.x] = token;
}
