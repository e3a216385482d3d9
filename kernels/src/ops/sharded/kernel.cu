// Mirrors `Shards` in mod.rs.
struct Shards {
    float* of[128];
    Index len;
};

constexpr int PER_THREAD = 8;

// Adds row r of `src` to row `ids[r]`, or without ids to row r, of the matrix that starts at element `first` of the
// shards. A block takes 2048 columns of one row. `first_block` lets each rank start at another owner.
extern "C" __global__ void __launch_bounds__(256) add_to_owners(
    Matrix<T> src, const u32* ids, const __grid_constant__ Shards shards, Index first, Index rows, Index cols,
    u32 blocks_per_row, u32 first_block) {
    await_previous_kernel();
    const u32 block = (blockIdx.x + (Index)first_block) % gridDim.x;
    const Index src_row = block / blocks_per_row, col = (Index)(block % blocks_per_row) * 256 * PER_THREAD + threadIdx.x;
    const Index row = ids ? ids[src_row] : src_row;
    if (row >= rows || col >= cols) return;
    float values[PER_THREAD];
    EACH(i, PER_THREAD) if (col + 256 * i < cols) values[i] = to_float(*src.at(src_row, col + 256 * i));

    Index owner = (first + row * cols + col) / shards.len, offset = (first + row * cols + col) % shards.len;
    EACH(i, PER_THREAD) {
        if (col + 256 * i >= cols) return;
        for (; offset >= shards.len; offset -= shards.len) owner++;
        asm volatile("red.relaxed.sys.global.add.f32 [%0], %1;" ::"l"(shards.of[owner] + offset), "f"(values[i])
                     : "memory");
        offset += 256;
    }
}
