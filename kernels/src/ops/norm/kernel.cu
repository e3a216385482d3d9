// RMSNorm or, with LAYER_NORM, LayerNorm, of activations T with weights U.
// A team of LANES threads holds one group of WIDTH columns in registers; a block has TEAMS teams.
// With WHOLE_ROWS a group is a row. Otherwise a team takes HEADS neighbouring groups of one row at a time.

constexpr int PACKS = (WIDTH + 8 * LANES - 1) / (8 * LANES);

struct Shape {
    Index groups, per_row;
    float eps;

    DEVICE Index row(Index group) const { return WHOLE_ROWS ? group : group / per_row; }
    DEVICE Index first_col(Index group) const { return WHOLE_ROWS ? 0 : group % per_row * WIDTH; }
};

struct Team {
    int lane, team;
    Index index;
    int parity = 0;

    DEVICE Team(u32 block) : lane(threadIdx.x % LANES), team(threadIdx.x / LANES) {
        index = (Index)block * TEAMS + team;
    }
    DEVICE int col(int pack) const { return (pack * LANES + lane) * 8; }
    DEVICE int count(int pack, bool active = true) const {
        return !active ? 0 : WIDTH % (8 * LANES) == 0 ? 8 : inside(col(pack), WIDTH);
    }

    // Replaces each value by its mean over the group. Two buffers take turns, so one barrier is enough.
    template <int K> DEVICE void means(float (&values)[K]) {
        EACH(k, K) values[k] = lane_sum<(LANES < 32 ? LANES : 32)>(values[k]);
        if constexpr (LANES > 32) {
            __shared__ float by_warp[2][TEAMS][K][(LANES + 31) / 32];
            parity ^= 1;
            if (lane % 32 == 0) EACH(k, K) by_warp[parity][team][k][lane / 32] = values[k];
            __syncthreads();
            EACH(k, K) {
                values[k] = 0.0f;
                EACH(w, LANES / 32) values[k] += by_warp[parity][team][k][w];
            }
        }
        EACH(k, K) values[k] = __fmul_rn(values[k], 1.0f / WIDTH);
    }

    // Subtracts the mean if LAYER_NORM, and returns this thread's share of the sum of squares.
    DEVICE float centre(const Pack<T> (&x)[PACKS], float (&centred)[PACKS][8]) {
        float mean[1] = {};
        if constexpr (LAYER_NORM) {
            EACH(p, PACKS) EACH(i, 8) mean[0] += x[p][i];
            means(mean);
        }
        float squares = 0.0f;
        EACH(p, PACKS) EACH(i, 8) {
            centred[p][i] = !LAYER_NORM ? x[p][i] : i < count(p) ? __fsub_rn(x[p][i], mean[0]) : 0.0f;
            squares = fmaf(centred[p][i], centred[p][i], squares);
        }
        return squares;
    }
};

// The factor that a weight stands for.
DEVICE float gamma_of(float weight) {
#ifdef ZERO_CENTERED
    return __fadd_rn(1.0f, weight);
#else
    return weight;
#endif
}

DEVICE float inverse_deviation(float variance, float eps) { return __frsqrt_rn(__fadd_rn(variance, eps)); }

DEVICE Pack<T> output(const float (&centred)[8], float scale, Pack<U> weight, const U* bias, int count) {
    const auto shift = load(bias, LAYER_NORM ? count : 0);
    float values[8];
    EACH(i, 8) values[i] = fmaf(__fmul_rn(centred[i], scale), gamma_of(weight[i]), shift[i]);
    return Pack<T>::of(values);
}

// With ROPE a group is a head within one warp, and each lane pairs with the one half a team away.
struct Rotation {
#ifdef ROPE
    static constexpr int HALF = LANES / 2;
    CosSin turn;

    DEVICE Rotation(const Team& team, const Angles& angles, Index row, bool active, float direction)
        : turn(angles.of(row, team.lane % HALF * 8, WIDTH / 2, active ? 8 : 0, team.lane < HALF ? -direction : direction)) {}

    DEVICE Pack<T> apply(Pack<T> own) const {
        Pack<T> other;
        EACH(w, Pack<T>::WORDS) other.words[w] = __shfl_xor_sync(~0u, own.words[w], HALF);
        float values[8];
        EACH(i, 8) values[i] = fmaf(own[i], turn.cos[i], other[i] * turn.sin[i]);
        return Pack<T>::of(values);
    }
#else
    DEVICE Rotation(const Team&, const Angles&, Index, bool, float) {}
    DEVICE Pack<T> apply(Pack<T> own) const { return own; }
#endif
};

extern "C" __global__ void __launch_bounds__(LANES * TEAMS) norm_forward(
    Matrix<T> x, Matrix<T> residual, Matrix<T> sum, Matrix<T> out, const U* weight, const U* bias, Shape shape,
    Angles angles, float* out_scale) {
    await_previous_kernel();
    Team team(block_from_end());
    Fit<T> fit(out_scale);
    const Index group = team.index * HEADS;
    const bool active = group < shape.groups;
    const Index row = shape.row(group), first = shape.first_col(group);
    Pack<T> input[HEADS][PACKS], other[HEADS][PACKS];
    Pack<U> w[PACKS];
    EACH(h, HEADS) EACH(p, PACKS) {
        const Index col = first + h * WIDTH + team.col(p);
        input[h][p] = load(x.at(row, col), team.count(p, active));
        other[h][p] = load(residual.at(row, col), team.count(p, active && residual.data));
    }
    EACH(p, PACKS) w[p] = load(weight + team.col(p), team.count(p));
    const Rotation rotation(team, angles, row, active, 1.0f);
    EACH(h, HEADS) {
        if (residual.data) EACH(p, PACKS) {
            float values[8];
            EACH(i, 8) values[i] = input[h][p][i] + other[h][p][i];
            // The rounded sum is normalised, since that is what the backward pass reads.
            input[h][p] = Pack<T>::of(values);
            input[h][p].store(sum.at(row, first + h * WIDTH + team.col(p)), team.count(p, active));
        }
        float centred[PACKS][8];
        float variance[1] = {team.centre(input[h], centred)};
        team.means(variance);
        const float scale = inverse_deviation(variance[0], shape.eps);
        EACH(p, PACKS) {
            const int count = team.count(p, active);
            const auto y = rotation.apply(output(centred[p], scale, w[p], bias + team.col(p), count));
            y.store(out.at(row, first + h * WIDTH + team.col(p)), count);
            if (out_scale) EACH(i, 8) if (i < count) fit.add(y[i]);
        }
    }
    fit.finish_block();
}

DEVICE void prefetch(Matrix<T> matrix, Index row, Index col) {
    if (matrix.data) asm volatile("prefetch.global.L2 [%0];" ::"l"(matrix.at(row, col)));
}

// Adds up the teams' weight gradients, in their order.
DEVICE void store_block_sum(float (&dw)[PACKS][8], const Team& team, float* to) {
    if constexpr (TEAMS > 1) {
        __shared__ float by_team[TEAMS][PACKS * 8][LANES];
        EACH(p, PACKS) EACH(i, 8) by_team[team.team][8 * p + i][team.lane] = dw[p][i];
        __syncthreads();
        if (team.team > 0) return;
        for (int other = 1; other < TEAMS; other++) EACH(p, PACKS) EACH(i, 8) dw[p][i] += by_team[other][8 * p + i][team.lane];
    }
    EACH(p, PACKS) store(to + team.col(p), dw[p], team.count(p));
}

// The teams go through the groups from the end. Each block leaves its weight gradient in its row of `partials`.
extern "C" __global__ void __launch_bounds__(LANES * TEAMS) norm_backward(
    Matrix<T> x, Matrix<T> dy, Matrix<T> residual, Matrix<T> dx, Matrix<T> out, const U* weight, const U* bias,
    Matrix<float> partials, Shape shape, Angles angles, float* dx_scale) {
    await_previous_kernel();
    Team team(blockIdx.x);
    Fit<T> fit(dx_scale);
    Pack<U> w[PACKS];
    EACH(p, PACKS) w[p] = load(weight + team.col(p), team.count(p));
    float dw[PACKS][8] = {};
    const Index at_once = (Index)gridDim.x * TEAMS * HEADS;
    for (Index base = 0; base < shape.groups; base += at_once) {
        const bool active = base + team.index * HEADS < shape.groups;
        const Index group = shape.groups - base - (team.index + 1) * HEADS;
        const Index row = shape.row(group), first = shape.first_col(group);
        Pack<T> input[HEADS][PACKS], d[HEADS][PACKS], skip[PACKS];
        EACH(h, HEADS) EACH(p, PACKS) {
            const Index col = first + h * WIDTH + team.col(p);
            input[h][p] = load(x.at(row, col), team.count(p, active));
            d[h][p] = load(dy.at(row, col), team.count(p, active));
        }
        if (WHOLE_ROWS && active && row >= at_once) EACH(p, PACKS) if (team.count(p)) {
            prefetch(x, row - at_once, team.col(p));
            prefetch(dy, row - at_once, team.col(p));
            prefetch(residual, row - at_once, team.col(p));
        }
        const Rotation rotation(team, angles, row, active, -1.0f);
        EACH(h, HEADS) {
            const Index head = first + h * WIDTH;
            EACH(p, PACKS) skip[p] = load(residual.at(row, head + team.col(p)), team.count(p, active && residual.data));
            d[h][0] = rotation.apply(d[h][0]);
            float centred[PACKS][8];
            // The means of x², of dy·w·x and, for LayerNorm, of dy·w.
            float means[2 + LAYER_NORM] = {team.centre(input[h], centred)};
            EACH(p, PACKS) EACH(i, 8) {
                const float g = __fmul_rn(d[h][p][i], gamma_of(w[p][i]));
                means[1] = fmaf(g, centred[p][i], means[1]);
                if constexpr (LAYER_NORM) means[1 + LAYER_NORM] += g;
            }
            team.means(means);
            if (!active) continue;
            const float scale = inverse_deviation(means[0], shape.eps);
            const float along = means[1] * scale * scale, shift = LAYER_NORM ? means[1 + LAYER_NORM] : 0.0f;
            EACH(p, PACKS) {
                float values[8];
                EACH(i, 8) {
                    // Spelt out, or each variant of the kernel would fuse a product of its own choice.
                    const float across = fmaf(d[h][p][i], gamma_of(w[p][i]), -fmaf(centred[p][i], along, shift));
                    values[i] = fmaf(across, scale, skip[p][i]);
                    dw[p][i] = fmaf(d[h][p][i], centred[p][i] * scale, dw[p][i]);
                }
                const Index col = head + team.col(p);
                const int count = team.count(p);
                store(dx.at(row, col), values, count);
                fit.add(values, count);
                if (out.data) output(centred[p], scale, w[p], bias + team.col(p), count).store(out.at(row, col), count);
            }
        }
    }
    fit.finish_block();
    store_block_sum(dw, team, partials.at(blockIdx.x, 0));
}
