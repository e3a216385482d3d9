// A persistent, warp-specialized GEMM: a · b for 16-bit or `FP8` operands, finished by the `EPILOGUE`.
//
//                M     N               K
//   cluster      256   64 × `PANELS`   128 bytes   two blocks, which multicast `b` to each other
//   block        128   the same        the same    one producer warpgroup and two consumers
//   consumer     64    the same        the same    four `wgmma`s for each k-tile; a warp holds 16 rows
//
// `PANELS` is 3 or 4. The producer takes output tiles from a global counter, and loads their k-tiles by TMA into a
// pipeline of 4 stages. A consumer's mainloop keeps one k-tile's `wgmma`s in flight while it issues the next. The
// epilogue of each output tile runs in slices within the mainloop of the next (epilogue.cuh).
//
// `A_MN_MAJOR` and `B_MN_MAJOR` say that K runs down the rows of that operand as it is stored, which FP8 cannot. Each
// element is summed by one thread in order, so the schedule changes no bit.

using Epilogue = EPILOGUE;
constexpr bool GATES_AND_UPS = Epilogue::COLUMNS < 64 * PANELS;

DEVICE void send_pair(const TilePipeline& tiles, int block, int offset, int first, int second) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(
                     in_block(tiles.data() + offset, block)), "r"(in_block(tiles.full(), block)), "r"(first), "r"(second)
                 : "memory");
}

// Each cluster draws until no tile is left, and the very last draw sets the counter back to zero. Shares fixed in
// advance would double the time whenever a collective holds some multiprocessors.
DEVICE void schedule_tile(const Params& params, Schedule& schedule, const TilePipeline& tiles) {
    const int tile = atomicInc(params.next_tile, schedule.tiles + gridDim.x / 2 - 1);
    const TileCoord coord = tile < schedule.tiles ? schedule.coord(params, tile) : TileCoord{-1, 0};
    EACH(block, 2) {
        send_pair(tiles, block, 0, coord.row + (coord.row < 0 ? 0 : 128 * block), coord.col);
#if GROUPED
        send_pair(tiles, block, 8, coord.run, coord.extent);
#endif
    }
}

// Each block loads its own rows of `a`, and for both blocks one half of every panel of `b`.
DEVICE void load_k_tile(const Params& params, const MainloopPipeline& stage, TileCoord coord, int k_tile, const TileWork& work) {
#if EXTENDED
    const bool is_extra = k_tile >= params.first_extra_k_tile;
    const TensorMap &a = is_extra ? params.extra_a : params.a, &b = is_extra ? params.extra_b : params.b;
    if (is_extra) k_tile -= params.first_extra_k_tile;
#else
    const TensorMap &a = params.a, &b = params.b;
#endif
    const int k = work.first_k + (FP8 ? 128 : 64) * k_tile;
    EACH(consumer, CONSUMERS) {
        const int row = coord.row + 64 * consumer;
        const u32 panel = stage.data() + consumer * PANEL_BYTES;
        tma_load_panel(panel, stage.full(), a, A_MN_MAJOR ? k : row, A_MN_MAJOR ? row : k);
    }
    const int half = 32 * block_in_cluster();
    EACH(panel, PANELS) {
        const int col = coord.col + (GATES_AND_UPS ? panel % 2 * 64 + panel / 2 * params.width : 64 * panel);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                     "[%0], [%1, {%3, %4}], [%2], %5;"
                     ::"r"(stage.data() + (CONSUMERS + panel) * PANEL_BYTES + half * 128),
                     "l"(&b), "r"(stage.full()), "r"(work.first_b_col + (B_MN_MAJOR ? col : k)),
                     "r"(work.first_b_row + (B_MN_MAJOR ? k : col) + half), "h"((u16)3)
                     : "memory");
    }
}

DEVICE void produce(const Params& params) {
    TilePipeline tiles;
    MainloopPipeline pipeline;
    Schedule schedule(params);
    for (;;) {
        tiles.producer_expect(sizeof(TileCoord));
        if (block_in_cluster() == 0) schedule_tile(params, schedule, tiles);
        const TileCoord coord = next_tile_coord(tiles);
        if (coord.row < 0) return;
        const TileWork work(params, coord);
#pragma unroll 1
        for (int k_tile = 0; k_tile < work.k_tiles; k_tile++, pipeline.advance()) {
            pipeline.producer_acquire();
            pipeline.producer_expect(STAGE_BYTES);
            load_k_tile(params, pipeline, coord, k_tile, work);
        }
    }
}

#define NINETY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8)
#define WGMMA_INPUTS "l"(a), "l"(b), "r"(add), "n"(A_MN_MAJOR), "n"(B_MN_MAJOR)
#if FP8
#define MULTIPLY(n) "wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3"
#define LAYOUTS(operands)
#else
#define MULTIPLY(n) WGMMA(n)
#define LAYOUTS(operands) operands
#endif

DEVICE void wgmma(float (&c)[96], u64 a, u64 b, int add) {
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %98, 0;\n"  //
                 MULTIPLY(192) " {" NINETY "%90, %91, %92, %93, %94, %95}, %96, %97, add, 1, 1" LAYOUTS(", %99, %100") ";\n}"
                 : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64)
                 : WGMMA_INPUTS);
}

DEVICE void wgmma(float (&c)[128], u64 a, u64 b, int add) {
    asm volatile("{\n.reg .pred add;\nsetp.ne.b32 add, %130, 0;\n"  //
                 MULTIPLY(256) " {" NINETY TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
                 "%128, %129, add, 1, 1" LAYOUTS(", %131, %132") ";\n}"
                 : THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)
                 : WGMMA_INPUTS);
}

template <bool MN_MAJOR>
DEVICE u64 part_descriptor(u32 panels, int part) {
    return MN_MAJOR ? smem_descriptor(panels, part * 16 * 128, PANEL_BYTES) : smem_descriptor(panels, part * 32, 16);
}

DEVICE void mma_k_tile(float (&acc)[ACCUMULATORS], const MainloopPipeline& stage, int consumer, int add) {
    // In a cluster, the high bits of an address name its block.
    const u32 panels = stage.data() & 0x3ffff;
    const u32 a = panels + consumer * PANEL_BYTES;
    const u32 b = panels + CONSUMERS * PANEL_BYTES;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH(part, 4) {
        wgmma(acc, part_descriptor<A_MN_MAJOR>(a, part), part_descriptor<B_MN_MAJOR>(b, part), part > 0 ? 1 : add);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Both blocks fill a stage, so both must hear that it is free.
DEVICE void release_in_cluster(u32 barrier, bool wanted) {
    asm volatile("{\n.reg .pred teller;\nsetp.lt.u32 teller, %1, %2;\n"
                 "@teller mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(in_block(barrier, threadIdx.x % 2)),
                 "r"(threadIdx.x % 32), "r"(wanted ? 2 : 0)
                 : "memory");
}

DEVICE void consume(const Params& params, int consumer) {
    TilePipeline tiles;
    MainloopPipeline pipeline;
    Epilogue epilogue(params);
    float2 scales = GROUPED ? float2{1, 1} : row_scales(params, {}, 0);
    // Were these undefined, CUDA 12's assembler would wait for each product before it starts the next.
    float acc[ACCUMULATORS] = {};
    fence_operand(acc);
    for (bool holding = false;;) {
        const TileCoord any = next_tile_coord(tiles);
        const TileCoord coord = {uniform(any.row), uniform(any.col)};
        const TileWork work(params, any);
        const int k_tiles = coord.row < 0 ? 0 : GROUPED == GROUPED_SUMS ? uniform(work.k_tiles) : work.k_tiles;
        if (GROUPED) scales = row_scales(params, any, coord.row + 16 * epilogue.warp);
        u32 running = pipeline.empty();
        int k_tile = 0;
        auto multiply_until = [&](int until) {
#pragma unroll 1
            for (; k_tile < until; k_tile++) {
                const MainloopPipeline next = pipeline.consumer_wait();
                mma_k_tile(acc, next, consumer, k_tile);
                warpgroup_wait<1>();
                release_in_cluster(running, k_tile > 0);
                running = next.empty();
            }
        };
#pragma unroll 1
        for (int round = 0; round < Epilogue::ROUNDS; round++) {
            EACH(slice, Epilogue::SLICES) {
                constexpr int ALL_SLICES = Epilogue::ROUNDS * Epilogue::SLICES;
                multiply_until((k_tiles * (round * Epilogue::SLICES + slice + 1) + ALL_SLICES) / (ALL_SLICES + 1));
                if (holding) epilogue.run_slice(slice);
            }
        }
        multiply_until(k_tiles);
        warpgroup_wait<0>(acc);
        if (k_tiles == 0) return epilogue.finish();
        release_in_cluster(running, true);
        const int row = coord.row + 16 * epilogue.warp;
        holding = !GROUPED || uniform(row < work.end_row);
        epilogue.coord = {GROUPED == GROUPED_SUMS ? uniform(work.first_out_row) + row : row, coord.col};
        // Only an fp32 epilogue stores as it takes them.
        if (holding || GROUPED == GROUPED_ROWS) epilogue.take_accumulators(acc, scales);
    }
}

DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(128 * (CONSUMERS + 1), 1)
    matmul(const __grid_constant__ Params params) {
    if (threadIdx.x == 0) {
        EACH(warp, 4 * CONSUMERS) mbarrier_init(warp_barrier(warp), 1);
        TilePipeline::create();
        MainloopPipeline::create(2 * 4 * CONSUMERS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    if (threadIdx.x / 32 == 1 && threadIdx.x % 32 < 3) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&params.a + threadIdx.x % 32) : "memory");
    }
    __syncthreads();
    cluster_sync();
    await_previous_kernel();
#if EXPONENTIALS
    if (params.row_sums.is_second_pass && !*params.row_sums.needs_second_pass) return;
#endif
    const int consumer = uniform(threadIdx.x / 128) - 1;
    // Neither block may end while the other can still write to it.
    if (consumer < 0) {
        warpgroup_reg_dealloc();
        if (uniform(threadIdx.x / 32) == 0 && elect_one()) produce(params);
        __syncwarp();
        cluster_sync();
    } else {
        warpgroup_reg_alloc();
        consume(params, consumer);
        cluster_sync();
    }
}
