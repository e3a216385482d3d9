extern "C" __global__ void add(Matrix<T> left, Matrix<T> right, Matrix<T> sum, Index rows, Index cols) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    const auto a = load(left.at(at.row, at.col), at.count);
    const auto b = load(right.at(at.row, at.col), at.count);
    float values[8];
    EACH(i, 8) values[i] = a[i] + b[i];
    store(sum.at(at.row, at.col), values, at.count);
}

extern "C" __global__ void multiply(Matrix<T> left, Matrix<T> right, Matrix<T> product, Index rows, Index cols, int add) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    const auto a = load(left.at(at.row, at.col), at.count);
    const auto b = load(right.at(at.row, at.col), at.count);
    const auto old = load(product.at(at.row, at.col), add ? at.count : 0);
    float values[8];
    EACH(i, 8) values[i] = add ? fmaf(a[i], b[i], old[i]) : a[i] * b[i];
    store(product.at(at.row, at.col), values, at.count);
}
