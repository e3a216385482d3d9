// Every rounding is spelt out, so an element gets the same bits wherever a shard's cut puts it in a pack.

struct AdamW {
    float grad_scale, decay, rest1, beta2, rest2, inverse_root_correction2, eps, step_size;
};

extern "C" __global__ void adamw(const float* grad, float* weights, float* m, float* v, T* compute, Index len, AdamW c) {
    await_previous_kernel();
    const ThreadCoord<4> at(1, len);
    const auto g = load<4>(grad + at.col, at.count), old = load<4>(weights + at.col, at.count);
    const auto old_m = load<4>(m + at.col, at.count), old_v = load<4>(v + at.col, at.count);
    float new_m[4], new_v[4], updated[4];
    EACH(i, 4) {
        const float scaled = __fmul_rn(g[i], c.grad_scale);
        new_m[i] = fmaf(__fsub_rn(scaled, old_m[i]), c.rest1, old_m[i]);
        new_v[i] = fmaf(__fmul_rn(c.rest2, scaled), scaled, __fmul_rn(c.beta2, old_v[i]));
        const float denominator = fmaf(__fsqrt_rn(new_v[i]), c.inverse_root_correction2, c.eps);
        updated[i] = fmaf(-c.step_size, __fdiv_rn(new_m[i], denominator), __fmul_rn(old[i], c.decay));
    }
    store(m + at.col, new_m, at.count);
    store(v + at.col, new_v, at.count);
    store(weights + at.col, updated, at.count);
    if (compute) store(compute + at.col, updated, at.count);
}

struct Sgd {
    float grad_scale, weight_decay, momentum, lr;
};

extern "C" __global__ void sgd(const float* grad, float* weights, float* velocity, T* compute, Index len, Sgd c) {
    await_previous_kernel();
    const ThreadCoord<4> at(1, len);
    const auto g = load<4>(grad + at.col, at.count), old = load<4>(weights + at.col, at.count);
    const auto old_velocity = load<4>(velocity + at.col, velocity ? at.count : 0);
    float direction[4], updated[4];
    EACH(i, 4) {
        direction[i] = fmaf(c.weight_decay, old[i], __fmul_rn(g[i], c.grad_scale));
        if (velocity) direction[i] = fmaf(c.momentum, old_velocity[i], direction[i]);
        updated[i] = fmaf(-c.lr, direction[i], old[i]);
    }
    if (velocity) store(velocity + at.col, direction, at.count);
    store(weights + at.col, updated, at.count);
    if (compute) store(compute + at.col, updated, at.count);
}
