// The tiles of Hopper's matmul, and the kernel's arguments.
//
// Two blocks form a cluster, which takes 256 rows and `PANELS` × 64 columns of the output at a time. Each worker has
// 64 of those rows, and each of its warps 16.

constexpr int PANEL_BYTES = 64 * 128, SUMS = 32 * PANELS;

// Mirrors `Product` in mod.rs.
struct Product {
    TensorMap a, b, out, gate_up;
    const float *a_scale, *b_scale;  // of FP8 operands
    float* fitted;                   // the FP8 scale of what SwiGLU or its backward pass gives, or null
    u32* next_tile;  // zero between launches
    int tiles_down, tiles_across;
    int band;   // how many tiles above one another are worked on together, so that their rows stay in the L2 cache
    int steps;  // of 128 bytes, along the sum
    int width;  // of `out`
};

// Where a tile, or a warp's part of one, starts in the output. A negative row says that no tile is left.
struct Corner {
    int row, col;
};

// Shared memory: small things first, then each warp's two buffers for results, then operands.
constexpr int WARP_BARRIERS = 512, STAGING = 1024, PIECE_BYTES = 16 * 128;
using StepRing = Ring<4, (WORKERS + PANELS) * PANEL_BYTES, STAGING + 4 * WORKERS * 2 * PIECE_BYTES, 0>;
// Fetching is at most one ring of steps ahead of every worker, so this longer ring is never full.
using CornerRing = Ring<8, sizeof(Corner), 256, StepRing::BARRIERS_END>;
static_assert(StepRing::DATA_END <= SHARED_BYTES && CornerRing::BARRIERS_END <= 256, "the layout must fit");

DEVICE u32 warp_barrier(int warp) { return shared_address(shared_bytes) + WARP_BARRIERS + 8 * warp; }

DEVICE int block_in_cluster() { return blockIdx.x % 2; }

// The same place in one of the cluster's blocks.
DEVICE u32 in_block(u32 address, int block) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(block));
    return address;
}

DEVICE Corner next_corner(CornerRing& corners) {
    const u32 address = corners.take().data();
    Corner corner;
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(corner.row), "=r"(corner.col) : "r"(address) : "memory");
    return corner;
}

DEVICE void fetch_panel(u32 to, u32 barrier, const TensorMap& map, int row, int col) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4}], [%2];" ::"r"(to), "l"(&map), "r"(barrier), "r"(col), "r"(row)
                 : "memory");
}
