// tanh-GELU is x·sigmoid(LINEAR·x + CUBIC·x³).
constexpr float LINEAR = 1.5957691f, CUBIC = 0.071354816f;

DEVICE float gelu_gate(float x) { return sigmoid(x * fmaf(CUBIC * x, x, LINEAR)); }

// The derivative of y = x·open, where `open` is the gate of x.
DEVICE float gelu_slope(float x, float open, float y) {
    return fmaf(y * (1.0f - open), fmaf(3.0f * CUBIC * x, x, LINEAR), open);
}

// One element of GeGLU, as `Gated` is one of SwiGLU.
struct GeluGated {
    float gate, up, open, activated;

    DEVICE GeluGated(float gate, float up) : gate(gate), up(up), open(gelu_gate(gate)), activated(gate * open) {}
    DEVICE float output() const { return activated * up; }
    DEVICE float d_gate(float d) const { return d * up * gelu_slope(gate, open, activated); }
    DEVICE float d_up(float d) const { return d * activated; }
};

template <class Glu> DEVICE void glu(Matrix<T> gate_up, Matrix<T> out, Index rows, Index cols, float* scale) {
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto gate = load(gate_up.at(at.row, at.col), at.count), up = load(gate_up.at(at.row, cols + at.col), at.count);
    float product[8];
    EACH(i, 8) product[i] = Glu(gate[i], up[i]).output();
    store(out.at(at.row, at.col), product, at.count);
    fit.add(product);
    fit.finish_block();
}

template <class Glu> DEVICE void glu_backward(
    Matrix<T> gate_up, Matrix<T> d_out, Matrix<T> out, Index rows, Index cols, float* scale) {
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto gate = load(gate_up.at(at.row, at.col), at.count), up = load(gate_up.at(at.row, cols + at.col), at.count);
    const auto d = load(d_out.at(at.row, at.col), at.count);
    float d_gate[8], d_up[8], product[8];
    EACH(i, 8) {
        const Glu unit(gate[i], up[i]);
        d_gate[i] = unit.d_gate(d[i]), d_up[i] = unit.d_up(d[i]), product[i] = unit.output();
    }
    store(gate_up.at(at.row, at.col), d_gate, at.count);
    store(gate_up.at(at.row, cols + at.col), d_up, at.count);
    if (out.data) store(out.at(at.row, at.col), product, at.count);
    fit.add(d_gate), fit.add(d_up);
    fit.finish_block();
}

extern "C" __global__ void swiglu(Matrix<T> gate_up, Matrix<T> out, Index rows, Index cols, float* scale) {
    glu<Gated>(gate_up, out, rows, cols, scale);
}

extern "C" __global__ void swiglu_backward(
    Matrix<T> gate_up, Matrix<T> d_out, Matrix<T> out, Index rows, Index cols, float* scale) {
    glu_backward<Gated>(gate_up, d_out, out, rows, cols, scale);
}

extern "C" __global__ void geglu(Matrix<T> gate_up, Matrix<T> out, Index rows, Index cols, float* scale) {
    glu<GeluGated>(gate_up, out, rows, cols, scale);
}

extern "C" __global__ void geglu_backward(
    Matrix<T> gate_up, Matrix<T> d_out, Matrix<T> out, Index rows, Index cols, float* scale) {
    glu_backward<GeluGated>(gate_up, d_out, out, rows, cols, scale);
}

extern "C" __global__ void gelu(Matrix<T> input, Matrix<T> out, Index rows, Index cols, float* scale) {
    const ThreadCoord<> at(rows, cols);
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
    const ThreadCoord<> at(rows, cols);
    Fit<T> fit(scale);
    const auto x = load(input.at(at.row, at.col), at.count), d = load(d_out.at(at.row, at.col), at.count);
    float dx[8], y[8];
    EACH(i, 8) {
        const float s = gelu_gate(x[i]);
        y[i] = x[i] * s;
        dx[i] = d[i] * gelu_slope(x[i], s, y[i]);
    }
    store(input.at(at.row, at.col), dx, at.count);
    if (out.data) store(out.at(at.row, at.col), y, at.count);
    fit.add(dx);
    fit.finish_block();
}
