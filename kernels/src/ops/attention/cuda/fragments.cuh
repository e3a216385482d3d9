// Math on tensor-core accumulators, which `mma.sync` and `wgmma` lay out alike: of 16 rows and 2·N columns, a thread
// holds N values, and value i lies in row `lane / 4 + 8 * row_of(i)` and column `2 * (lane % 4) + column_of(i)`.
// `TYPE` is the name of `T` in PTX.

DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
DEVICE int lane_row() { return threadIdx.x % 32 / 4; }
DEVICE int lane_column() { return threadIdx.x % 4 * 2; }

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE u32 pack_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn." TYPE "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Rounds accumulators to `T`. Each four results are the left operand for 16 steps of the next product.
template <int N>
DEVICE void pack_operand(const float (&values)[N], u32 (&operand)[N / 2]) {
    UNROLL for (int i = 0; i < N / 2; i++) operand[i] = pack_pair(values[2 * i], values[2 * i + 1]);
}

// Raises an FP8 scale, if there is one, to fit a warp's 16 rows from `row` on, times `factor`.
template <int N>
DEVICE void fit_rows(float* scale, const float (&c)[N], const Args& a, int row, float factor = 1) {
    if (!scale) return;
    Fit<T> fit(scale, false);
    UNROLL for (int i = 0; i < N; i++) if (row + lane_row() + 8 * row_of(i) < a.seq) fit.add(c[i]);
    fit.largest *= factor;
    fit.finish_warp();
}

// Which columns a thread's two rows meet.
struct Mask {
    Span rows[2], all;

    // `row` is the first of the warp's 16.
    template <bool KEYS>
    DEVICE static Mask of(const Args& a, int batch, int row) {
        return {{span_of<KEYS>(a, batch, row + lane_row()), span_of<KEYS>(a, batch, row + lane_row() + 8)},
                span_of_all<KEYS>(a, batch, row, 16)};
    }

    // Rows past the end repeat the last one, which is harmless only where no sum runs over the rows.
    DEVICE void hide_rows_from(int count) {
        UNROLL for (int r = 0; r < 2; r++) if (lane_row() + 8 * r >= count) rows[r].last = -1;
        if (count < 16) all.last = -1;
    }

    // Hides scores of the tile that starts at `column`.
    template <int N>
    DEVICE void apply(float (&scores)[N], int column) const {
        if (all.first <= column && column + 2 * N - 1 <= all.last) return;
        UNROLL for (int r = 0; r < 2; r++) {
            u32 seen = bits_before(rows[r].last + 1 - column) & ~bits_before(rows[r].first - column);
            UNROLL for (int bit = 0; bit < N / 2; bit++) {
                if (!(seen & (1u << bit))) scores[bit / 2 * 4 + 2 * r + bit % 2] = MINUS_INFINITY;
            }
        }
    }

    // One bit for each of the thread's values in a row that lie before this column. Bits turn into predicates eight at
    // a time, which is much cheaper than comparing each column.
    DEVICE static u32 bits_before(int column) {
        u32 own = max(column - lane_column(), 0);
        return __funnelshift_lc(~0u, 0, own / 8 * 2 + min(own % 8, 2u));
    }
};

// The running softmax of a thread's two rows. Weights are relative to `top`, which follows the highest score only when
// that pulls ahead by a factor of 2⁸: the quotient comes out the same, and most tiles need no rescaling.
struct Softmax {
    float top[2] = {LOWEST_SCORE, LOWEST_SCORE}, sum[2] = {0, 0}, shrink[2];
    bool moved;

    // Turns scores into weights. `scale2` is the scale times log2(e).
    template <int N>
    DEVICE void weigh(float (&scores)[N], float scale2) {
        float high[2] = {top[0], top[1]};
        UNROLL for (int i = 0; i < N; i++) high[row_of(i)] = fmaxf(high[row_of(i)], scores[i]);
        moved = __any_sync(~0u, fmaxf(high[0] - top[0], high[1] - top[1]) * scale2 > 8);
        if (moved) {
            UNROLL for (int r = 0; r < 2; r++) {
                high[r] = fmaxf(high[r], __shfl_xor_sync(~0u, high[r], 1));
                high[r] = fmaxf(high[r], __shfl_xor_sync(~0u, high[r], 2));
                // Each row decides for itself, so that later tokens change no bit of an earlier one.
                bool ahead = (high[r] - top[r]) * scale2 > 8;
                shrink[r] = ahead ? fast_exp2((top[r] - high[r]) * scale2) : 1;
                top[r] = ahead ? high[r] : top[r];
                sum[r] *= shrink[r];
            }
        }
        UNROLL for (int i = 0; i < N; i++) {
            scores[i] = fast_exp2(fmaf(scores[i], scale2, -top[row_of(i)] * scale2));
            sum[row_of(i)] += scores[i];
        }
    }

    // Brings earlier output to the `top` of the last `weigh`.
    template <int N>
    DEVICE void rescale(float (&out)[N]) const {
        if (!moved) return;
        UNROLL for (int i = 0; i < N; i++) out[i] *= shrink[row_of(i)];
    }

    // Normalises the output and stores the log-sum-exp. `row` is the first of the warp's 16.
    template <int N>
    DEVICE void finish(float (&out)[N], const Args& a, int batch, int head, int row) {
        UNROLL for (int r = 0; r < 2; r++) {
            float total = lanes_sum<4>(sum[r]);
            shrink[r] = __fdividef(dropout_scale(a), total);
            int own = row + lane_row() + 8 * r;
            if (lane_column() == 0 && own < a.seq) {
                a.lse[lse_index(a, batch, head, own)] = top[r] * a.scale + __logf(total);
            }
        }
        UNROLL for (int i = 0; i < N; i++) out[i] *= shrink[row_of(i)];
    }
};

// A number for each query of a tile: queries are the rows or, with `KEYS`, the columns.
template <bool KEYS>
struct PerQuery {
    float rows[2];
    const float* columns;
    int step;

    // `values` starts at the first of the warp's 16 rows.
    DEVICE static PerQuery of_rows(const float* values) { return {{values[lane_row()], values[lane_row() + 8]}}; }

    // `values` starts at the thread's first column, and each next pair of its columns lies `step` further.
    DEVICE static PerQuery of_columns(const float* values, int step) { return {{}, values, step}; }

    // For accumulators i and i + 1.
    DEVICE float2 pair(int i) const {
        return KEYS ? *(const float2*)(columns + i / 4 * step) : make_float2(rows[row_of(i)], rows[row_of(i)]);
    }
};

// Which probabilities of a tile dropout keeps: queries are the rows or, with `KEYS`, the columns.
template <bool KEYS>
struct TileDropout {
    RowSeed rows[2];
    const RowSeed* columns;

    // `row` is the first of the warp's 16.
    DEVICE static TileDropout of_rows(const Args& a, int batch, int row) {
        return {{query_seed(a, batch, row + lane_row()), query_seed(a, batch, row + lane_row() + 8)}};
    }

    // `seeds` starts at the tile's first column.
    DEVICE static TileDropout of_columns(const RowSeed* seeds) { return {{}, seeds + lane_column()}; }

    // Zeroes the dropped probabilities, for the forward pass. The tile starts at `row` and `column`.
    template <int N>
    DEVICE void drop(float (&p)[N], const Args& a, int head, int row, int column) const {
        if (DROPOUT) replace_dropped(p, a, head, row, column, [](float) { return 0.0f; });
    }

    // The backward pass needs the dropped probabilities too, so it marks them by their sign. That takes no register,
    // and lets the hashes run between the exponentials, before the gradients have arrived.
    template <int N>
    DEVICE void mark(float (&p)[N], const Args& a, int head, int row, int column) const {
        if (DROPOUT) replace_dropped(p, a, head, row, column, [](float value) { return -value; });
    }

    template <int N, class Replace>
    DEVICE void replace_dropped(float (&p)[N], const Args& a, int head, int row, int column, Replace replace) const {
        row += lane_row();
        column += lane_column();
        u32 first = stepped(a.dropout, attention_column(head, KEYS ? column : row, KEYS ? row : column));
        // Otherwise the compiler may keep each value's distance from this one in a register, from tile to tile.
        asm("" : "+r"(first));
        UNROLL for (int i = 0; i < N; i++) {
            int down = 8 * row_of(i) - column_of(i);
            u32 own = first + (u32)(KEYS ? -down : down) * COLUMN_STEP;
            p[i] = seed(i).keeps(a.dropout, own) ? p[i] : replace(p[i]);
        }
    }

    DEVICE RowSeed seed(int i) const {
        if (!KEYS) return rows[row_of(i)];
        uint4 pair = *(const uint4*)(columns + i / 4 * 8);
        return i % 2 ? RowSeed{pair.z, pair.w} : RowSeed{pair.x, pair.y};
    }
};

// Turns scores into the forward pass's probabilities.
template <bool KEYS, int N>
DEVICE void probabilities(float (&scores)[N], float scale2, const PerQuery<KEYS>& lse2) {
    UNROLL for (int i = 0; i < N; i += 2) {
        float2 shift = lse2.pair(i);
        scores[i] = fast_exp2(fmaf(scores[i], scale2, -shift.x));
        scores[i + 1] = fast_exp2(fmaf(scores[i + 1], scale2, -shift.y));
    }
}

DEVICE float score_gradient(float dp, float& p, float delta) {
    if (!DROPOUT) return p * (dp - delta);
    float through_sum = fabsf(p) * delta;
    // This clamps at twice the rate of `fmaxf`.
    p = __saturatef(p);
    return fmaf(p, dp, -through_sum);
}

// Turns gradients of probabilities into gradients of scaled scores, and zeroes probabilities that are marked as dropped.
template <bool KEYS, int N>
DEVICE void score_gradients(float (&dp)[N], float (&p)[N], const PerQuery<KEYS>& delta) {
    UNROLL for (int i = 0; i < N; i += 2) {
        float2 mean = delta.pair(i);
        dp[i] = score_gradient(dp[i], p[i], mean.x);
        dp[i + 1] = score_gradient(dp[i + 1], p[i + 1], mean.y);
    }
}
