// From T to U.
extern "C" __global__ void convert(Matrix<T> src, Matrix<U> dst, Index rows, Index cols, int add) {
    await_previous_kernel();
    constexpr int N = sizeof(T) == 2 && sizeof(U) == 2 ? 8 : 4;
    const ThreadCoord<N> at(rows, cols);
    const auto value = load<N>(src.at(at.row, at.col), at.count);
    const auto old = load<N>(dst.at(at.row, at.col), add ? at.count : 0);
    float values[N];
    EACH(i, N) values[i] = add ? old[i] + value[i] : value[i];
    store(dst.at(at.row, at.col), values, at.count);
}

// For rows that packs do not suit. Neighbouring threads take neighbouring elements, so a warp's accesses still merge.
extern "C" __global__ void convert_unaligned(Matrix<T> src, Matrix<U> dst, Index cols, u32 blocks_per_row, int add) {
    await_previous_kernel();
    constexpr int PER_THREAD = 8;
    const Index row = blockIdx.x / blocks_per_row;
    const Index first = (Index)(blockIdx.x % blocks_per_row) * PER_THREAD * 256 + threadIdx.x;
    float values[PER_THREAD];
    EACH(i, PER_THREAD) if (const Index col = first + 256 * i; col < cols) {
        values[i] = to_float(*src.at(row, col));
        if (add) values[i] = to_float(*dst.at(row, col)) + values[i];
    }
    EACH(i, PER_THREAD) if (const Index col = first + 256 * i; col < cols) *dst.at(row, col) = from_float<U>(values[i]);
}

extern "C" __global__ void scale(Matrix<T> x, Index rows, Index cols, float factor) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    const auto value = load(x.at(at.row, at.col), at.count);
    float values[8];
    EACH(i, 8) values[i] = value[i] * factor;
    store(x.at(at.row, at.col), values, at.count);
}
