// What all attention kernels share. `T` is the element type, `D` the head size, and `ALIGNED` says that every head of
// every row starts and ends on a multiple of 16 bytes. `CAUSAL` and `DROPOUT` are switches.
//
// With dropout, the sums take each kept probability as it is, and their results are multiplied by `dropout_scale`.

#define MINUS_INFINITY __int_as_float(0xff800000)

constexpr float LOG2_E = 1.4426950408889634f;
// The running maximum starts finite, so that a tile in which a row sees nothing gives zeros and not NaN.
constexpr float LOWEST_SCORE = -1e30f;

struct Matrix {
    T* data;
    i64 stride;
};

// Mirrors `Args` in args.rs.
struct Args {
    Matrix q, k, v, out, d_out, dq, dk, dv;
    float *out_scale, *dq_scale, *dk_scale, *dv_scale;  // FP8 scales to fit, or null
    float* lse;              // [batch, heads, seq]
    const u32* starts;  // [batch, seq], or null
    float* lse2;             // [batch, heads, padded_seq]: lse in base 2
    float* delta;            // [batch, heads, padded_seq]: out · d_out / dropout_scale
    int* last_queries;       // [batch, seq]: the last query that sees each key, if there are `starts`
    int batch, seq, padded_seq, heads, kv_heads, window;
    float scale;
    int group;  // heads / kv_heads
    const u32* ends;          // [batch, seq], if there are `starts` and attention is not causal
    int* first_queries;       // [batch, seq]: the first query that sees each key, if there are `ends`
    const u32* dropout_keys;  // [batch, seq, 2]
    RowSeed* seeds;           // [batch, padded_seq]: what `query_seed` gives
    float* query_sums;        // [batch, heads, padded_seq, D], or null: see Note [The backward pass in one pass]
    DropoutParams dropout;
};

DEVICE float dropout_scale(const Args& a) { return DROPOUT ? a.dropout.scale : 1.0f; }

// Queries past the end repeat the last one.
DEVICE RowSeed query_seed(const Args& a, int batch, int query) {
    if (!DROPOUT) return {};
    return RowSeed::of(a.dropout, a.dropout_keys, batch * a.seq + min(query, a.seq - 1));
}

DEVICE const RowSeed* seeds_at(const Args& a, int batch, int query) { return a.seeds + (i64)batch * a.padded_seq + query; }

// Positions `first..=last`. Neither end ever falls from one row to the next.
struct Span {
    int first, last;
    DEVICE bool has(int position) const { return first <= position && position <= last; }
};

DEVICE int first_key(const Args& a, int batch, int query) {
    int first = max(query - a.window + 1, 0);
    return a.starts ? max(first, (int)min(a.starts[batch * a.seq + query], (u32)query)) : first;
}

DEVICE int last_key(const Args& a, int batch, int query) {
    if (CAUSAL) return query;
    int last = min(query + a.window, a.seq) - 1;
    return a.ends ? max((int)min(a.ends[batch * a.seq + query] - 1, (u32)last), query) : last;
}

DEVICE int first_query(const Args& a, int batch, int key) {
    if (CAUSAL) return key;
    return a.ends ? a.first_queries[batch * a.seq + key] : max(key - a.window + 1, 0);
}

DEVICE int last_query(const Args& a, int batch, int key) {
    return a.starts ? a.last_queries[batch * a.seq + key] : min(key + a.window, a.seq) - 1;
}

// The keys that a query sees or, with `KEYS`, the queries that see a key. Rows past the end repeat the last one.
template <bool KEYS>
DEVICE Span span_of(const Args& a, int batch, int row) {
    row = min(row, a.seq - 1);
    if (!KEYS) return {first_key(a, batch, row), last_key(a, batch, row)};
    return {first_query(a, batch, row), last_query(a, batch, row)};
}

// What any of `count` rows meets.
template <bool KEYS>
DEVICE Span span_of_any(const Args& a, int batch, int row, int count) {
    return {span_of<KEYS>(a, batch, row).first, span_of<KEYS>(a, batch, row + count - 1).last};
}

// What each of `count` rows meets: tiles inside it need no mask.
template <bool KEYS>
DEVICE Span span_of_all(const Args& a, int batch, int row, int count) {
    return {span_of<KEYS>(a, batch, row + count - 1).first, span_of<KEYS>(a, batch, row).last};
}

DEVICE T* head_at(const Args& a, Matrix m, int batch, int row, int head) {
    return m.data + (i64)(batch * a.seq + row) * m.stride + head * D;
}

DEVICE i64 lse_index(const Args& a, int batch, int head, int row) {
    return (i64)(batch * a.heads + head) * a.seq + row;
}

DEVICE i64 padded_index(const Args& a, int batch, int head, int row) {
    return (i64)(batch * a.heads + head) * a.padded_seq + row;
}

// Sums over aligned groups of `LANES` lanes.
template <int LANES>
DEVICE float lanes_sum(float x) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) x += __shfl_xor_sync(~0u, x, step);
    return x;
}

// Fills the workspace for the backward pass. A block of 256 threads takes 32 rows of one head.
extern "C" __global__ void __launch_bounds__(256) attention_prepare(const Args a) {
    await_previous_kernel();
    constexpr int CHUNK = ALIGNED ? 16 / sizeof(T) : 1;
    struct alignas(CHUNK * sizeof(T)) Chunk {
        T at[CHUNK];
    };
    int head = blockIdx.x % a.heads, tile = blockIdx.x / a.heads, tiles = a.padded_seq / 32;
    int batch = tile / tiles, row = tile % tiles * 32 + threadIdx.x / 8, lane = threadIdx.x % 8;
    float delta = 0, lse = 0;
    if (row < a.seq) {
        const Chunk* out = (const Chunk*)head_at(a, a.out, batch, row, head);
        const Chunk* d_out = (const Chunk*)head_at(a, a.d_out, batch, row, head);
        lse = a.lse[lse_index(a, batch, head, row)];
        for (int chunk = lane; chunk < D / CHUNK; chunk += 8) {
            Chunk x = out[chunk], y = d_out[chunk];
            UNROLL for (int i = 0; i < CHUNK; i++) delta = fmaf(to_float(x.at[i]), to_float(y.at[i]), delta);
        }
    }
    if (a.query_sums) {
        float4* sums = (float4*)(a.query_sums + padded_index(a, batch, head, row) * D);
        for (int four = lane; four < D / 4; four += 8) sums[four] = make_float4(0, 0, 0, 0);
    }
    delta = lanes_sum<8>(delta);
    if (lane != 0) return;
    if (DROPOUT && a.dropout.scale > 0) delta /= a.dropout.scale;
    if (DROPOUT && head == 0) a.seeds[(i64)batch * a.padded_seq + row] = query_seed(a, batch, row);
    a.delta[padded_index(a, batch, head, row)] = delta;
    a.lse2[padded_index(a, batch, head, row)] = lse * LOG2_E;
    if (a.starts && head == 0 && row < a.seq) {
        int seen = row, unseen = a.seq;
        while (unseen - seen > 1) {
            int middle = seen + (unseen - seen) / 2;
            (first_key(a, batch, middle) <= row ? seen : unseen) = middle;
        }
        a.last_queries[batch * a.seq + row] = seen;
    }
    if (!CAUSAL && a.ends && head == 0 && row < a.seq) {
        int seen = row, unseen = -1;
        while (seen - unseen > 1) {
            int middle = unseen + (seen - unseen) / 2;
            (last_key(a, batch, middle) >= row ? seen : unseen) = middle;
        }
        a.first_queries[batch * a.seq + row] = seen;
    }
}
