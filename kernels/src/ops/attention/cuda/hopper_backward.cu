// The backward pass on Hopper, for heads of 64 and 128. Items of key rows give dk and dv, and items of query rows give
// dq. Each forms the scores anew, so every gradient is summed in one worker's registers, in one order, and stored once.
// Blocks draw items from a counter, the long key items first.

constexpr int STAGES = 4, OWN_STAGES = D == 64 ? 2 : 1;

// Shared memory: small things first, then tiles.
constexpr int ITEMS = 512, STATISTICS = 1024, STATISTICS_BYTES = 2 * 4 * COLUMNS;
constexpr int STAGING = (STATISTICS + STAGES * STATISTICS_BYTES + 1023) / 1024 * 1024;
// Each buffer holds a pair: q and d_out, or k and v.
using OwnRing = Ring<OWN_STAGES, WORKERS * 2 * tile_bytes(64), STAGING + WORKERS * STAGING_BYTES, 0>;
using TileRing = Ring<STAGES, 2 * tile_bytes(COLUMNS), OwnRing::DATA_END, OwnRing::BARRIERS_END>;
static_assert(TileRing::DATA_END <= SHARED_BYTES && TileRing::BARRIERS_END <= ITEMS, "the layout must fit");

DEVICE Item& item_at(const OwnRing& own) { return ((Item*)(shared_bytes + ITEMS))[own.stage]; }

// `lse2` and then `delta` for a tile of queries.
DEVICE float* statistics_at(const TileRing& tile) {
    return (float*)(shared_bytes + STATISTICS + tile.stage * STATISTICS_BYTES);
}

template <bool KEYS>
DEVICE void fetch_item(const Args& a, const Tiling& tiling, int index, const OwnRing& own, TileRing& tiles) {
    Item item = KEYS ? key_item(a, index, tiling.key_section) : query_item(a, index, tiling.query_section);
    own.await_empty();
    item_at(own) = item;
    own.expect(WORKERS * 2 * tile_bytes(64));
    UNROLL for (int w = 0; w < WORKERS; w++) {
        u32 to = own.data() + w * 2 * tile_bytes(64), full = own.full();
        fetch_tile<64>(to, full, KEYS ? tiling.k : tiling.q, item.batch, item.row[w], item.head[w]);
        fetch_tile<64>(to + tile_bytes(64), full, KEYS ? tiling.v : tiling.d_out, item.batch, item.row[w], item.head[w]);
    }
    int heads = KEYS ? a.group : 1;
#pragma unroll 1
    for (int row = item.last_tile * COLUMNS; row >= item.first_tile * COLUMNS; row -= COLUMNS) {
#pragma unroll 1
        for (int head = item.kv_head * heads; head < (item.kv_head + 1) * heads; head++, tiles.advance()) {
            u32 to = tiles.data(), full = tiles.full();
            tiles.await_empty();
            tiles.expect(2 * tile_bytes(COLUMNS) + (KEYS ? STATISTICS_BYTES : 0));
            fetch_tile<COLUMNS>(to, full, KEYS ? tiling.q : tiling.k, item.batch, row, head);
            fetch_tile<COLUMNS>(to + tile_bytes(COLUMNS), full, KEYS ? tiling.d_out : tiling.v, item.batch, row, head);
            if (!KEYS) continue;
            i64 at = padded_index(a, item.batch, head, row);
            fetch_floats(shared_address(statistics_at(tiles)), full, a.lse2 + at, COLUMNS);
            fetch_floats(shared_address(statistics_at(tiles) + COLUMNS), full, a.delta + at, COLUMNS);
        }
    }
}

DEVICE void fetch_items(const Args& a, const Tiling& tiling) {
    OwnRing own;
    TileRing tiles;
    int pairs = a.batch * a.kv_heads, key_items = pairs * key_ranks(a), count = key_items + pairs * query_ranks(a);
    int index = draw_item(tiling, count);
    for (; index < key_items; own.advance(), index = draw_item(tiling, count)) {
        fetch_item<true>(a, tiling, index, own, tiles);
    }
    for (; index < count; own.advance(), index = draw_item(tiling, count)) {
        fetch_item<false>(a, tiling, index - key_items, own, tiles);
    }
    own.await_empty();
    item_at(own).role = FINISHED;
    own.expect(0);
}

// With x and x2 for the worker's own pair, and y and y2 for a tile's: p = exp(x·yᵀ), dp = x2·y2ᵀ, dx += ds·y and, for
// keys, dv += p·y2. The sums of one tile start together with the scores of the next.
template <bool KEYS>
DEVICE void work(const Args& a, int worker, const OwnRing& own, TileRing& tiles, const Turns& turns) {
    constexpr int SECOND = tile_bytes(COLUMNS);
    Task task(item_at(own), worker);
    // Two sums leave no room for keys and values in registers.
    OwnRows<!KEYS> x(own.data() + worker * 2 * tile_bytes(64)), x2(x.tile + tile_bytes(64));
    PerQuery<KEYS> lse2, delta;
    if (!KEYS) {
        i64 at = padded_index(a, task.batch, task.head, min(task.row, a.padded_seq - 16));
        lse2 = PerQuery<KEYS>::of_rows(a.lse2 + at);
        delta = PerQuery<KEYS>::of_rows(a.delta + at);
    }
    Mask mask = Mask::of<KEYS>(a, task.batch, task.row);
    float dx[D / 2] = {}, dv[D / 2] = {};
    u32 weights[COLUMNS / 4], gradients[COLUMNS / 4];
    int column = task.last_tile * COLUMNS, heads = KEYS ? a.group : 1, head = 0;
    TileRing tile = tiles.take();

    // Turns the two running products into the left operands of the sums.
    auto differentiate = [&](float (&p)[COLUMNS / 2], float (&dp)[COLUMNS / 2]) {
        if (KEYS) {
            lse2 = PerQuery<KEYS>::of_columns(statistics_at(tile) + lane_column(), 8);
            delta = PerQuery<KEYS>::of_columns(statistics_at(tile) + COLUMNS + lane_column(), 8);
        }
        await_product<1>(p);
        mask.apply(p, column);
        probabilities(p, a.scale * LOG2_E, lse2);
        // Wide heads have so few exponentials for each product that they are faster without the overlap.
        if (D == 64) finish_before_waiting(p, tile);
        await_product<0>(dp);
        score_gradients(dp, p, delta);
        if (KEYS) pack_operand(p, weights);
        pack_operand(dp, gradients);
    };
    auto start_sums = [&] {
        if (KEYS) start_sum(dv, weights, tile.data() + SECOND);
        start_sum(dx, gradients, tile.data());
    };
    {
        float p[COLUMNS / 2], dp[COLUMNS / 2];
        turns.await();
        x.start_scores(p, tile.data());
        x2.start_scores(dp, tile.data() + SECOND);
        turns.pass();
        differentiate(p, dp);
    }
    if (!KEYS) own.release();
#pragma unroll 1
    for (int left = (task.last_tile - task.first_tile + 1) * heads - 1; left > 0; left--) {
        if (++head == heads) head = 0, column -= COLUMNS;
        float p[COLUMNS / 2], dp[COLUMNS / 2];
        TileRing next = tiles.take();
        turns.await();
        start_sums();
        x.start_scores(p, next.data());
        // dp takes the registers of the sums' operands.
        await_product<1>(dx);
        if (KEYS) pin(dv);
        tile.release();
        tile = next;
        x2.start_scores(dp, tile.data() + SECOND);
        turns.pass();
        differentiate(p, dp);
    }
    if (KEYS) own.release();
    start_sums();
    await_product<0>(dx);
    if (KEYS) pin(dv);
    tile.release();
    UNROLL for (int i = 0; i < D / 2; i++) dx[i] *= a.scale;
    fit_rows(KEYS ? a.dk_scale : a.dq_scale, dx, a, task.row);
    if (KEYS) fit_rows(a.dv_scale, dv, a, task.row);
    store_rows(dx, STAGING, a, KEYS ? a.dk : a.dq, task.batch, task.row, task.head);
    if (KEYS) store_rows(dv, STAGING, a, a.dv, task.batch, task.row, task.head);
}

DEVICE void work_on_items(const Args& a, int worker) {
    OwnRing own_ring;
    TileRing tiles;
    Turns turns(worker);
    for (;;) {
        OwnRing own = own_ring.take();
        int role = uniform(item_at(own).role);
        if (role == FINISHED) break;
        if (role == KEY_ROWS) work<true>(a, worker, own, tiles, turns);
        else work<false>(a, worker, own, tiles, turns);
    }
}

extern "C" __global__ void __launch_bounds__(128 * (WORKERS + 1), 1)
    attention_backward(const __grid_constant__ Args a, const __grid_constant__ Tiling tiling) {
    run_roles<OwnRing, TileRing>([&] { fetch_items(a, tiling); }, [&](int worker) { work_on_items(a, worker); });
}
