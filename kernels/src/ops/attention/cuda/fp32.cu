// Attention in true fp32, without tensor cores. Eight lanes share a row, and a block takes 16 rows of one head.

constexpr int LANES = 8, WARP_ROWS = 32 / LANES, BLOCK_ROWS = 16, SHARE = (D + LANES - 1) / LANES;

// One lane's share of a head.
struct Row {
    float at[SHARE];

    DEVICE static int column(int i) { return i * LANES + threadIdx.x % LANES; }

    DEVICE static Row load(const float* head) {
        Row row;
        UNROLL for (int i = 0; i < SHARE; i++) row.at[i] = column(i) < D ? head[column(i)] : 0;
        return row;
    }

    // The whole warp calls this, also for rows that are not `real`.
    DEVICE void store(float* head, float factor, bool real, float* scale) const {
        Fit<float> fit(scale, false);
        UNROLL for (int i = 0; i < SHARE; i++) if (real && column(i) < D) fit.add(head[column(i)] = at[i] * factor);
        fit.finish_warp();
    }

    DEVICE float dot(const Row& other) const {
        float sum = 0;
        UNROLL for (int i = 0; i < SHARE; i++) sum = fmaf(at[i], other.at[i], sum);
        return lanes_sum<LANES>(sum);
    }

    DEVICE void add(float factor, const Row& other) {
        UNROLL for (int i = 0; i < SHARE; i++) at[i] = fmaf(factor, other.at[i], at[i]);
    }
};

// `value` if dropout keeps the probability of this query and key, or else zero.
DEVICE float if_kept(float value, const Args& a, int batch, int head, int query, int key) {
    if (!DROPOUT) return value;
    return query_seed(a, batch, query).keeps(a.dropout, stepped(a.dropout, attention_column(head, query, key))) ? value : 0;
}

// Where a thread works. A warp walks the positions that any of its rows meets, since its lanes shuffle together.
template <bool KEYS>
struct RowCoord {
    int batch, head, row;
    bool real;
    Span own, walk;

    DEVICE RowCoord(const Args& a) {
        int heads = KEYS ? a.kv_heads : a.heads, columns = a.batch * heads;
        batch = blockIdx.x % columns / heads;
        head = blockIdx.x % heads;
        row = blockIdx.x / columns * BLOCK_ROWS + threadIdx.x / LANES;
        own = span_of<KEYS>(a, batch, row);
        walk = span_of_any<KEYS>(a, batch, row / WARP_ROWS * WARP_ROWS, WARP_ROWS);
        real = row < a.seq;
        row = min(row, a.seq - 1);
    }
};

extern "C" __global__ void __launch_bounds__(128) attention_forward(const Args a) {
    RowCoord<false> at(a);
    Row q = Row::load(head_at(a, a.q, at.batch, at.row, at.head)), out = {};
    float top = LOWEST_SCORE, sum = 0;
    for (int key = at.walk.first; key <= at.walk.last; key++) {
        float score = q.dot(Row::load(head_at(a, a.k, at.batch, key, at.head / a.group))) * a.scale;
        if (!at.own.has(key)) continue;
        if (score > top) {
            float shrink = expf(top - score);
            UNROLL for (int i = 0; i < SHARE; i++) out.at[i] *= shrink;
            sum *= shrink;
            top = score;
        }
        float p = expf(score - top);
        sum += p;
        p = if_kept(p, a, at.batch, at.head, at.row, key);
        out.add(p, Row::load(head_at(a, a.v, at.batch, key, at.head / a.group)));
    }
    out.store(head_at(a, a.out, at.batch, at.row, at.head), dropout_scale(a) / sum, at.real, a.out_scale);
    if (at.real && threadIdx.x % LANES == 0) a.lse[lse_index(a, at.batch, at.head, at.row)] = top + logf(sum);
}

extern "C" __global__ void __launch_bounds__(128) attention_backward_queries(const Args a) {
    RowCoord<false> at(a);
    Row q = Row::load(head_at(a, a.q, at.batch, at.row, at.head)), dq = {};
    Row d_out = Row::load(head_at(a, a.d_out, at.batch, at.row, at.head));
    float lse = a.lse[lse_index(a, at.batch, at.head, at.row)];
    float delta = a.delta[padded_index(a, at.batch, at.head, at.row)];
    for (int key = at.walk.first; key <= at.walk.last; key++) {
        Row k = Row::load(head_at(a, a.k, at.batch, key, at.head / a.group));
        float p = expf(q.dot(k) * a.scale - lse);
        float dp = d_out.dot(Row::load(head_at(a, a.v, at.batch, key, at.head / a.group)));
        dp = if_kept(dp, a, at.batch, at.head, at.row, key);
        if (at.own.has(key)) dq.add(p * (dp - delta), k);
    }
    dq.store(head_at(a, a.dq, at.batch, at.row, at.head), a.scale * dropout_scale(a), at.real, a.dq_scale);
}

extern "C" __global__ void __launch_bounds__(128) attention_backward_keys(const Args a) {
    RowCoord<true> at(a);
    Row k = Row::load(head_at(a, a.k, at.batch, at.row, at.head)), dk = {};
    Row v = Row::load(head_at(a, a.v, at.batch, at.row, at.head)), dv = {};
    for (int head = at.head * a.group; head < (at.head + 1) * a.group; head++) {
        // Far queries add least, so they come first.
        for (int query = at.walk.last; query >= at.walk.first; query--) {
            Row q = Row::load(head_at(a, a.q, at.batch, query, head));
            Row d_out = Row::load(head_at(a, a.d_out, at.batch, query, head));
            float p = expf(q.dot(k) * a.scale - a.lse[lse_index(a, at.batch, head, query)]), dp = d_out.dot(v);
            if (!at.own.has(query)) continue;
            dp = if_kept(dp, a, at.batch, head, query, at.row);
            dk.add(p * (dp - a.delta[padded_index(a, at.batch, head, query)]), q);
            dv.add(if_kept(p, a, at.batch, head, query, at.row), d_out);
        }
    }
    dk.store(head_at(a, a.dk, at.batch, at.row, at.head), a.scale * dropout_scale(a), at.real, a.dk_scale);
    dv.store(head_at(a, a.dv, at.batch, at.row, at.head), dropout_scale(a), at.real, a.dv_scale);
}
