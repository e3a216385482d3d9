// Every rounding is spelt out, so an element gets the same bits wherever a shard's cut puts it in a pack. `T` is the
// type of the compute weights, and `U` that of the state.

// As in rounding.rs.
struct Rounding {
    u64 key, first;

    DEVICE static u32 scramble(u32 bits) {
        bits = (bits ^ bits >> 16) * 0x7feb352d;
        bits = (bits ^ bits >> 15) * 0x846ca68b;
        return bits ^ bits >> 16;
    }

    // The `state`th of an element's states takes that half of its noise.
    DEVICE void store(U* to, const ThreadCoord<4>& at, const float (&exact)[4], int state) const {
        float rounded[4];
        EACH(i, 4) {
            const u64 index = first + at.col + i;
            const u32 noise = scramble(scramble((u32)index + (u32)key) ^ ((u32)(index >> 32) + (u32)(key >> 32)));
            const u32 bits = __float_as_uint(exact[i]) + (noise >> 16 * state & 0xffff);
            rounded[i] = sizeof(U) == 4 || exact[i] != exact[i] ? exact[i] : __uint_as_float(bits & 0xffff0000);
        }
        ::store(to + at.col, rounded, at.count);
    }
};

struct AdamW {
    float grad_scale, decay, one_minus_beta1, beta2, one_minus_beta2, inverse_root_correction2, eps, step_size;
};

extern "C" __global__ void adamw(
    const float* grad, float* weights, U* m, U* v, T* compute, Index len, AdamW c, Rounding rounding) {
    await_previous_kernel();
    const ThreadCoord<4> at(1, len);
    const auto g = load<4>(grad + at.col, at.count), old = load<4>(weights + at.col, at.count);
    const auto old_m = load<4>(m + at.col, at.count), old_v = load<4>(v + at.col, at.count);
    float new_m[4], new_v[4], updated[4];
    EACH(i, 4) {
        const float scaled = __fmul_rn(g[i], c.grad_scale);
        new_m[i] = fmaf(__fsub_rn(scaled, old_m[i]), c.one_minus_beta1, old_m[i]);
        new_v[i] = fmaf(__fmul_rn(c.one_minus_beta2, scaled), scaled, __fmul_rn(c.beta2, old_v[i]));
        const float denominator = fmaf(__fsqrt_rn(new_v[i]), c.inverse_root_correction2, c.eps);
        updated[i] = fmaf(-c.step_size, __fdiv_rn(new_m[i], denominator), __fmul_rn(old[i], c.decay));
    }
    rounding.store(m, at, new_m, 0);
    rounding.store(v, at, new_v, 1);
    store(weights + at.col, updated, at.count);
    if (compute) store(compute + at.col, updated, at.count);
}

struct Sgd {
    float grad_scale, weight_decay, momentum, lr;
};

extern "C" __global__ void sgd(
    const float* grad, float* weights, U* velocity, T* compute, Index len, Sgd c, Rounding rounding) {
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
    if (velocity) rounding.store(velocity, at, direction, 0);
    store(weights + at.col, updated, at.count);
    if (compute) store(compute + at.col, updated, at.count);
}

struct Momentum {
    float grad_scale, one_minus_momentum, ahead;
};

extern "C" __global__ void momentum(const float* grad, U* average, T* direction, Index len, Momentum c, Rounding rounding) {
    await_previous_kernel();
    const ThreadCoord<4> at(1, len);
    const auto g = load<4>(grad + at.col, at.count);
    const auto old = load<4>(average + at.col, at.count);
    float new_average[4], looked_ahead[4];
    EACH(i, 4) {
        const float scaled = __fmul_rn(g[i], c.grad_scale);
        new_average[i] = fmaf(__fsub_rn(scaled, old[i]), c.one_minus_momentum, old[i]);
        looked_ahead[i] = fmaf(__fsub_rn(scaled, new_average[i]), c.ahead, new_average[i]);
    }
    rounding.store(average, at, new_average, 0);
    store(direction + at.col, looked_ahead, at.count);
}

extern "C" __global__ void descend(const U* direction, float* weights, T* compute, Index len, float decay, float lr) {
    await_previous_kernel();
    const ThreadCoord<4> at(1, len);
    const auto step = load<4>(direction + at.col, at.count);
    const auto old = load<4>(weights + at.col, at.count);
    float updated[4];
    EACH(i, 4) updated[i] = fmaf(-lr, step[i], __fmul_rn(old[i], decay));
    store(weights + at.col, updated, at.count);
    if (compute) store(compute + at.col, updated, at.count);
}
