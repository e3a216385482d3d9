// Sums the buffers of several ranks on one GPU, in their order, into one or several of them.

struct Buffers { T* at[MAX_MEMBERS]; };

// A target may be a source: each thread reads all of its element before it writes any.
extern "C" __global__ void sum_ranks(Buffers sources, u32 source_count, Buffers targets, u32 target_count, u64 len) {
    for (u64 i = (u64)blockIdx.x * blockDim.x + threadIdx.x; i < len; i += (u64)gridDim.x * blockDim.x) {
        T sum = sources.at[0][i];
        for (u32 source = 1; source < source_count; ++source) sum += sources.at[source][i];
        for (u32 target = 0; target < target_count; ++target) targets.at[target][i] = sum;
    }
}
