// One block for each row, in two passes. A thread writes only packs that it alone reads, so they can work in place.
// The output y and its gradient are T; the input x and its gradient are U.

template <bool LOG> DEVICE void forward(Matrix<U> input, Matrix<T> out, Index cols) {
    const Index row = blockIdx.x, first = threadIdx.x * 8, step = blockDim.x * 8;
    Softmax softmax;
    for (Index col = first; col < cols; col += step) {
        softmax.add(load(input.at(row, col), inside(col, cols)), inside(col, cols));
    }
    softmax.merge_block();
    const float log_sum = logf(softmax.sum);
    const float factor = 1.0f / softmax.sum;
    for (Index col = first; col < cols; col += step) {
        const auto x = load(input.at(row, col), inside(col, cols));
        float y[8];
        EACH(i, 8) y[i] = LOG ? x[i] - softmax.top - log_sum : exponential(x[i] - softmax.top) * factor;
        store(out.at(row, col), y, inside(col, cols));
    }
}

template <bool LOG> DEVICE void backward(Matrix<T> out, Matrix<T> d_out, Matrix<U> d_input, Index cols) {
    const Index row = blockIdx.x, first = threadIdx.x * 8, step = blockDim.x * 8;
    float sum = 0.0f;
    for (Index col = first; col < cols; col += step) {
        const auto y = load(out.at(row, col), LOG ? 0 : inside(col, cols));
        const auto dy = load(d_out.at(row, col), inside(col, cols));
        EACH(i, 8) sum = LOG ? sum + dy[i] : fmaf(y[i], dy[i], sum);
    }
    sum = block_sum(sum);
    for (Index col = first; col < cols; col += step) {
        const auto y = load(out.at(row, col), inside(col, cols));
        const auto dy = load(d_out.at(row, col), inside(col, cols));
        float dx[8];
        EACH(i, 8) dx[i] = LOG ? fmaf(expf(y[i]), -sum, dy[i]) : y[i] * (dy[i] - sum);
        store(d_input.at(row, col), dx, inside(col, cols));
    }
}

extern "C" __global__ void softmax(Matrix<U> x, Matrix<T> y, Index cols) {
    await_previous_kernel();
    forward<false>(x, y, cols);
}

extern "C" __global__ void log_softmax(Matrix<U> x, Matrix<T> y, Index cols) {
    await_previous_kernel();
    forward<true>(x, y, cols);
}

extern "C" __global__ void softmax_backward(Matrix<T> y, Matrix<T> dy, Matrix<U> dx, Index cols) {
    await_previous_kernel();
    backward<false>(y, dy, dx, cols);
}

extern "C" __global__ void log_softmax_backward(Matrix<T> y, Matrix<T> dy, Matrix<U> dx, Index cols) {
    await_previous_kernel();
    backward<true>(y, dy, dx, cols);
}
