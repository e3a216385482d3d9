// Note [The backward pass in one pass]
// With `ONE_PASS` there are no items of query rows, which leaves five products of seven. The consumers hand each tile's
// score gradients to a fourth warpgroup. That one multiplies them by the resident keys, and has TMA add the result to fp32
// sums in global memory, in whatever order the blocks arrive. A last kernel rounds those sums to dq.

// A buffer has a row of 64 queries for each resident key. Their part of dq then leaves from the same buffer.
using Handover = Pipeline<3, CONSUMERS * 64 * 128, TilePipeline::DATA_END, TilePipeline::BARRIERS_END>;

#if ONE_PASS
static_assert(D == 64 && COLUMNS == 64 && CONSUMERS == 2, "a buffer must also fit 64 rows of dq in fp32");
static_assert(Handover::DATA_END <= SHARED_BYTES && Handover::BARRIERS_END <= ITEMS, "the layout must fit");

DEVICE void hand_over(Handover& handover, const u32 (&gradients)[COLUMNS / 4], int consumer) {
    int lane = threadIdx.x % 32, key = consumer * 64 + threadIdx.x / 32 % 4 * 16 + lane % 16;
    u32 first = handover.data() + key * 128 + (lane / 16 ^ lane % 8) * 16;
    handover.producer_acquire();
    UNROLL for (int step = 0; step < 4; step++) store_matrices(first ^ step * 32, gradients + 4 * step);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    mbarrier_arrive_once(handover.full());
    handover.advance();
}

// One step of 16 keys, which run down the rows of both operands.
template <int ADD>
DEVICE void wgmma_both_down(float (&c)[32], u64 a, u64 b) {
    asm volatile(WGMMA_64 "%32, %33, %34, 1, 1, 1, 1;" : THIRTY_TWO(0) : "l"(a), "l"(b), "n"(ADD));
}

DEVICE void multiply_by_keys(float (&dq)[32], u32 gradients, const ResidentPipeline& resident) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int step = 0; step < CONSUMERS * 4; step++) {
        int keys = step / 4 * 2 * tile_bytes(64) + step % 4 * 16 * 128;
        u64 a = smem_descriptor(gradients, step * 16 * 128, 0), b = smem_descriptor(resident.data(), keys, 0);
        step == 0 ? wgmma_both_down<0>(dq, a, b) : wgmma_both_down<1>(dq, a, b);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    warpgroup_wait<0>(dq);
}

// The sums of 16 queries lie as a warp holds them: a lane has four numbers in each of eight lines of 512 bytes.
constexpr int WARP_SUMS_BYTES = 16 * D * 4;

DEVICE float* query_sums_at(const Args& a, int batch, int head, int row) {
    return a.query_sums + padded_index(a, batch, head, row) * D;
}

// Returns once `buffer` is free again.
DEVICE void add_query_sums(float* to, u32 buffer, const float (&dq)[32]) {
    UNROLL for (int i = 0; i < 8; i++) {
        asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(buffer + i * 512 + threadIdx.x % 32 * 16),
                     "f"(dq[4 * i]), "f"(dq[4 * i + 1]), "f"(dq[4 * i + 2]), "f"(dq[4 * i + 3])
                     : "memory");
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
        asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
                     "cp.async.bulk.commit_group;\ncp.async.bulk.wait_group.read 0;" ::"l"(to), "r"(buffer),
                     "n"(WARP_SUMS_BYTES)
                     : "memory");
    }
    __syncwarp();
}

// The fourth warpgroup. It meets the tiles in the producer's order.
DEVICE void sum_queries(const Args& a) {
    ResidentPipeline residents;
    Handover handovers;
    const int warp = threadIdx.x / 32 % 4;
    for (;;) {
        ResidentPipeline resident = residents.consumer_wait();
        if (uniform(item_at(resident).role) == FINISHED) return;
        WarpTile item(item_at(resident), 0);
#pragma unroll 1
        for (int row = item.last_tile * COLUMNS; row >= item.first_tile * COLUMNS; row -= COLUMNS) {
#pragma unroll 1
            for (int head = item.head * a.group; head < (item.head + 1) * a.group; head++) {
                Handover handover = handovers.consumer_wait();
                float dq[32];
                multiply_by_keys(dq, handover.data(), resident);
                // Every warp reads all of the buffer's rows.
                asm volatile("bar.sync %0, 128;" ::"n"(1 + CONSUMERS) : "memory");
                float* sums = query_sums_at(a, item.batch, head, row + 16 * warp);
                add_query_sums(sums, handover.data() + warp * WARP_SUMS_BYTES, dq);
                handover.consumer_release();
            }
        }
        resident.consumer_release();
    }
}

// A block of 128 threads takes 64 queries of one head, and `STAGING_BYTES` of shared memory.
extern "C" __global__ void __launch_bounds__(128) attention_finish(const Args a) {
    await_previous_kernel();
    int head = blockIdx.x % a.heads, strip = blockIdx.x / a.heads, strips = a.padded_seq / 64;
    int batch = strip / strips, row = strip % strips * 64 + threadIdx.x / 32 * 16;
    const float4* sums = (const float4*)query_sums_at(a, batch, head, row) + threadIdx.x % 32;
    float dq[32];
    UNROLL for (int i = 0; i < 8; i++) {
        float4 four = sums[32 * i];
        dq[4 * i] = four.x, dq[4 * i + 1] = four.y, dq[4 * i + 2] = four.z, dq[4 * i + 3] = four.w;
    }
    UNROLL for (int i = 0; i < 32; i++) dq[i] *= a.scale * dropout_scale(a);
    fit_rows(a.dq_scale, dq, a, row);
    store_rows(dq, 0, a, a.dq, batch, row, head);
}
#endif
