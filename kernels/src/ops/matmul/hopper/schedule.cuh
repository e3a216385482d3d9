// Which tile of the output each draw from the global counter stands for.

// Tiles go in groups that are `group_m` high, and within a group column by column. Odd groups go backwards, to start
// on what is cached.
DEVICE TileCoord tile_in_matrix(const Params& params, int tile, int tiles_m) {
    const int group = tile / (params.group_m * params.tiles_n);
    const int top = group * params.group_m;
    const int height = min(params.group_m, tiles_m - top);
    const int within = tile - top * params.tiles_n;
    const int across = group % 2 ? params.tiles_n - 1 - within / height : within / height;
    return {(top + within % height) * 256, across * EPILOGUE::COLUMNS};
}

#if GROUPED
// Offsets that break their rules give wrong numbers, but no endless loop, and TMA stays within the matrices.
DEVICE int run_start(const Params& params, int run) { return min(params.runs.offsets[run], (u32)params.runs.rows); }
DEVICE int run_rows(const Params& params, int run) { return max(run_start(params, run + 1) - run_start(params, run), 0); }
#endif

#if GROUPED == GROUPED_ROWS
// Each run has its own tiles. The last of them reads into the next run, and stores nothing there.
struct Schedule {
    int tiles = 0;
    // A cluster's draws only rise, so the search for their run goes on from the last one.
    int run = 0, tiles_before = 0;

    DEVICE static int tiles_m(const Params& params, int run) { return (run_rows(params, run) + 255) / 256; }

    DEVICE Schedule(const Params& params) {
#pragma unroll 2
        for (int each = 0; each < params.runs.count; each++) tiles += tiles_m(params, each) * params.tiles_n;
    }

    DEVICE TileCoord coord(const Params& params, int tile) {
#pragma unroll 1
        for (; tile >= tiles_before + tiles_m(params, run) * params.tiles_n; run++) {
            tiles_before += tiles_m(params, run) * params.tiles_n;
        }
        const TileCoord within = tile_in_matrix(params, tile - tiles_before, tiles_m(params, run));
        return {run_start(params, run) + within.row, within.col, run, run_start(params, run + 1)};
    }
};
#elif GROUPED == GROUPED_SUMS
// Each run has a whole matrix of tiles. An empty one sums one k-tile beyond the operands, which reads as zeros.
struct Schedule {
    const int tiles;

    DEVICE Schedule(const Params& params) : tiles(params.runs.count * params.tiles_m * params.tiles_n) {}

    DEVICE TileCoord coord(const Params& params, int tile) const {
        const int run = tile / (params.tiles_m * params.tiles_n);
        const TileCoord within = tile_in_matrix(params, tile - run * params.tiles_m * params.tiles_n, params.tiles_m);
        return {within.row, within.col, run, max(run_rows(params, run) / 64, 1)};
    }
};
#else
struct Schedule {
    const int tiles;

    DEVICE Schedule(const Params& params) : tiles(params.tiles_m * params.tiles_n) {}

    DEVICE TileCoord coord(const Params& params, int tile) const {
        return tile_in_matrix(params, SEGMENTS ? (tile + params.first_tile) % tiles : tile, params.tiles_m);
    }
};
#endif

// What else differs between the tiles of a grouped product.
struct TileWork {
    int k_tiles;
    // Where the sum starts, and which stored row and column of `b` stand for its first.
    int first_k = 0, first_b_row = 0, first_b_col = 0;
    // The same for `out`, and the first of the tile's rows that is not stored.
    int first_out_row = 0, end_row = 0x7fffffff;

    DEVICE TileWork(const Params& params, TileCoord coord) : k_tiles(params.k_tiles) {
#if GROUPED == GROUPED_ROWS
        first_b_row = coord.run * params.runs.matrix_rows;
        first_b_col = FP8 ? coord.run * params.runs.matrix_cols : 0;
        end_row = coord.extent;
#elif GROUPED == GROUPED_SUMS
        k_tiles = coord.extent;
        first_k = run_rows(params, coord.run) > 0 ? run_start(params, coord.run) : params.runs.rows;
        first_out_row = coord.run * params.runs.matrix_rows;
        end_row = params.runs.matrix_rows;
#endif
    }
};

// What turns FP8 sums into values, for the two rows that a thread has of its warp's 16 from `row` on.
DEVICE float2 row_scales(const Params& params, TileCoord coord, int row) {
#if FP8 && GROUPED
    if (coord.row < 0) return {};
    const float of_expert = params.b_scale[coord.run * params.runs.scale_stride];
    const int upper = min(row + (int)threadIdx.x % 32 / 4, params.runs.rows - 1);
    return {of_expert * params.a_scale[upper], of_expert * params.a_scale[min(upper + 8, params.runs.rows - 1)]};
#else
    const float scale = FP8 ? *params.a_scale * *params.b_scale : 1;
    return {scale, scale};
#endif
}
