// The backward pass on Hopper. Items of key rows give dk and dv, and items of query rows give dq. Each forms the scores
// anew, so every gradient is summed in one consumer's registers, in one order, and stored once. Blocks draw items from a
// counter, the long key items first.
//
//   D up to   consumers   resident rows of a block   rows of a streamed tile   stages, each a pair of tiles
//   64        2           128                        128                       4
//   one pass  2           128                        64                        5
//   128       2           128                        64                        4
//   256       2           128                        32                        3
//
// The producer loads by TMA, and the consumers take the tensor cores in turn (`PingPong`). Long sequences may go without
// the items of query rows: see Note [The backward pass in one pass].

template <bool KEYS>
DEVICE void produce_item(const Args& a, const TmaParams& tma, const WorkItem& item, const ResidentPipeline& resident,
                         TilePipeline& tiles) {
    resident.producer_acquire();
    item_at(resident) = item;
    resident.producer_expect(CONSUMERS * 2 * tile_bytes(64));
    UNROLL for (int w = 0; w < CONSUMERS; w++) {
        u32 to = resident.data() + w * 2 * tile_bytes(64), full = resident.full();
        tma_load_tile<64>(to, full, KEYS ? tma.k : tma.q, item.batch, item.row[w], item.head[w]);
        tma_load_tile<64>(to + tile_bytes(64), full, KEYS ? tma.v : tma.d_out, item.batch, item.row[w], item.head[w]);
    }
    int heads = KEYS ? a.group : 1;
#pragma unroll 1
    for (int row = item.last_tile * COLUMNS; row >= item.first_tile * COLUMNS; row -= COLUMNS) {
#pragma unroll 1
        for (int head = item.kv_head * heads; head < (item.kv_head + 1) * heads; head++, tiles.advance()) {
            u32 to = tiles.data(), full = tiles.full();
            tiles.producer_acquire();
            tiles.producer_expect(2 * tile_bytes(COLUMNS) + (KEYS ? STATISTICS_BYTES : 0));
            tma_load_tile<COLUMNS>(to, full, KEYS ? tma.q : tma.k, item.batch, row, head);
            tma_load_tile<COLUMNS>(to + tile_bytes(COLUMNS), full, KEYS ? tma.d_out : tma.v, item.batch, row, head);
            if (!KEYS) continue;
            i64 at = padded_index(a, item.batch, head, row);
            bulk_load_floats(shared_address(statistics_at(tiles)), full, a.lse2 + at, COLUMNS);
            bulk_load_floats(shared_address(statistics_at(tiles) + COLUMNS), full, a.delta + at, COLUMNS);
            if (!DROPOUT) continue;
            const float* seeds = (const float*)seeds_at(a, item.batch, row);
            bulk_load_floats(shared_address(statistics_at(tiles) + 2 * COLUMNS), full, seeds, 2 * COLUMNS);
        }
    }
}

DEVICE void produce_items(const Args& a, const TmaParams& tma) {
    ResidentPipeline resident;
    TilePipeline tiles;
    constexpr int KEY_ROLES = WIDE ? 2 : 1;
    int pairs = a.batch * a.kv_heads, key_items = KEY_ROLES * pairs * key_ranks(a);
    int count = key_items + (ONE_PASS ? 0 : pairs * query_ranks(a));
    int index = next_work_index(tma, count);
    for (; index < key_items; resident.advance(), index = next_work_index(tma, count)) {
        Role role = index % KEY_ROLES ? VALUE_ROWS : KEY_ROWS;
        produce_item<true>(a, tma, key_item(a, role, index / KEY_ROLES, tma.key_section), resident, tiles);
    }
    for (; !ONE_PASS && index < count; resident.advance(), index = next_work_index(tma, count)) {
        produce_item<false>(a, tma, query_item(a, index - key_items, tma.query_section), resident, tiles);
    }
    resident.producer_acquire();
    item_at(resident).role = FINISHED;
    resident.producer_expect(0);
}

// With x and x2 for the consumer's resident pair, and y and y2 for a tile's: p = exp(x·yᵀ), dp = x2·y2ᵀ, dx += ds·y
// and, for keys, dv += p·y2. The sums of one tile start together with the scores of the next.
template <Role ROLE>
DEVICE void consume(const Args& a, int consumer, const ResidentPipeline& resident, TilePipeline& tiles,
                    Handover& handover, const PingPong& ping_pong) {
    constexpr bool KEYS = ROLE != QUERY_ROWS, HAS_DX = ROLE != VALUE_ROWS, HAS_DV = WIDE ? !HAS_DX : KEYS;
    // Two sums beside full tiles, or one wide sum, leave no room for the resident rows in registers.
    constexpr bool IN_REGISTERS = ONE_PASS || !KEYS && !WIDE;
    constexpr int SECOND = tile_bytes(COLUMNS);
    WarpTile warp(item_at(resident), consumer);
    ResidentRows<IN_REGISTERS> x(resident.data() + consumer * 2 * tile_bytes(64)), x2(x.tile + tile_bytes(64));
    PerQuery<KEYS> lse2, delta;
    TileDropout<KEYS> dropout;
    if (!KEYS) {
        i64 at = padded_index(a, warp.batch, warp.head, min(warp.row, a.padded_seq - 16));
        lse2 = PerQuery<KEYS>::of_rows(a.lse2 + at);
        delta = PerQuery<KEYS>::of_rows(a.delta + at);
        dropout = TileDropout<KEYS>::of_rows(a, warp.batch, warp.row);
    }
    Mask mask = Mask::of<KEYS>(a, warp.batch, warp.row);
    if (ONE_PASS) mask.hide_rows_from(a.seq - warp.row);
    float dx[WIDTH / 2] = {}, dv[WIDTH / 2] = {};
    u32 weights[COLUMNS / 4], gradients[COLUMNS / 4];
    int column = warp.last_tile * COLUMNS, heads = KEYS ? a.group : 1, head = 0;
    TilePipeline tile = tiles.consumer_wait();

    // Turns the two running products into the left operands of the sums.
    auto differentiate = [&](float (&p)[COLUMNS / 2], float (&dp)[COLUMNS / 2]) {
        if (KEYS) {
            lse2 = PerQuery<KEYS>::of_columns(statistics_at(tile) + lane_column(), 8);
            delta = PerQuery<KEYS>::of_columns(statistics_at(tile) + COLUMNS + lane_column(), 8);
            dropout = TileDropout<KEYS>::of_columns((const RowSeed*)(statistics_at(tile) + 2 * COLUMNS));
        }
        warpgroup_wait<HAS_DX ? 1 : 0>(p);
        mask.apply(p, column);
        probabilities(p, a.scale * LOG2_E, lse2);
        dropout.mark(p, a, KEYS ? warp.head * heads + head : warp.head, warp.row, column);
        if (HAS_DX) {
            // Wider heads have so few exponentials for each product that they are faster without the overlap.
            if (PANELS == 1) finish_before_waiting(p, tile);
            warpgroup_wait<0>(dp);
            score_gradients(dp, p, delta);
        } else if (DROPOUT) {
            UNROLL for (int i = 0; i < COLUMNS / 2; i++) p[i] = __saturatef(p[i]);
        }
        if (HAS_DV) pack_operand(p, weights);
        if (HAS_DX) pack_operand(dp, gradients);
#if ONE_PASS
        hand_over(handover, gradients, consumer);
#endif
    };
    auto start_sums = [&] {
        if (HAS_DV) start_sum(dv, weights, tile.data() + SECOND);
        if (HAS_DX) start_sum(dx, gradients, tile.data());
    };
    auto fence_sums = [&] {
        if (HAS_DX) fence_operand(dx);
        if (HAS_DV) fence_operand(dv);
    };
    {
        float p[COLUMNS / 2], dp[COLUMNS / 2];
        ping_pong.wait();
        x.start_scores(p, tile.data());
        if (HAS_DX) x2.start_scores(dp, tile.data() + SECOND);
        ping_pong.arrive();
        differentiate(p, dp);
    }
    if (IN_REGISTERS) resident.consumer_release();
#pragma unroll 1
    for (int left = (warp.last_tile - warp.first_tile + 1) * heads - 1; left > 0; left--) {
        if (++head == heads) head = 0, column -= COLUMNS;
        float p[COLUMNS / 2], dp[COLUMNS / 2];
        TilePipeline next = tiles.consumer_wait();
        ping_pong.wait();
        start_sums();
        x.start_scores(p, next.data());
        // dp takes the registers of the sums' operands.
        warpgroup_wait<1>();
        fence_sums();
        tile.consumer_release();
        tile = next;
        if (HAS_DX) x2.start_scores(dp, tile.data() + SECOND);
        ping_pong.arrive();
        differentiate(p, dp);
    }
    if (!IN_REGISTERS && !WIDE) resident.consumer_release();
    start_sums();
    warpgroup_wait<0>();
    fence_sums();
    tile.consumer_release();

    // A warp's part of the staging is its own 16 rows of the first resident panel, which no other warp reads.
    const int staging = STAGING + consumer * (WIDE ? 2 * tile_bytes(64) : STAGING_BYTES);
    if (HAS_DX) {
        UNROLL for (int i = 0; i < WIDTH / 2; i++) dx[i] *= a.scale * dropout_scale(a);
        fit_rows(KEYS ? a.dk_scale : a.dq_scale, dx, a, warp.row);
        store_rows(dx, staging, a, KEYS ? a.dk : a.dq, warp.batch, warp.row, warp.head);
    }
    if (HAS_DV) {
        if (DROPOUT) UNROLL for (int i = 0; i < WIDTH / 2; i++) dv[i] *= dropout_scale(a);
        fit_rows(a.dv_scale, dv, a, warp.row);
        store_rows(dv, staging, a, a.dv, warp.batch, warp.row, warp.head);
    }
    if (WIDE) {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        resident.consumer_release();
    }
}

DEVICE void consume_items(const Args& a, int consumer) {
    ResidentPipeline residents;
    TilePipeline tiles;
    Handover handover;
    PingPong ping_pong(consumer);
    for (;;) {
        ResidentPipeline resident = residents.consumer_wait();
        int role = uniform(item_at(resident).role);
        if (role == FINISHED) break;
        if (ONE_PASS || role == KEY_ROWS) consume<KEY_ROWS>(a, consumer, resident, tiles, handover, ping_pong);
        else if (WIDE && role == VALUE_ROWS) consume<VALUE_ROWS>(a, consumer, resident, tiles, handover, ping_pong);
        else consume<QUERY_ROWS>(a, consumer, resident, tiles, handover, ping_pong);
    }
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1 + ONE_PASS), 1)
    attention_backward(const __grid_constant__ Args a, const __grid_constant__ TmaParams tma) {
#if ONE_PASS
    if (threadIdx.x == 0) {
        ResidentPipeline::create(4 * (CONSUMERS + 1));
        TilePipeline::create();
        Handover::create(4, 4 * CONSUMERS);
    }
    __syncthreads();
    await_previous_kernel();
    int consumer = uniform(threadIdx.x / 128) - 1;
    if (consumer < 0) {
        warpgroup_reg_dealloc();
        if (uniform(threadIdx.x / 32) == 0 && elect_one()) produce_items(a, tma);
    } else if (consumer == CONSUMERS) {
        warpgroup_reg_dealloc<72>();
        sum_queries(a);
    } else {
        warpgroup_reg_alloc<208>();
        consume_items(a, consumer);
    }
#else
    run_warp_specialized<ResidentPipeline, TilePipeline>([&] { produce_items(a, tma); },
                                                         [&](int consumer) { consume_items(a, consumer); });
#endif
}
