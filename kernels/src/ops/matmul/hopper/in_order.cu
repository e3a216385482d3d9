// a · b in small tiles, for products of few rows. Each sum is taken in order, 16 terms at a time, as in kernel.cu.
//
// A block takes one tile of `ROWS` × `COLUMNS`. One warp loads it by TMA, `DEPTH` k-tiles of 64 to a stage, and
// `CONSUMERS` warpgroups take 64 rows each. With fewer `ROWS` than that, `wgmma` reads on into the panels that follow,
// and those rows of its result are dropped. `B_MN_MAJOR` says that K runs down the rows of `b` as it is stored.
//
//   ROWS               COLUMNS             DEPTH    STAGE_COUNT
//   8, 32, 64 or 128   16, 32, 64 or 128   1 to 4   as many as fit in 100 KiB, so that two blocks share an SM

constexpr int A_BYTES = ROWS * 128, K_TILE_BYTES = A_BYTES + COLUMNS * 128;
using Stages = Pipeline<STAGE_COUNT, DEPTH * K_TILE_BYTES, 1024, 0>;

// Mirrors `Params` in in_order.rs.
struct Params {
    // The operands, and then their extensions.
    TensorMap a[2], b[2];
    Matrix<T> out;
    int rows, cols, first_extra_k_tile, stages, add, padding[7];
};

DEVICE void load_panel(u32 to, u32 barrier, const TensorMap& map, int row, int col) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];"
                 ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row) : "memory");
}

// Lane i loads each stage's k-tile i. Those past the end read as zeros.
DEVICE void produce(const Params& params, int row, int col) {
    const int lane = threadIdx.x % 32;
    Stages stage;
    for (int index = 0; index < params.stages; index++, stage.advance()) {
        stage.producer_acquire();
        if (lane == 0) stage.producer_expect(DEPTH * K_TILE_BYTES);
        __syncwarp();
        if (lane >= DEPTH) continue;
        const int k_tile = index * DEPTH + lane, is_extra = k_tile >= params.first_extra_k_tile;
        const int k = 64 * (k_tile - (is_extra ? params.first_extra_k_tile : 0));
        const u32 a = stage.data() + lane * K_TILE_BYTES, b = a + A_BYTES;
        load_panel(a, stage.full(), params.a[is_extra], row, k);
        if (!B_MN_MAJOR) load_panel(b, stage.full(), params.b[is_extra], col, k);
        else EACH(panel, COLUMNS / 64) load_panel(b + panel * 64 * 128, stage.full(), params.b[is_extra], k, col + 64 * panel);
    }
}

#define TEXT_OF(value) #value
#define QUOTED(value) TEXT_OF(value)

DEVICE void consume(const Params& params, int row, int col, int consumer) {
    float c[COLUMNS / 2] = {};
    fence_operand(c);
    Stages stages, running;
    for (int index = 0; index < params.stages; index++) {
        const Stages stage = stages.consumer_wait();
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        EACH(k_tile, DEPTH) EACH(part, 4) {
            const u32 panels = stage.data() + k_tile * K_TILE_BYTES;
            const u64 a = smem_descriptor(panels + consumer * 64 * 128, part * 32, 16);
            const u64 b = smem_descriptor(panels + A_BYTES, part * (B_MN_MAJOR ? 16 * 128 : 32), B_MN_MAJOR ? 64 * 128 : 16);
            asm volatile(WGMMA_OF(COLUMNS) " " OPERANDS ", 1, 1, 1, 0, " QUOTED(B_MN_MAJOR) ";" : ACCUMULATORS : "l"(a), "l"(b));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
        warpgroup_wait<1>();
        if (index > 0) running.consumer_release();
        running = stage;
    }
    warpgroup_wait<0>(c);

    const int lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16 + lane / 4;
    EACH(i, COLUMNS / 4) {
        const int in_tile = first_row + i % 2 * 8, own_col = col + i / 2 * 8 + lane % 4 * 2;
        if (in_tile >= ROWS || row + in_tile >= params.rows || own_col >= params.cols) continue;
        T* to = params.out.at(row + in_tile, own_col);
        const int count = min(params.cols - own_col, 2);
        float two[2] = {c[2 * i], c[2 * i + 1]};
        if (params.add) EACH(j, 2) if (j < count) two[j] += to_float(to[j]);
        if (count == 2 && (Index)to % 4 == 0) *(u32*)to = Words<T>::make(two, 0);
        else EACH(j, 2) if (j < count) to[j] = from_float<T>(two[j]);
    }
}

extern "C" __global__ void __launch_bounds__(128 * CONSUMERS + 32) matmul_in_order(const __grid_constant__ Params params) {
    const int tiles_m = (params.rows + ROWS - 1) / ROWS;
    const int row = blockIdx.x % tiles_m * ROWS, col = blockIdx.x / tiles_m * COLUMNS;
    if (threadIdx.x == 0) Stages::create();
    // The weights start on their way while the kernel before this one ends. The L2 cache is coherent, so that is safe.
    if (!B_MN_MAJOR && row == 0 && threadIdx.x < min(STAGE_COUNT * DEPTH, params.first_extra_k_tile)) {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&params.b[0]), "r"(64 * threadIdx.x), "r"(col)
                     : "memory");
    }
    if (threadIdx.x == 128 * CONSUMERS) asm volatile("prefetch.tensormap [%0];" ::"l"(&params.a[0]) : "memory");
    __syncthreads();
    await_previous_kernel();
    const int consumer = uniform(threadIdx.x / 128);
    if (consumer == CONSUMERS) produce(params, row, col);
    else consume(params, row, col, consumer);
}

// For operands that TMA cannot load, which only small layers have. A thread takes one element.
extern "C" __global__ void matmul_unaligned(
    Matrix<T> a, const T* b, Index term_step, Index col_step, Matrix<T> out, Index rows, Index cols, Index terms, u32 add) {
    await_previous_kernel();
    const ThreadCoord<1> at(rows, cols);
    if (at.count == 0) return;
    float sum = 0;
    for (Index k = 0; k < terms; k++) sum = fmaf(to_float(*a.at(at.row, k)), to_float(b[k * term_step + at.col * col_step]), sum);
    T* to = out.at(at.row, at.col);
    *to = from_float<T>(add ? sum + to_float(*to) : sum);
}
