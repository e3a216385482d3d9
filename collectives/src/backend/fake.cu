// Stands in for a collective on a link of limited speed: it holds as many SMs as NCCL would, for as long, and moves
// as many bytes through this GPU's memory.

// On Hopper NCCL launches clusters of four blocks, which must find their SMs side by side.
#if __CUDA_ARCH__ >= 900
#define AS_NCCL __cluster_dims__(4, 1, 1)
#else
#define AS_NCCL
#endif

// Collectives that run at once share the link equally.
__device__ u32 running;

// Reads `members` parts of `len` vectors, `from_step` apart, and writes the first `written` of them side by side.
// In all but the first part, the first `skipped` vectors come from the part's end.
extern "C" __global__ void AS_NCCL __launch_bounds__(512) paced_copy(
    const uint4* from, uint4* to, u64 from_step, u64 len, u64 skipped, u64 members, u64 written, u64 nanoseconds) {
    constexpr int AHEAD = 8;
    const u64 begun = global_nanoseconds(), stride = (u64)gridDim.x * blockDim.x;
    const u64 rounds = (len + AHEAD * stride - 1) / (AHEAD * stride);
    const float nanoseconds_per_round = (float)nanoseconds / (float)(members * rounds);
    const bool leads = blockIdx.x == 0 && threadIdx.x == 0;
    if (leads) atomicAdd(&running, 1);
    u64 shares = 0;
    for (u64 member = 0; member < members; ++member) {
        for (u64 round = 0; round < rounds; ++round) {
            const u64 first = round * AHEAD * stride + (u64)blockIdx.x * blockDim.x + threadIdx.x;
            shares += max(*(volatile u32*)&running, 1u);
            uint4 values[AHEAD];
#pragma unroll
            for (int k = 0; k < AHEAD; ++k) {
                const u64 at = first + k * stride;
                const u64 source = member > 0 && at < skipped ? len - skipped + at : at;
                // Volatile, so that parts which are not written are still read.
                if (at < len) {
                    asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                                 : "=r"(values[k].x), "=r"(values[k].y), "=r"(values[k].z), "=r"(values[k].w)
                                 : "l"(from + member * from_step + source));
                }
            }
#pragma unroll
            for (int k = 0; k < AHEAD; ++k) {
                if (member < written && first + k * stride < len) to[member * len + first + k * stride] = values[k];
            }
            const u64 due = (u64)((float)shares * nanoseconds_per_round);
            while (global_nanoseconds() - begun < due) __nanosleep(200);
        }
    }
    if (leads) atomicSub(&running, 1);
}
