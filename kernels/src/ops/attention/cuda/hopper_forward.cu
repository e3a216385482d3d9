// The forward pass on Hopper, for heads of 64 and 128. A worker starts the scores of one tile together with the
// weighted sum of the tile before, and takes the softmax while that sum runs.

// Three workers have too few registers to hold their queries, which get a second buffer instead.
constexpr bool IN_REGISTERS = WORKERS == 2;
constexpr int STAGES = D == 64 ? 6 : 5, OWN_STAGES = IN_REGISTERS ? 1 : 2;

// Shared memory: small things first, then tiles.
constexpr int ITEMS = 512, STAGING = 1024;
using OwnRing = Ring<OWN_STAGES, WORKERS * tile_bytes(64), STAGING + WORKERS * STAGING_BYTES, 0>;
// Keys and values pass through one ring in the order of their use: K₀, K₁, V₀, K₂, V₁, …
using TileRing = Ring<STAGES, tile_bytes(COLUMNS), OwnRing::DATA_END, OwnRing::BARRIERS_END>;
static_assert(TileRing::DATA_END <= SHARED_BYTES && TileRing::BARRIERS_END <= ITEMS, "the layout must fit");

DEVICE Item& item_at(const OwnRing& own) { return ((Item*)(shared_bytes + ITEMS))[own.stage]; }

DEVICE void fetch_items(const Args& a, const Tiling& tiling) {
    OwnRing own;
    TileRing tiles;
    int count = a.batch * a.kv_heads * query_ranks(a);
    for (;; own.advance()) {
        int index = draw_item(tiling, count);
        Item item = {FINISHED};
        if (index < count) item = query_item(a, index, tiling.query_section);
        own.await_empty();
        item_at(own) = item;
        own.expect(index < count ? WORKERS * tile_bytes(64) : 0);
        if (index >= count) return;
        UNROLL for (int w = 0; w < WORKERS; w++) {
            fetch_tile<64>(own.data() + w * tile_bytes(64), own.full(), tiling.q, item.batch, item.row[w], item.head[w]);
        }
        auto fetch = [&](const TensorMap& map, int tile) {
            tiles.await_empty();
            tiles.expect(tile_bytes(COLUMNS));
            fetch_tile<COLUMNS>(tiles.data(), tiles.full(), map, item.batch, tile * COLUMNS, item.kv_head);
            tiles.advance();
        };
        fetch(tiling.k, item.last_tile);
#pragma unroll 1
        for (int tile = item.last_tile; tile >= item.first_tile; tile--) {
            if (tile > item.first_tile) fetch(tiling.k, tile - 1);
            fetch(tiling.v, tile);
        }
    }
}

DEVICE void work(const Args& a, int worker) {
    OwnRing own_ring;
    TileRing tiles;
    Turns turns(worker);
    const float scale2 = a.scale * LOG2_E;
    for (;;) {
        OwnRing own = own_ring.take();
        if (uniform(item_at(own).role) == FINISHED) return;
        Task task(item_at(own), worker);
        OwnRows<IN_REGISTERS> q(own.data() + worker * tile_bytes(64));
        Softmax softmax;
        Mask mask;
        u32 weights[COLUMNS / 4];
        {
            float scores[COLUMNS / 2];
            TileRing k = tiles.take();
            turns.await();
            q.start_scores(scores, k.data());
            turns.pass();
            mask = Mask::of<false>(a, task.batch, task.row);
            await_product<0>(scores);
            k.release();
            if (IN_REGISTERS) own.release();
            mask.apply(scores, task.last_tile * COLUMNS);
            softmax.weigh(scores, scale2);
            pack_operand(scores, weights);
        }
        float out[D / 2] = {};
#pragma unroll 1
        for (int tile = task.last_tile - 1; tile >= task.first_tile; tile--) {
            float scores[COLUMNS / 2];
            TileRing k = tiles.take();
            turns.await();
            q.start_scores(scores, k.data());
            TileRing v = tiles.take();
            start_sum(out, weights, v.data());
            turns.pass();
            await_product<1>(scores);
            k.release();
            mask.apply(scores, tile * COLUMNS);
            softmax.weigh(scores, scale2);
            finish_before_waiting(scores, v);
            await_product<0>(out);
            v.release();
            softmax.rescale(out);
            pack_operand(scores, weights);
        }
        if (!IN_REGISTERS) own.release();
        TileRing v = tiles.take();
        start_sum(out, weights, v.data());
        await_product<0>(out);
        v.release();
        softmax.finish(out, a, task.batch, task.head, task.row);
        fit_rows(a.out_scale, out, a, task.row);
        store_rows(out, STAGING, a, a.out, task.batch, task.row, task.head);
    }
}

extern "C" __global__ void __launch_bounds__(128 * (WORKERS + 1), 1)
    attention_forward(const __grid_constant__ Args a, const __grid_constant__ Tiling tiling) {
    run_roles<OwnRing, TileRing>([&] { fetch_items(a, tiling); }, [&](int worker) { work(a, worker); });
}
