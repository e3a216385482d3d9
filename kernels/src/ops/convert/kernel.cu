// From T to U.
extern "C" __global__ void convert(Matrix<T> src, Matrix<U> dst, Index rows, Index cols, int add) {
    constexpr int N = sizeof(T) == 2 && sizeof(U) == 2 ? 8 : 4;
    const ThreadCoord<N> at(rows, cols);
    const auto value = load<N>(src.at(at.row, at.col), at.count);
    const auto old = load<N>(dst.at(at.row, at.col), add ? at.count : 0);
    float values[N];
    EACH(i, N) values[i] = add ? old[i] + value[i] : value[i];
    store(dst.at(at.row, at.col), values, at.count);
}

extern "C" __global__ void scale(Matrix<T> x, Index rows, Index cols, float factor) {
    const ThreadCoord<> at(rows, cols);
    const auto value = load(x.at(at.row, at.col), at.count);
    float values[8];
    EACH(i, 8) values[i] = value[i] * factor;
    store(x.at(at.row, at.col), values, at.count);
}
