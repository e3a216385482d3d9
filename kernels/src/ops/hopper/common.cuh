// Hopper's asynchronous parts: barriers, TMA and warpgroup products (`wgmma`).
//
// Blocks are warp-specialized: one thread of the producer warpgroup issues TMA loads, and `CONSUMERS` warpgroups
// compute. Shared memory holds panels with rows of 128 bytes, in the 128-byte swizzle: the 16-byte chunk c of row r
// lies at chunk c ^ (r % 8). `TYPE` is PTX's name of `T`.

extern __shared__ __align__(1024) u8 shared_bytes[];

// A `CUtensorMap`.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

// The compiler keeps a shuffled value in uniform registers, where `wgmma` wants its addresses.
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// True in one lane. The compiler knows that, and keeps what this lane does in uniform registers.
DEVICE bool elect_one() {
    u32 elected;
    asm volatile("{\n.reg .pred leader;\nelect.sync _|leader, ~0;\nselp.u32 %0, 1, 0, leader;\n}" : "=r"(elected));
    return elected;
}

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Arrives for a whole warp.
DEVICE void mbarrier_arrive_once(u32 barrier) {
    asm volatile("{\n.reg .pred leader;\nelect.sync _|leader, ~0;\n"
                 "@leader mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(barrier)
                 : "memory");
}

// Arrives, and makes the phase also wait for that many bytes.
DEVICE void mbarrier_expect_tx(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
    asm volatile("{\n.reg .pred done;\nagain:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                 "@!done bra again;\n}" ::"r"(barrier), "r"(parity)
                 : "memory");
}

// A position in a pipeline of `STAGES` buffers of `BYTES` at `DATA`, whose barriers are at `BARRIERS`.
template <int STAGES, int BYTES, int DATA, int BARRIERS>
struct Pipeline {
    static constexpr int DATA_END = DATA + STAGES * BYTES, BARRIERS_END = BARRIERS + 16 * STAGES;
    u32 stage = 0, parity = 0;

    DEVICE u32 data() const { return shared_address(shared_bytes) + DATA + stage * BYTES; }
    DEVICE u32 full() const { return shared_address(shared_bytes) + BARRIERS + 16 * stage; }
    DEVICE u32 empty() const { return full() + 8; }

    // `readers` warps release each buffer, and `writers` fill it.
    DEVICE static void create(int readers = 4 * CONSUMERS, int writers = 1) {
        for (Pipeline pipeline; !pipeline.parity; pipeline.advance()) {
            mbarrier_init(pipeline.full(), writers);
            mbarrier_init(pipeline.empty(), readers);
        }
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    }

    DEVICE void advance() {
        if (++stage == STAGES) stage = 0, parity ^= 1;
    }

    // The producer waits for a buffer, then says how many bytes will fill it.
    DEVICE void producer_acquire() const { mbarrier_wait(empty(), parity ^ 1); }
    DEVICE void producer_expect(int bytes) const { mbarrier_expect_tx(full(), bytes); }

    // A consumer takes the next buffer once it is full, and later releases it.
    DEVICE Pipeline consumer_wait() {
        Pipeline taken = *this;
        mbarrier_wait(full(), parity);
        advance();
        return taken;
    }
    DEVICE void consumer_release() const { mbarrier_arrive_once(empty()); }
};

// Moves registers from the producer warpgroup to the consumers.
template <int REGISTERS = CONSUMERS == 2 ? 24 : 32>
DEVICE void warpgroup_reg_dealloc() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS = CONSUMERS == 2 ? 240 : 160>
DEVICE void warpgroup_reg_alloc() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Keeps the compiler from moving uses of registers across the start or end of an asynchronous product.
template <int N>
DEVICE void fence_operand(float (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(values[i])::"memory");
}

template <int N>
DEVICE void fence_operand(u32 (&values)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(values[i])::"memory");
}

// Waits until at most `PENDING` products are running. They end in order.
template <int PENDING>
DEVICE void warpgroup_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

template <int PENDING, int N>
DEVICE void warpgroup_wait(float (&result)[N]) {
    warpgroup_wait<PENDING>();
    fence_operand(result);
}

// Describes swizzled panels, `panel_bytes` apart, with 1024 bytes from eight rows to the next eight.
DEVICE u64 smem_descriptor(u32 tile, int offset, int panel_bytes) {
    u32 low = tile / 16 + (offset / 16 + (panel_bytes / 16 << 16));
    return (1ull << 62) | (64ull << 32) | low;
}

#define FOUR(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3])
#define THIRTY_TWO(i) \
    FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12), FOUR(i + 16), FOUR(i + 20), FOUR(i + 24), FOUR(i + 28)
#define TEN(d) "%" #d "0, %" #d "1, %" #d "2, %" #d "3, %" #d "4, %" #d "5, %" #d "6, %" #d "7, %" #d "8, %" #d "9, "
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." TYPE "." TYPE
// Replaces a macro by its value before `WGMMA` quotes it.
#define WGMMA_OF(columns) WGMMA(columns)

// The reverse of `load_matrices`.
DEVICE void store_matrices(u32 address, const u32* from) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(from[0]),
                 "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}
