// The same as in mod.rs.
constexpr int MOST_BLOCKS = 4;

struct Block {
    u32 from_row, from_col, to_row, to_col, rows, cols;
};

struct Blocks {
    Block all[MOST_BLOCKS];
};

extern "C" __global__ void place_blocks(
    Matrix<T> src, const __grid_constant__ Blocks blocks, float factor, Matrix<U> dst, Index rows, Index cols, int add) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    if (at.count == 0) return;
    const auto old = load(dst.at(at.row, at.col), add ? at.count : 0);
    float values[8];
    EACH(i, 8) values[i] = old[i];
#pragma unroll 1
    for (const Block& block : blocks.all) {
        const u32 row = (u32)at.row - block.to_row;
        if (row >= block.rows) continue;
        EACH(i, 8) {
            const u32 col = (u32)at.col + i - block.to_col;
            if (col < block.cols) values[i] = fmaf(to_float(*src.at(block.from_row + row, block.from_col + col)), factor, values[i]);
        }
    }
    store(dst.at(at.row, at.col), values, at.count);
}
