extern "C" __global__ void activation(Matrix<T> input, Matrix<T> out, Index rows, Index cols, float* scale) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto x = load(input.at(at.row, at.col), at.count);
    float y[8];
    EACH(i, 8) y[i] = evaluate(x[i]).y;
    store(out.at(at.row, at.col), y, at.count);
    // Elements beyond the matrix are read as zero, which only the sigmoid does not leave zero.
    fit.add(y, Activation::KIND == Activation::Sigmoid ? at.count : 8);
    fit.finish_block();
}

extern "C" __global__ void activation_backward(
    Matrix<T> input, Matrix<T> d_out, Matrix<T> d_input, Matrix<T> out, Index rows, Index cols, float* scale) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto x = load(input.at(at.row, at.col), at.count);
    const auto dy = load(d_out.at(at.row, at.col), at.count);
    float dx[8], y[8];
    EACH(i, 8) {
        const Point point = evaluate(x[i]);
        y[i] = point.y;
        dx[i] = dy[i] * point.slope;
    }
    store(d_input.at(at.row, at.col), dx, at.count);
    if (out.data) store(out.at(at.row, at.col), y, at.count);
    fit.add(dx);
    fit.finish_block();
}

extern "C" __global__ void glu(Matrix<T> gate_up, Matrix<T> out, Index rows, Index cols, float* scale) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto gate = load(gate_up.at(at.row, at.col), at.count);
    const auto up = load(gate_up.at(at.row, cols + at.col), at.count);
    float product[8];
    EACH(i, 8) product[i] = Gated(gate[i], up[i]).output();
    store(out.at(at.row, at.col), product, at.count);
    fit.add(product);
    fit.finish_block();
}

extern "C" __global__ void glu_backward(
    Matrix<T> gate_up, Matrix<T> d_out, Matrix<T> out, Index rows, Index cols, float* scale) {
    await_previous_kernel();
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto gate = load(gate_up.at(at.row, at.col), at.count);
    const auto up = load(gate_up.at(at.row, cols + at.col), at.count);
    const auto d = load(d_out.at(at.row, at.col), at.count);
    float d_gate[8], d_up[8], product[8];
    EACH(i, 8) {
        const Gated unit(gate[i], up[i]);
        d_gate[i] = unit.d_gate(d[i]);
        d_up[i] = unit.d_up(d[i]);
        product[i] = unit.output();
    }
    store(gate_up.at(at.row, at.col), d_gate, at.count);
    store(gate_up.at(at.row, cols + at.col), d_up, at.count);
    if (out.data) store(out.at(at.row, at.col), product, at.count);
    fit.add(d_gate), fit.add(d_up);
    fit.finish_block();
}
