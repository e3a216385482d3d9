extern "C" __global__ void dropout(
    Matrix<T> input, Matrix<T> out, Index rows, Index cols, const u32* keys, DropoutParams params, float* scale) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto x = load(input.at(at.row, at.col), at.count);
    const RowSeed seed = RowSeed::of(params, keys, min(at.row, rows - 1));
    float y[8];
    EACH(i, 8) y[i] = x[i] * seed.factor(params, (u32)at.col + i);
    store(out.at(at.row, at.col), y, at.count);
    fit.add(y);
    fit.finish_block();
}
