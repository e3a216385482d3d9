// RMSNorm, or LayerNorm if CENTRED, of activations T with weights U.
// A team of LANES threads holds one group of WIDTH columns in registers; a block has TEAMS teams.
// With WHOLE_ROWS a group is a row.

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

    // Subtracts the mean if CENTRED, and returns this thread's share of the sum of squares.
    DEVICE float centre(const Pack<T> (&x)[PACKS], float (&centred)[PACKS][8]) {
        float mean[1] = {};
        if constexpr (CENTRED) {
            EACH(p, PACKS) EACH(i, 8) mean[0] += x[p][i];
            means(mean);
        }
        float squares = 0.0f;
        EACH(p, PACKS) EACH(i, 8) {
            centred[p][i] = !CENTRED ? x[p][i] : i < count(p) ? __fsub_rn(x[p][i], mean[0]) : 0.0f;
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

DEVICE void store_output(
    T* to, const float (&centred)[8], float scale, Pack<U> weight, const U* bias, int count, Fit<T>* fit = nullptr) {
    const auto shift = load(bias, CENTRED ? count : 0);
    float values[8];
    EACH(i, 8) values[i] = fmaf(__fmul_rn(centred[i], scale), gamma_of(weight[i]), shift[i]);
    store(to, values, count);
    if (fit) fit->add(values, count);
}

extern "C" __global__ void __launch_bounds__(LANES * TEAMS) norm_forward(
    Matrix<T> x, Matrix<T> residual, Matrix<T> sum, Matrix<T> out, const U* weight, const U* bias, Shape shape,
    float* out_scale) {
    Team team(block_from_end());
    Fit<T> fit(out_scale);
    const bool active = team.index < shape.groups;
    const Index row = shape.row(team.index), first = shape.first_col(team.index);
    Pack<T> input[PACKS], other[PACKS];
    Pack<U> w[PACKS];
    EACH(p, PACKS) {
        input[p] = load(x.at(row, first + team.col(p)), team.count(p, active));
        other[p] = load(residual.at(row, first + team.col(p)), team.count(p, active && residual.data));
        w[p] = load(weight + team.col(p), team.count(p));
    }
    if (residual.data) EACH(p, PACKS) {
        float values[8];
        EACH(i, 8) values[i] = input[p][i] + other[p][i];
        // The rounded sum is normalised, since that is what the backward pass reads.
        input[p] = Pack<T>::of(values);
        input[p].store(sum.at(row, first + team.col(p)), team.count(p, active));
    }
    float centred[PACKS][8];
    float variance[1] = {team.centre(input, centred)};
    team.means(variance);
    const float scale = inverse_deviation(variance[0], shape.eps);
    EACH(p, PACKS) {
        T* to = out.at(row, first + team.col(p));
        store_output(to, centred[p], scale, w[p], bias + team.col(p), team.count(p, active), &fit);
    }
    fit.finish_block();
}

// Team t takes the groups t, t + teams, ... from the end, and leaves their weight gradient in row t of `partials`.
extern "C" __global__ void __launch_bounds__(LANES * TEAMS) norm_backward(
    Matrix<T> x, Matrix<T> dy, Matrix<T> residual, Matrix<T> dx, Matrix<T> out, const U* weight, const U* bias,
    Matrix<float> partials, Index teams, Shape shape, float* dx_scale) {
    Team team(blockIdx.x);
    Fit<T> fit(dx_scale);
    Pack<U> w[PACKS];
    EACH(p, PACKS) w[p] = load(weight + team.col(p), team.count(p));
    float dw[PACKS][8] = {};
    for (Index base = 0; base < shape.groups; base += teams) {
        const bool active = team.index < teams && base + team.index < shape.groups;
        const Index group = shape.groups - 1 - base - team.index;
        const Index row = shape.row(group), first = shape.first_col(group);
        Pack<T> input[PACKS], d[PACKS], skip[PACKS];
        EACH(p, PACKS) {
            input[p] = load(x.at(row, first + team.col(p)), team.count(p, active));
            d[p] = load(dy.at(row, first + team.col(p)), team.count(p, active));
            skip[p] = load(residual.at(row, first + team.col(p)), team.count(p, active && residual.data));
        }
        float centred[PACKS][8];
        // The means of x², of dy·w·x and, for LayerNorm, of dy·w.
        float means[2 + CENTRED] = {team.centre(input, centred)};
        EACH(p, PACKS) EACH(i, 8) {
            const float g = __fmul_rn(d[p][i], gamma_of(w[p][i]));
            means[1] = fmaf(g, centred[p][i], means[1]);
            if constexpr (CENTRED) means[1 + CENTRED] += g;
        }
        team.means(means);
        if (!active) continue;
        const float scale = inverse_deviation(means[0], shape.eps);
        const float along = means[1] * scale * scale, shift = CENTRED ? means[1 + CENTRED] : 0.0f;
        EACH(p, PACKS) {
            float values[8];
            EACH(i, 8) {
                // Spelt out, or each variant of the kernel would fuse a product of its own choice.
                const float across = fmaf(d[p][i], gamma_of(w[p][i]), -fmaf(centred[p][i], along, shift));
                values[i] = fmaf(across, scale, skip[p][i]);
                dw[p][i] = fmaf(d[p][i], centred[p][i] * scale, dw[p][i]);
            }
            const Index col = first + team.col(p);
            store(dx.at(row, col), values, team.count(p));
            fit.add(values, team.count(p));
            if (out.data) store_output(out.at(row, col), centred[p], scale, w[p], bias + team.col(p), team.count(p));
        }
    }
    EACH(p, PACKS) store(partials.at(team.index, team.col(p)), dw[p], team.count(p, team.index < teams));
    fit.finish_block();
}
