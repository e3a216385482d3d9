extern "C" __global__ void swiglu(Matrix<T> gate_up, Matrix<T> out, Index rows, Index cols, float* scale) {
    const Spot<> at(rows, cols);
    Fit<T> fit(scale);
    const auto gate = load(gate_up.at(at.row, at.col), at.count), up = load(gate_up.at(at.row, cols + at.col), at.count);
    float product[8];
    EACH(i, 8) product[i] = Gated(gate[i], up[i]).output();
    store(out.at(at.row, at.col), product, at.count);
    fit.add(product);
    fit.finish_block();
}

extern "C" __global__ void swiglu_backward(
    Matrix<T> gate_up, Matrix<T> d_out, Matrix<T> out, Index rows, Index cols, float* scale) {
    const Spot<> at(rows, cols);
    Fit<T> fit(scale);
    const auto gate = load(gate_up.at(at.row, at.col), at.count), up = load(gate_up.at(at.row, cols + at.col), at.count);
    const auto d = load(d_out.at(at.row, at.col), at.count);
    float d_gate[8], d_up[8], product[8];
    EACH(i, 8) {
        const Gated unit(gate[i], up[i]);
        d_gate[i] = unit.d_gate(d[i]), d_up[i] = unit.d_up(d[i]), product[i] = unit.output();
    }
    store(gate_up.at(at.row, at.col), d_gate, at.count);
    store(gate_up.at(at.row, cols + at.col), d_up, at.count);
    if (out.data) store(out.at(at.row, at.col), product, at.count);
    fit.add(d_gate), fit.add(d_up);
    fit.finish_block();
}

// tanh-GELU is x·sigmoid(LINEAR·x + CUBIC·x³).
constexpr float LINEAR = 1.5957691f, CUBIC = 0.071354816f;

DEVICE float gelu_gate(float x) { return sigmoid(x * fmaf(CUBIC * x, x, LINEAR)); }

extern "C" __global__ void gelu(Matrix<T> input, Matrix<T> out, Index rows, Index cols, float* scale) {
    const Spot<> at(rows, cols);
    Fit<T> fit(scale);
    const auto x = load(input.at(at.row, at.col), at.count);
    float y[8];
    EACH(i, 8) y[i] = x[i] * gelu_gate(x[i]);
    store(out.at(at.row, at.col), y, at.count);
    fit.add(y);
    fit.finish_block();
}

extern "C" __global__ void gelu_backward(
    Matrix<T> input, Matrix<T> d_out, Matrix<T> out, Index rows, Index cols, float* scale) {
    const Spot<> at(rows, cols);
    Fit<T> fit(scale);
    const auto x = load(input.at(at.row, at.col), at.count), d = load(d_out.at(at.row, at.col), at.count);
    float dx[8], y[8];
    EACH(i, 8) {
        const float s = gelu_gate(x[i]);
        y[i] = x[i] * s;
        dx[i] = d[i] * fmaf(y[i] * (1.0f - s), fmaf(3.0f * CUBIC * x[i], x[i], LINEAR), s);
    }
    store(input.at(at.row, at.col), dx, at.count);
    if (out.data) store(out.at(at.row, at.col), y, at.count);
    fit.add(dx);
    fit.finish_block();
}
