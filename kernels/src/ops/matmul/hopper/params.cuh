// The arguments and the shared memory of Hopper's matmul. kernel.cu gives its tile sizes and pipeline.

constexpr int PANEL_BYTES = 64 * 128, ACCUMULATORS = 32 * PANELS;

// Mirrors `SeamParams` in segments.rs. The first `top_len` of its elements lie at `top`, and the others at `bottom`.
struct Seam {
    float *top, *bottom;
    int top_len, len;
};

// Mirrors `RowSumParams` in exponentials.rs, where `RowSums` says what the pointers are to.
struct alignas(64) RowSums {
    const float* shifts;
    float *excess, *sums;
    u32* needs_second_pass;
    int rows, vocab, stride, is_second_pass;
};

// The values of `GROUPED` but 0: the side of the product that is cut into a run for each expert.
#define GROUPED_ROWS 1
#define GROUPED_SUMS 2

// Mirrors `GroupedParams` in grouped.rs.
struct alignas(64) Runs {
    const u32* offsets;
    int count;
    int matrix_rows;   // from one expert's matrix to the next, as they are stored
    int matrix_cols;   // the same, if they lie side by side
    int rows;          // of the operands that hold the runs
    int scale_stride;  // from one expert's FP8 scale to the next
};

// Mirrors `Params` in mod.rs.
struct Params {
    TensorMap a, b, out, gate, up;
    const float *a_scale, *b_scale;  // of FP8 operands; if they are grouped, of each row and each expert
    float* fitted;                   // the scale of the `fragments`
    Fragment* fragments;             // with FP8 operands, what a gated unit or its backward pass gives
    u32* next_tile;  // zero between launches
    int tiles_m, tiles_n;
    int group_m;  // tiles along M that are worked on together, so that their rows of `a` stay in the L2 cache
    int k_tiles;  // of 128 bytes each
    int width;    // of `out`
    int first_tile;  // with segments: the one to start at
#if GROUPED
    Runs runs;
#endif
#if EXTENDED
    // The operands of the k-tiles from `first_extra_k_tile` on. Mirrors `ExtendedParams` in extended.rs.
    TensorMap extra_a, extra_b;
    int first_extra_k_tile;
#endif
#if EXPONENTIALS
    RowSums row_sums;
#endif
#if SEGMENTS
    // In place of `out`, each run of rows has a map, or else a seam that is not empty. Unused ones start past the end.
    TensorMap segments[SEGMENTS];
    Seam seams[SEGMENTS];
    int first_rows[SEGMENTS];
#endif
};

// Where a tile, or a warp's part of one, starts in the output. A negative row says that no tile is left.
struct TileCoord {
    int row, col;
#if GROUPED
    int run;
    int extent;  // where the run's rows end, or how many k-tiles its sum has
#endif
};

// Shared memory: small things first, then each warp's two buffers for results, then operands.
constexpr int WARP_BARRIERS = 512, STAGING = 1024, PIECE_BYTES = 16 * 128;
constexpr int STAGE_BYTES = (CONSUMERS + PANELS) * PANEL_BYTES;
using MainloopPipeline = Pipeline<4, STAGE_BYTES, STAGING + 4 * CONSUMERS * 2 * PIECE_BYTES, 0>;
// The producer is at most the mainloop's stages ahead of every consumer, so this longer pipeline is never full.
using TilePipeline = Pipeline<8, sizeof(TileCoord), 256, MainloopPipeline::BARRIERS_END>;
static_assert(MainloopPipeline::DATA_END <= SHARED_BYTES && TilePipeline::BARRIERS_END <= 256, "the layout must fit");

DEVICE u32 warp_barrier(int warp) { return shared_address(shared_bytes) + WARP_BARRIERS + 8 * warp; }

DEVICE int block_in_cluster() { return blockIdx.x % 2; }

// The same place in one of the cluster's blocks.
DEVICE u32 in_block(u32 address, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}

DEVICE TileCoord next_tile_coord(TilePipeline& tiles) {
    const u32 address = tiles.consumer_wait().data();
    TileCoord coord;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(coord.row), "=r"(coord.col) : "r"(address) : "memory");
#if GROUPED
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2 + 8];" : "=r"(coord.run), "=r"(coord.extent) : "r"(address) : "memory");
#endif
    return coord;
}

DEVICE void tma_load_panel(u32 to, u32 barrier, const TensorMap& map, int row, int col) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row)
                 : "memory");
}
