extern "C" __global__ void add_bias(Matrix<T> x, const U* bias, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    const auto old = load(x.at(at.row, at.col), at.count);
    const auto shift = load(bias + at.col, at.count);
    float values[8];
    EACH(i, 8) values[i] = old[i] + shift[i];
    store(x.at(at.row, at.col), values, at.count);
}
