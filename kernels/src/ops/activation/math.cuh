// The arithmetic that these kernels share with the matmuls that apply a gated unit to their own results.

DEVICE float sigmoid(float x) {
    float y = 1.0f + exponential(-x);
    if constexpr (sizeof(T) == 4) return 1.0f / y;
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
    return y;
}

// The variants of `Activation`. The host defines KIND as one of these.
enum class Activation { Relu, Gelu, GeluTanh, Silu, Sigmoid, Tanh };

// The function's value at some x, and its derivative there. A forward pass leaves the slope to be optimised away.
struct Point {
    float y, slope;
};

DEVICE Point evaluate(float x) {
    constexpr Activation kind = Activation::KIND;
    if constexpr (kind == Activation::Relu) {
        // Unlike fmaxf, this keeps a NaN.
        return {x < 0.0f ? 0.0f : x, x > 0.0f ? 1.0f : 0.0f};
    } else if constexpr (kind == Activation::Gelu) {
        constexpr float FRAC_1_SQRT_2 = 0.70710678f, FRAC_1_SQRT_2PI = 0.39894228f;
        const float cdf = 0.5f * erfcf(-FRAC_1_SQRT_2 * x);
        return {x * cdf, fmaf(x * FRAC_1_SQRT_2PI, exponential(-0.5f * x * x), cdf)};
    } else if constexpr (kind == Activation::GeluTanh) {
        // x·sigmoid(LINEAR·x + CUBIC·x³) equals the usual form with tanh.
        constexpr float LINEAR = 1.5957691f, CUBIC = 0.071354816f;
        const float open = sigmoid(x * fmaf(CUBIC * x, x, LINEAR));
        const float y = x * open;
        return {y, fmaf(y * (1.0f - open), fmaf(3.0f * CUBIC * x, x, LINEAR), open)};
    } else if constexpr (kind == Activation::Silu) {
        const float open = sigmoid(x), y = x * open;
        return {y, fmaf(y, 1.0f - open, open)};
    } else if constexpr (kind == Activation::Sigmoid) {
        const float y = sigmoid(x);
        return {y, y * (1.0f - y)};
    } else {
        const float y = tanhf(x);
        return {y, fmaf(y, -y, 1.0f)};
    }
}

// One element of a gated unit, such as SwiGLU.
struct Gated {
    Point gate;
    float up;

    DEVICE Gated(float gate, float up) : gate(evaluate(gate)), up(up) {}
    DEVICE float output() const { return gate.y * up; }
    DEVICE float d_gate(float d) const { return d * up * gate.slope; }
    DEVICE float d_up(float d) const { return d * gate.y; }
};
