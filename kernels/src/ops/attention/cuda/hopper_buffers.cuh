// Shared memory in Hopper's backward pass.

// Registers hold only one gradient of such heads, so dv has items of its own. And shared memory is so full that results
// are staged in place of the resident rows.
constexpr bool WIDE = D > 128;
constexpr int STAGES = ONE_PASS ? 5 : WIDE ? 3 : 4, RESIDENT_STAGES = PANELS == 1 ? 2 : 1;

// Small things come first, then tiles.
constexpr int ITEMS = 512, STATISTICS = 1024, STATISTICS_BYTES = (DROPOUT ? 4 : 2) * 4 * COLUMNS;
constexpr int STAGING = (STATISTICS + STAGES * STATISTICS_BYTES + 1023) / 1024 * 1024;
// Each buffer holds a pair: q and d_out, or k and v.
using ResidentPipeline =
    Pipeline<RESIDENT_STAGES, CONSUMERS * 2 * tile_bytes(64), STAGING + (WIDE ? 0 : CONSUMERS * STAGING_BYTES), 0>;
using TilePipeline =
    Pipeline<STAGES, 2 * tile_bytes(COLUMNS), ResidentPipeline::DATA_END, ResidentPipeline::BARRIERS_END>;
static_assert(TilePipeline::DATA_END <= SHARED_BYTES && TilePipeline::BARRIERS_END <= ITEMS, "the layout must fit");

DEVICE WorkItem& item_at(const ResidentPipeline& resident) {
    return ((WorkItem*)(shared_bytes + ITEMS))[resident.stage];
}

// `lse2`, `delta` and then dropout's seeds, for a tile of queries.
DEVICE float* statistics_at(const TilePipeline& tile) {
    return (float*)(shared_bytes + STATISTICS + tile.stage * STATISTICS_BYTES);
}
