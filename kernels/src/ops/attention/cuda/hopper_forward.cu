// The forward pass on Hopper. A consumer starts the scores of one tile together with the weighted sum of the tile
// before, and takes the softmax while that sum runs.
//
//   D up to   consumers   queries of a block   keys of a tile   stages, each K or V
//   64        3           192                  128              6
//   128       2           128                  128              5
//   256       2           128                  64               4
//
// Blocks are persistent. The producer loads by TMA, and the consumers take the tensor cores in turn (`PingPong`).

// Three consumers have too few registers to hold their queries, which get a second buffer instead. The widest heads have
// room for neither.
constexpr bool IN_REGISTERS = PANELS == 2;
constexpr int STAGES = PANELS == 1 ? 6 : PANELS == 2 ? 5 : 4, RESIDENT_STAGES = PANELS == 1 ? 2 : 1;

// Shared memory: small things first, then tiles.
constexpr int ITEMS = 512, STAGING = 1024;
using ResidentPipeline = Pipeline<RESIDENT_STAGES, CONSUMERS * tile_bytes(64), STAGING + CONSUMERS * STAGING_BYTES, 0>;
// Keys and values pass through one pipeline in the order of their use: K₀, K₁, V₀, K₂, V₁, …
using TilePipeline = Pipeline<STAGES, tile_bytes(COLUMNS), ResidentPipeline::DATA_END, ResidentPipeline::BARRIERS_END>;
static_assert(TilePipeline::DATA_END <= SHARED_BYTES && TilePipeline::BARRIERS_END <= ITEMS, "the layout must fit");

DEVICE WorkItem& item_at(const ResidentPipeline& resident) {
    return ((WorkItem*)(shared_bytes + ITEMS))[resident.stage];
}

DEVICE void produce_items(const Args& a, const TmaParams& tma) {
    ResidentPipeline resident;
    TilePipeline tiles;
    int count = a.batch * a.kv_heads * query_ranks(a);
    for (;; resident.advance()) {
        int index = next_work_index(tma, count);
        WorkItem item = {FINISHED};
        if (index < count) item = query_item(a, index, tma.query_section);
        resident.producer_acquire();
        item_at(resident) = item;
        resident.producer_expect(index < count ? CONSUMERS * tile_bytes(64) : 0);
        if (index >= count) return;
        UNROLL for (int w = 0; w < CONSUMERS; w++) {
            tma_load_tile<64>(resident.data() + w * tile_bytes(64), resident.full(), tma.q, item.batch,
                              item.row[w], item.head[w]);
        }
        auto load = [&](const TensorMap& map, int tile) {
            tiles.producer_acquire();
            tiles.producer_expect(tile_bytes(COLUMNS));
            tma_load_tile<COLUMNS>(tiles.data(), tiles.full(), map, item.batch, tile * COLUMNS, item.kv_head);
            tiles.advance();
        };
        load(tma.k, item.last_tile);
#pragma unroll 1
        for (int tile = item.last_tile; tile >= item.first_tile; tile--) {
            if (tile > item.first_tile) load(tma.k, tile - 1);
            load(tma.v, tile);
        }
    }
}

DEVICE void consume(const Args& a, int consumer) {
    ResidentPipeline residents;
    TilePipeline tiles;
    PingPong ping_pong(consumer);
    const float scale2 = a.scale * LOG2_E;
    for (;;) {
        ResidentPipeline resident = residents.consumer_wait();
        if (uniform(item_at(resident).role) == FINISHED) return;
        WarpTile warp(item_at(resident), consumer);
        ResidentRows<IN_REGISTERS> q(resident.data() + consumer * tile_bytes(64));
        Softmax softmax;
        Mask mask;
        TileDropout<false> dropout;
        u32 weights[COLUMNS / 4];
        {
            float scores[COLUMNS / 2];
            TilePipeline k = tiles.consumer_wait();
            ping_pong.wait();
            q.start_scores(scores, k.data());
            ping_pong.arrive();
            mask = Mask::of<false>(a, warp.batch, warp.row);
            dropout = TileDropout<false>::of_rows(a, warp.batch, warp.row);
            warpgroup_wait<0>(scores);
            k.consumer_release();
            if (IN_REGISTERS) resident.consumer_release();
            mask.apply(scores, warp.last_tile * COLUMNS);
            softmax.weigh(scores, scale2);
            dropout.drop(scores, a, warp.head, warp.row, warp.last_tile * COLUMNS);
            pack_operand(scores, weights);
        }
        float out[WIDTH / 2] = {};
#pragma unroll 1
        for (int tile = warp.last_tile - 1; tile >= warp.first_tile; tile--) {
            float scores[COLUMNS / 2];
            TilePipeline k = tiles.consumer_wait();
            ping_pong.wait();
            q.start_scores(scores, k.data());
            TilePipeline v = tiles.consumer_wait();
            start_sum(out, weights, v.data());
            ping_pong.arrive();
            warpgroup_wait<1>(scores);
            k.consumer_release();
            mask.apply(scores, tile * COLUMNS);
            softmax.weigh(scores, scale2);
            dropout.drop(scores, a, warp.head, warp.row, tile * COLUMNS);
            finish_before_waiting(scores, v);
            warpgroup_wait<0>(out);
            v.consumer_release();
            softmax.rescale(out);
            pack_operand(scores, weights);
        }
        if (!IN_REGISTERS) resident.consumer_release();
        TilePipeline v = tiles.consumer_wait();
        start_sum(out, weights, v.data());
        warpgroup_wait<0>(out);
        v.consumer_release();
        softmax.finish(out, a, warp.batch, warp.head, warp.row);
        fit_rows(a.out_scale, out, a, warp.row);
        store_rows(out, STAGING + consumer * STAGING_BYTES, a, a.out, warp.batch, warp.row, warp.head);
    }
}

extern "C" __global__ void __launch_bounds__(128 * (CONSUMERS + 1), 1)
    attention_forward(const __grid_constant__ Args a, const __grid_constant__ TmaParams tma) {
    run_warp_specialized<ResidentPipeline, TilePipeline>([&] { produce_items(a, tma); },
                                                         [&](int consumer) { consume(a, consumer); });
}
