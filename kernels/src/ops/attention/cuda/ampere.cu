// Attention on `mma.sync`, for any head size. A block of four warps keeps `ROWS` rows of one head in shared memory and
// streams tiles of `COLUMNS` positions past them through two stages. Heads are padded with zeros to `PADDED` elements.
//
//   D up to   FORWARD_ROWS × _COLUMNS   BACKWARD_ROWS × _COLUMNS   KEY_SLICES
//   64        128 × 64                  128 × 32                   1
//   128       128 × 32                  64 × 32                    1
//   256       64 × 32                   64 × 16                    2
//
// `cp.async` fills one stage, a pair of tiles, while the warps multiply the other. The backward pass is two kernels, for
// dq and for dk and dv, which each form the scores anew.

constexpr int THREADS = 128, PADDED = (D + 15) / 16 * 16;
// 16 spare bytes a row keep `ldmatrix` free of bank conflicts.
constexpr int PITCH = PADDED + 8;

extern __shared__ __align__(16) u8 shared_bytes[];

// Starts to copy rows `row..row + ROWS` of a head. Rows past the end of the sequence become zeros.
template <int ROWS>
DEVICE void fetch(T* tile, const Args& a, Matrix m, int batch, int row, int head) {
    const T* origin = head_at(a, m, batch, row, head);
    if constexpr (ALIGNED) {
        // Eight threads take 128 bytes of a row at a time.
        int r = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
        const T* from = origin + r * m.stride + column;
        UNROLL for (int down = 0; down < ROWS; down += THREADS / 8, from += THREADS / 8 * m.stride) {
            UNROLL for (int across = 0; across < PADDED; across += 64) {
                if (across + 64 > PADDED && across + column >= PADDED) continue;
                bool real = r + down < a.seq - row && (across + 64 <= D || across + column < D);
                copy_async(tile + (r + down) * PITCH + across + column, from + across, real);
            }
        }
    } else {
#pragma unroll 4
        for (int i = threadIdx.x; i < ROWS * PADDED; i += THREADS) {
            int r = i / PADDED, column = i % PADDED;
            tile[r * PITCH + column] = row + r < a.seq && column < D ? origin[r * m.stride + column] : T{};
        }
    }
}

// A number for each row of a tile fits in the spare bytes of its first rows, four to a row.
template <int ROWS>
DEVICE void fetch_numbers(T* tile, const float* from) {
    if (threadIdx.x < ROWS / 4) copy_async(tile + threadIdx.x * PITCH + PADDED, from + 4 * threadIdx.x);
}

template <bool KEYS>
DEVICE PerQuery<KEYS> numbers_of(const T* tile) {
    const float* four = (const float*)(tile + lane_column() / 4 * PITCH + PADDED);
    return PerQuery<KEYS>::of_columns(four + lane_column() % 4, PITCH);
}

DEVICE void await_fetches() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// c = x·yᵀ for `M` strips of 16 rows of x.
template <int M, int N>
DEVICE void multiply_transposed(float (&c)[M][N], const T* x, const T* y) {
    int lane = threadIdx.x % 32;
    u32 left = shared_address(x + lane % 16 * PITCH + lane / 16 * 8);
    u32 right = shared_address(y + (lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 8);
    UNROLL for (int i = 0; i < M * N; i++) c[i / N][i % N] = 0;
    UNROLL for (int k = 0; k < PADDED; k += 16) {
        u32 xs[M][4], ys[4];
        UNROLL for (int m = 0; m < M; m++) load_matrices(xs[m], left + 2 * (16 * m * PITCH + k));
        UNROLL for (int n = 0; n < N / 8; n++) {
            load_matrices(ys, right + 2 * (16 * n * PITCH + k));
            UNROLL for (int m = 0; m < M; m++) {
                mma(c[m] + 8 * n, xs[m], ys);
                mma(c[m] + 8 * n + 4, xs[m], ys + 2);
            }
        }
    }
}

// c += weights·y, with the weights rounded to `T`.
template <int M, int N, int K>
DEVICE void accumulate(float (&c)[M][N], const float (&weights)[M][K], const T* y) {
    int lane = threadIdx.x % 32;
    u32 right = shared_address(y + lane % 16 * PITCH + lane / 16 * 8), xs[M][K / 2], ys[4];
    UNROLL for (int m = 0; m < M; m++) pack_operand(weights[m], xs[m]);
    UNROLL for (int k = 0; k < K / 8; k++) {
        UNROLL for (int n = 0; n < N / 8; n++) {
            load_transposed_matrices(ys, right + 2 * (16 * k * PITCH + 16 * n));
            UNROLL for (int m = 0; m < M; m++) {
                mma(c[m] + 8 * n, xs[m] + 4 * k, ys);
                mma(c[m] + 8 * n + 4, xs[m] + 4 * k, ys + 2);
            }
        }
    }
}

// Stores a strip of 16 rows, from `first_column` of the head on.
template <int N>
DEVICE void store(const float (&c)[N], float factor, const Args& a, Matrix m, int batch, int row, int head,
                  int first_column) {
    UNROLL for (int i = 0; i < N; i += 2) {
        int own = row + lane_row() + 8 * row_of(i), column = first_column + lane_column() + column_of(i);
        if (own >= a.seq || column >= D) continue;
        u16* to = (u16*)head_at(a, m, batch, own, head) + column;
        u32 pair = pack_pair(c[i] * factor, c[i + 1] * factor);
        if (ALIGNED) {
            *(u32*)to = pair;
        } else {
            to[0] = pair;
            if (column + 1 < D) to[1] = pair >> 16;
        }
    }
}

// A block's rows and the tiles that they meet. Blocks with the most tiles start first.
template <bool KEYS, int ROWS, int COLUMNS>
struct Block {
    int batch, head, row, warp_row, first_tile, last_tile;
    Span warp_span;

    DEVICE Block(const Args& a) {
        int heads = KEYS ? a.kv_heads : a.heads, rank = blockIdx.x / (a.batch * heads);
        batch = blockIdx.x / heads % a.batch;
        head = blockIdx.x % heads;
        row = (KEYS ? rank : (a.seq - 1) / ROWS - rank) * ROWS;
        warp_row = row + threadIdx.x / 32 * (ROWS / 4);
        Span span = span_of_any<KEYS>(a, batch, row, ROWS);
        first_tile = span.first / COLUMNS;
        last_tile = span.last / COLUMNS;
        warp_span = span_of_any<KEYS>(a, batch, warp_row, ROWS / 4);
    }

    DEVICE bool warp_meets(int column) const { return column <= warp_span.last && column + COLUMNS > warp_span.first; }
};

extern "C" __global__ void __launch_bounds__(THREADS) attention_forward(const Args a) {
    constexpr int ROWS = FORWARD_ROWS, COLUMNS = FORWARD_COLUMNS, M = ROWS / 64, TILE = COLUMNS * PITCH;
    Block<false, ROWS, COLUMNS> at(a);
    T *q = (T*)shared_bytes, *stages = q + ROWS * PITCH;
    auto fetch_tile = [&](int tile) {
        T* k = stages + tile % 2 * 2 * TILE;
        fetch<COLUMNS>(k, a, a.k, at.batch, tile * COLUMNS, at.head / a.group);
        fetch<COLUMNS>(k + TILE, a, a.v, at.batch, tile * COLUMNS, at.head / a.group);
    };
    fetch<ROWS>(q, a, a.q, at.batch, at.row, at.head);
    fetch_tile(at.last_tile);

    Mask masks[M];
    UNROLL for (int m = 0; m < M; m++) masks[m] = Mask::of<false>(a, at.batch, at.warp_row + 16 * m);
    TileDropout<false> dropout[M];
    UNROLL for (int m = 0; m < M; m++) dropout[m] = TileDropout<false>::of_rows(a, at.batch, at.warp_row + 16 * m);
    Softmax softmax[M];
    float out[M][PADDED / 2] = {}, scores[M][COLUMNS / 2];
    for (int tile = at.last_tile; tile >= at.first_tile; tile--) {
        await_fetches();
        if (tile > at.first_tile) fetch_tile(tile - 1);
        if (!at.warp_meets(tile * COLUMNS)) continue;
        const T* k = stages + tile % 2 * 2 * TILE;
        multiply_transposed(scores, q + (at.warp_row - at.row) * PITCH, k);
        UNROLL for (int m = 0; m < M; m++) masks[m].apply(scores[m], tile * COLUMNS);
        UNROLL for (int m = 0; m < M; m++) {
            softmax[m].weigh(scores[m], a.scale * LOG2_E);
            dropout[m].drop(scores[m], a, at.head, at.warp_row + 16 * m, tile * COLUMNS);
            softmax[m].rescale(out[m]);
        }
        accumulate(out, scores, k + TILE);
    }
    UNROLL for (int m = 0; m < M; m++) {
        softmax[m].finish(out[m], a, at.batch, at.head, at.warp_row + 16 * m);
        store(out[m], 1, a, a.out, at.batch, at.warp_row + 16 * m, at.head, 0);
        fit_rows(a.out_scale, out[m], a, at.warp_row + 16 * m);
    }
}

// The rows are queries, which gives dq, or keys, which gives dk and dv summed over the heads of a group. Wide heads of
// dk and dv do not fit in registers, so blocks along y each take a slice; the last one may overlap the one before.
template <bool KEYS>
DEVICE void backward(const Args& a) {
    constexpr int ROWS = BACKWARD_ROWS, COLUMNS = BACKWARD_COLUMNS, M = ROWS / 64, TILE = COLUMNS * PITCH;
    constexpr int SLICE = KEYS ? (PADDED / 16 + KEY_SLICES - 1) / KEY_SLICES * 16 : PADDED;
    Block<KEYS, ROWS, COLUMNS> at(a);
    int slice = min((int)blockIdx.y * SLICE, PADDED - SLICE);
    int heads = KEYS ? a.group : 1, first_head = KEYS ? at.head * a.group : at.head / a.group;
    T *x = (T*)shared_bytes, *stages = x + 2 * ROWS * PITCH;
    auto fetch_tile = [&](int stage, int tile, int head) {
        T* y = stages + stage * 2 * TILE;
        fetch<COLUMNS>(y, a, KEYS ? a.q : a.k, at.batch, tile * COLUMNS, head);
        fetch<COLUMNS>(y + TILE, a, KEYS ? a.d_out : a.v, at.batch, tile * COLUMNS, head);
        if (!KEYS) return;
        fetch_numbers<COLUMNS>(y, a.lse2 + padded_index(a, at.batch, head, tile * COLUMNS));
        fetch_numbers<COLUMNS>(y + TILE, a.delta + padded_index(a, at.batch, head, tile * COLUMNS));
    };
    fetch<ROWS>(x, a, KEYS ? a.k : a.q, at.batch, at.row, at.head);
    fetch<ROWS>(x + ROWS * PITCH, a, KEYS ? a.v : a.d_out, at.batch, at.row, at.head);
    fetch_tile(0, at.last_tile, first_head);

    Mask masks[M];
    PerQuery<KEYS> lse2[M], delta[M];
    TileDropout<KEYS> dropout[M];
    UNROLL for (int m = 0; m < M; m++) {
        masks[m] = Mask::of<KEYS>(a, at.batch, at.warp_row + 16 * m);
        if (KEYS) continue;
        lse2[m] = PerQuery<KEYS>::of_rows(a.lse2 + padded_index(a, at.batch, at.head, at.warp_row + 16 * m));
        delta[m] = PerQuery<KEYS>::of_rows(a.delta + padded_index(a, at.batch, at.head, at.warp_row + 16 * m));
        dropout[m] = TileDropout<KEYS>::of_rows(a, at.batch, at.warp_row + 16 * m);
    }
    float dx[M][SLICE / 2] = {}, dv[M][SLICE / 2] = {}, p[M][COLUMNS / 2], dp[M][COLUMNS / 2];
    const T* own = x + (at.warp_row - at.row) * PITCH;
    int stage = 0;
    for (int tile = at.last_tile; tile >= at.first_tile; tile--) {
        for (int head = first_head; head < first_head + heads; head++, stage ^= 1) {
            await_fetches();
            bool wraps = head + 1 == first_head + heads;
            if (!wraps || tile > at.first_tile) fetch_tile(stage ^ 1, tile - wraps, wraps ? first_head : head + 1);
            if (!at.warp_meets(tile * COLUMNS)) continue;
            const T* y = stages + stage * 2 * TILE;
            multiply_transposed(p, own, y);
            UNROLL for (int m = 0; m < M; m++) masks[m].apply(p[m], tile * COLUMNS);
            multiply_transposed(dp, own + ROWS * PITCH, y + TILE);
            UNROLL for (int m = 0; m < M; m++) {
                probabilities(p[m], a.scale * LOG2_E, KEYS ? numbers_of<KEYS>(y) : lse2[m]);
                if (KEYS) dropout[m] = TileDropout<KEYS>::of_columns(seeds_at(a, at.batch, tile * COLUMNS));
                dropout[m].mark(p[m], a, KEYS ? head : at.head, at.warp_row + 16 * m, tile * COLUMNS);
                score_gradients(dp[m], p[m], KEYS ? numbers_of<KEYS>(y + TILE) : delta[m]);
            }
            if (KEYS) accumulate(dv, p, y + TILE + slice);
            accumulate(dx, dp, y + slice);
        }
    }
    const float dv_factor = dropout_scale(a), dx_factor = a.scale * dv_factor;
    UNROLL for (int m = 0; m < M; m++) {
        store(dx[m], dx_factor, a, KEYS ? a.dk : a.dq, at.batch, at.warp_row + 16 * m, at.head, slice);
        if (KEYS) store(dv[m], dv_factor, a, a.dv, at.batch, at.warp_row + 16 * m, at.head, slice);
        fit_rows(KEYS ? a.dk_scale : a.dq_scale, dx[m], a, at.warp_row + 16 * m, dx_factor);
        if (KEYS) fit_rows(a.dv_scale, dv[m], a, at.warp_row + 16 * m, dv_factor);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS) attention_backward_queries(const Args a) { backward<false>(a); }

extern "C" __global__ void __launch_bounds__(THREADS) attention_backward_keys(const Args a) { backward<true>(a); }
