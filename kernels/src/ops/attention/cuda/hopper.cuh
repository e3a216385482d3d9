// What attention's two Hopper kernels share. A block fetches tiles of `COLUMNS` positions for `CONSUMERS` warpgroups
// that take 64 rows each. A tile of R rows lies in shared memory as `PANELS` panels of R × 128 bytes. Products see a
// head with zeros after it, up to `WIDTH` columns: the next multiple of 16.

constexpr int PANELS = (D + 63) / 64;
// The rows of one transfer.
constexpr int BOX_ROWS = COLUMNS < 64 ? COLUMNS : 64;

// Mirrors `TmaParams` in hopper.rs.
struct TmaParams {
    TensorMap q, k, v, d_out;  // over [batch, seq, heads, D], so that what is past a sequence or a head reads as zeros
    u32* next_item;  // zero between launches
    // How many (batch, kv head) pairs are worked on together, so that what they stream stays in the L2 cache.
    int query_section, key_section;
};

DEVICE constexpr int tile_bytes(int rows) { return rows * PANELS * 128; }

template <int ROWS>
DEVICE void tma_load_tile(u32 tile, u32 barrier, const TensorMap& map, int batch, int row, int head) {
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        UNROLL for (int r = 0; r < ROWS; r += BOX_ROWS) {
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                         "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(tile + (panel * ROWS + r) * 128),
                         "l"(&map), "r"(barrier), "r"(panel * 64), "r"(head), "r"(row + r), "r"(batch)
                         : "memory");
        }
    }
}

DEVICE void bulk_load_floats(u32 to, u32 barrier, const float* from, int count) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(from), "r"(4 * count), "r"(barrier)
                 : "memory");
}

// Consumers start their products in turn, so that one's exponentials run while another has the tensor cores.
struct PingPong {
    int consumer;

    DEVICE PingPong(int consumer) : consumer(consumer) {
        if (consumer == CONSUMERS - 1) arrive();
    }
    DEVICE void wait() const {
        asm volatile("bar.sync %0, 256;" ::"r"(1 + consumer) : "memory");
    }
    DEVICE void arrive() const {
        asm volatile("bar.arrive %0, 256;" ::"r"(consumer == CONSUMERS - 1 ? 1 : 2 + consumer) : "memory");
    }
};

// The assembler moves a wait for a product to the top of its basic block, ahead of the math that should overlap it.
// Asking again for a buffer that this warp holds costs next to nothing, and ends the block.
template <int N, class Held>
DEVICE void finish_before_waiting(float (&values)[N], const Held& buffer) {
    fence_operand(values);
    mbarrier_wait(buffer.full(), buffer.parity);
}

#define WGMMA_32 WGMMA(32) " {" TEN() "%10, %11, %12, %13, %14, %15}, "
#define WGMMA_64 WGMMA(64) " {" TEN() TEN(1) TEN(2) "%30, %31}, "
#define WGMMA_128 WGMMA(128) " {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, "

// One step of 16, with the left operand in shared memory.
template <int ADD, int N>
DEVICE void wgmma(float (&c)[N], u64 a, u64 b) {
    if constexpr (N == 16) {
        asm volatile(WGMMA_32 "%16, %17, %18, 1, 1, 0, 0;"
                     : FOUR(0), FOUR(4), FOUR(8), FOUR(12)
                     : "l"(a), "l"(b), "n"(ADD));
    } else if constexpr (N == 32) {
        asm volatile(WGMMA_64 "%32, %33, %34, 1, 1, 0, 0;" : THIRTY_TWO(0) : "l"(a), "l"(b), "n"(ADD));
    } else {
        asm volatile(WGMMA_128 "%64, %65, %66, 1, 1, 0, 0;" : THIRTY_TWO(0), THIRTY_TWO(32) : "l"(a), "l"(b), "n"(ADD));
    }
}

// One step of 16, with the left operand in registers.
template <int ADD, int N>
DEVICE void wgmma(float (&c)[N], const u32* a, u64 b) {
    if constexpr (N == 32) {
        asm volatile(WGMMA_64 "{%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
                     : THIRTY_TWO(0)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADD));
    } else {
        asm volatile(WGMMA_128 "{%64, %65, %66, %67}, %68, %69, 1, 1, 0;"
                     : THIRTY_TWO(0), THIRTY_TWO(32)
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(ADD));
    }
}

// The same, with a sum that runs down the rows of the right operand. `define_sum` in hopper.rs lists the registers.
DEVICE void wgmma_down(float (&c)[WIDTH / 2], const u32* a, u64 b) {
    asm volatile(WGMMA_OF(WIDTH) " " SUM_OPERANDS ", 1, 1, 1, 1;"
                 : SUM_ACCUMULATORS
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// Columns `16 * step..` of a tile, for a sum along its rows.
template <int ROWS>
DEVICE u64 step_descriptor(u32 tile, int step) {
    return smem_descriptor(tile, step / 4 * ROWS * 128 + step % 4 * 32, 16);
}

// A consumer's resident 64 rows. In registers they spare shared memory's bandwidth, and free their buffer at once.
template <bool HELD>
struct ResidentRows {
    u32 tile, registers[WIDTH / 4];

    DEVICE ResidentRows(u32 tile) : tile(tile) {
        if (!HELD) return;
        int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane % 16;
        UNROLL for (int step = 0; step < WIDTH / 16; step++) {
            int chunk = (step % 4 * 2 + lane / 16) ^ (lane % 8);
            load_matrices(registers + 4 * step, tile + (step / 4 * 64 + row) * 128 + chunk * 16);
        }
    }

    DEVICE auto operand(int step) const {
        if constexpr (HELD) return registers + 4 * step;
        else return step_descriptor<64>(tile, step);
    }

    // Starts c = these rows · yᵀ.
    template <int N>
    DEVICE void start_scores(float (&c)[N], u32 y) const {
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
        wgmma<0>(c, operand(0), step_descriptor<2 * N>(y, 0));
        UNROLL for (int step = 1; step < WIDTH / 16; step++) {
            wgmma<1>(c, operand(step), step_descriptor<2 * N>(y, step));
        }
        asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    }
};

// Starts c += weights · y.
template <int K>
DEVICE void start_sum(float (&c)[WIDTH / 2], u32 (&weights)[K], u32 y) {
    fence_operand(c);
    fence_operand(weights);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int step = 0; step < K / 4; step++) {
        wgmma_down(c, weights + 4 * step, smem_descriptor(y, step * 16 * 128, 4 * K * 128));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

constexpr int STAGING_BYTES = 4 * 16 * 128;

// Stores a warp's 16 rows, from `row` on, so that global memory gets whole lines. They pass through its part of the
// consumer's `STAGING_BYTES` at the offset `staging`.
DEVICE void store_rows(const float (&c)[WIDTH / 2], int staging, const Args& a, Matrix m, int batch, int row, int head) {
    int lane = threadIdx.x % 32;
    u8* own = shared_bytes + staging + threadIdx.x / 32 % 4 * 16 * 128;
    T* to = head_at(a, m, batch, row + lane / 8, head) + lane % 8 * 8;
    u32 pairs[WIDTH / 4];
    pack_operand(c, pairs);
    UNROLL for (int panel = 0; panel < PANELS; panel++) {
        const int rows = 64 * panel + 64 <= D || 64 * panel + lane % 8 * 8 < D ? a.seq : 0;
        UNROLL for (int step = 0; step < 4 && 4 * panel + step < WIDTH / 16; step++) {
            u32 address = shared_address(own) + lane % 16 * 128 + ((2 * step + lane / 16) ^ (lane % 8)) * 16;
            store_matrices(address, pairs + 16 * panel + 4 * step);
        }
        __syncwarp();
        uint4 chunks[4];
        UNROLL for (int i = 0; i < 4; i++) {
            int r = 4 * i + lane / 8;
            chunks[i] = *(const uint4*)(own + r * 128 + ((lane % 8) ^ (r % 8)) * 16);
        }
        UNROLL for (int i = 0; i < 4; i++) {
            // Predicated by hand, since the compiler would branch around each store and its address.
            asm volatile("{\n.reg .pred real;\nsetp.lt.s32 real, %0, %1;\n"
                         "@real st.global.v4.b32 [%2], {%3, %4, %5, %6};\n}" ::"r"(row + 4 * i + lane / 8),
                         "r"(rows), "l"(to + 4 * i * m.stride + 64 * panel), "r"(chunks[i].x),
                         "r"(chunks[i].y), "r"(chunks[i].z), "r"(chunks[i].w));
        }
        __syncwarp();
    }
}
