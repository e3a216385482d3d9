constexpr u32 IGNORED = 0xffffffffu;

// Activations are T, and the table is U.
extern "C" __global__ void embedding(Matrix<U> table, const unsigned* ids, Matrix<T> out, Index table_rows, Index tokens,
                                     Index cols, int add) {
    await_previous_kernel();
    const ThreadCoord<> at(tokens, cols);
    if (at.count == 0) return;
    const Index id = ids[at.row];
    const auto row = load(table.at(id, at.col), id < table_rows ? at.count : 0);
    const auto old = load(out.at(at.row, at.col), add ? at.count : 0);
    float values[8];
    EACH(i, 8) values[i] = id >= table_rows && id != IGNORED ? not_a_number() : add ? old[i] + row[i] : row[i];
    store(out.at(at.row, at.col), values, at.count);
}

// One block for each token and 2048 columns. The block of an id's first token adds all of that id's rows in token
// order, so no two blocks write the same row and nothing needs sorting.
extern "C" __global__ void __launch_bounds__(256) embedding_backward(
    Matrix<T> d_out, const unsigned* ids, Matrix<float> d_table, Index table_rows, unsigned tokens, Index cols) {
    await_previous_kernel();
    constexpr int AHEAD = 4;
    __shared__ unsigned per_warp[8], matches[256];
    const unsigned token = blockIdx.x, id = ids[token], lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    bool seen = id >= table_rows;
#pragma unroll 8
    for (unsigned t = threadIdx.x; t < token; t += 256) seen |= ids[t] == id;
    if (__syncthreads_or(seen)) return;

    const Index col = ((Index)blockIdx.y * 256 + threadIdx.x) * 8;
    const int count = inside(col, cols);
    const auto old = load(d_table.at(id, col), count);
    const auto own = load(d_out.at(token, col), count);
    bool again = false;
#pragma unroll 8
    for (unsigned t = token + 1 + threadIdx.x; t < tokens; t += 256) again |= ids[t] == id;
    float sums[8];
    EACH(i, 8) sums[i] = old[i] + own[i];

    if (__syncthreads_or(again)) {
        for (unsigned window = token + 1; window < tokens; window += 256) {
            const unsigned t = window + threadIdx.x;
            const bool match = t < tokens && ids[t] == id;
            const unsigned found = __syncthreads_count(match);
            if (found == 0) continue;
            const unsigned mask = __ballot_sync(~0u, match);
            if (lane == 0) per_warp[warp] = __popc(mask);
            __syncthreads();
            unsigned place = __popc(mask & ((1u << lane) - 1));
            for (unsigned w = 0; w < warp; ++w) place += per_warp[w];
            if (match) matches[place] = t;
            __syncthreads();
            for (unsigned m = 0; m < found; m += AHEAD) {
                Pack<T> rows[AHEAD];
                EACH(k, AHEAD) if (m + k < found) rows[k] = load(d_out.at(matches[m + k], col), count);
                EACH(k, AHEAD) if (m + k < found) EACH(i, 8) sums[i] += rows[k][i];
            }
        }
    }
    store(d_table.at(id, col), sums, count);
}
