// a · b for 16-bit or `FP8` operands, finished by the `ENDING`. `A_DOWN` and `B_DOWN` say that the sum runs down the
// rows of that operand as it is stored, which FP8 cannot. Each element is summed by one thread in order, so the
// schedule changes no bit.

using Ending = ENDING;
constexpr bool GATES_AND_UPS = Ending::COLUMNS < 64 * PANELS;

// Tiles go band by band, and within a band column by column. Odd bands go backwards, to start on what is cached.
DEVICE Corner corner_of(const Product& product, int tile) {
    if (tile >= product.tiles_down * product.tiles_across) return {-1, 0};
    const int band = tile / (product.band * product.tiles_across), top = band * product.band;
    const int height = min(product.band, product.tiles_down - top), within = tile - top * product.tiles_across;
    const int across = band % 2 ? product.tiles_across - 1 - within / height : within / height;
    return {(top + within % height) * 256, across * Ending::COLUMNS};
}

// Each cluster draws until no tile is left, and the very last draw sets the counter back to zero. Shares fixed in
// advance would double the time whenever a collective holds some multiprocessors.
DEVICE void draw_tile(const Product& product, const CornerRing& corners) {
    const u32 last_draw = product.tiles_down * product.tiles_across + gridDim.x / 2 - 1;
    const Corner corner = corner_of(product, atomicInc(product.next_tile, last_draw));
    EACH(block, 2) {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%2, %3}, [%1];" ::"r"(
                         in_block(corners.data(), block)), "r"(in_block(corners.full(), block)),
                     "r"(corner.row + (corner.row < 0 ? 0 : 128 * block)), "r"(corner.col)
                     : "memory");
    }
}

// Each block fetches its own rows of `a`, and for both blocks one half of every panel of `b`.
DEVICE void fetch_step(const Product& product, const StepRing& step, Corner corner, int depth) {
    EACH(worker, WORKERS) {
        const int row = corner.row + 64 * worker;
        const u32 panel = step.data() + worker * PANEL_BYTES;
        fetch_panel(panel, step.full(), product.a, A_DOWN ? depth : row, A_DOWN ? row : depth);
    }
    const int half = 32 * block_in_cluster();
    EACH(panel, PANELS) {
        const int col = corner.col + (GATES_AND_UPS ? panel % 2 * 64 + panel / 2 * product.width : 64 * panel);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                     "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(step.data() + (WORKERS + panel) * PANEL_BYTES + half * 128),
                     "l"(&product.b), "r"(step.full()), "r"(B_DOWN ? col : depth), "r"((B_DOWN ? depth : col) + half),
                     "h"((u16)3)
                     : "memory");
    }
}

DEVICE void fetch_tiles(const Product& product) {
    CornerRing corners;
    StepRing steps;
    for (;;) {
        corners.expect(sizeof(Corner));
        if (block_in_cluster() == 0) draw_tile(product, corners);
        const Corner corner = next_corner(corners);
        if (corner.row < 0) return;
#pragma unroll 1
        for (int step = 0; step < product.steps; step++, steps.advance()) {
            steps.await_empty();
            steps.expect((WORKERS + PANELS) * PANEL_BYTES);
            fetch_step(product, steps, corner, (FP8 ? 128 : 64) * step);
        }
    }
}

#define NINETY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8)
#define WGMMA_INPUTS "l"(a), "l"(b), "r"(add), "n"(A_DOWN), "n"(B_DOWN)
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

template <bool DOWN>
DEVICE u64 describe_part(u32 panels, int part) {
    return DOWN ? describe(panels, part * 16 * 128, PANEL_BYTES) : describe(panels, part * 32, 16);
}

DEVICE void start_step(float (&sums)[SUMS], const StepRing& step, int worker, int add) {
    // In a cluster, the high bits of an address name its block.
    const u32 panels = step.data() & 0x3ffff, a = panels + worker * PANEL_BYTES, b = panels + WORKERS * PANEL_BYTES;
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    EACH(part, 4) wgmma(sums, describe_part<A_DOWN>(a, part), describe_part<B_DOWN>(b, part), part > 0 ? 1 : add);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Both blocks fill a step's buffer, so both must hear that it is free.
DEVICE void release_in_cluster(u32 barrier, bool wanted) {
    asm volatile("{\n.reg .pred teller;\nsetp.lt.u32 teller, %1, %2;\n"
                 "@teller mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(in_block(barrier, threadIdx.x % 2)),
                 "r"(threadIdx.x % 32), "r"(wanted ? 2 : 0)
                 : "memory");
}

DEVICE void work(const Product& product, int worker) {
    CornerRing corners;
    StepRing ring;
    Ending ending(product);
    const float scale = FP8 ? *product.a_scale * *product.b_scale : 1;
    // Were these undefined, CUDA 12's assembler would wait for each product before it starts the next.
    float sums[SUMS] = {};
    pin(sums);
    for (bool holding = false;; holding = true) {
        const Corner any = next_corner(corners), corner = {uniform(any.row), uniform(any.col)};
        const int steps = corner.row < 0 ? 0 : product.steps;
        u32 running = ring.empty();
        int step = 0;
        EACH(turn, Ending::TURNS + 1) {
#pragma unroll 1
            for (const int until = (steps * (turn + 1) + Ending::TURNS) / (Ending::TURNS + 1); step < until; step++) {
                const StepRing next = ring.take();
                start_step(sums, next, worker, step);
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                release_in_cluster(running, step > 0);
                running = next.empty();
            }
            if (holding && turn < Ending::TURNS) ending.turn(turn);
        }
        await_product<0>(sums);
        if (steps == 0) return ending.finish();
        release_in_cluster(running, true);
        ending.corner = {corner.row + 16 * ending.warp, corner.col};
        ending.hold(sums, scale);
    }
}

DEVICE void await_cluster() { asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory"); }

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(128 * (WORKERS + 1), 1)
    matmul(const __grid_constant__ Product product) {
    if (threadIdx.x == 0) {
        EACH(warp, 4 * WORKERS) create_barrier(warp_barrier(warp), 1);
        CornerRing::create();
        StepRing::create(2 * 4 * WORKERS);
        asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    if (threadIdx.x / 32 == 1 && threadIdx.x % 32 < 3) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&product.a + threadIdx.x % 32) : "memory");
    }
    __syncthreads();
    await_cluster();
    const int worker = uniform(threadIdx.x / 128) - 1;
    // Neither block may end while the other can still write to it.
    if (worker < 0) {
        give_registers();
        if (uniform(threadIdx.x / 32) == 0 && elect()) fetch_tiles(product);
        __syncwarp();
        await_cluster();
    } else {
        take_registers();
        work(product, worker);
        await_cluster();
    }
}
