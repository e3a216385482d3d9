// The same as in mod.rs.
constexpr int HEADS = 4;

// A thread turns eight pairs in each of HEADS heads, so that it reads their angles once.
extern "C" __global__ void rope(
    Matrix<T> x, Angles angles, Index tokens, Index heads, Index head_dim, Index half, float direction, float* scale) {
    await_previous_kernel();
    const Index teams = (heads + HEADS - 1) / HEADS;
    const ThreadCoord<> at(tokens * teams, half, block_from_end());
    Fit<T> fit(scale);
    const Index token = at.row / teams, first_head = (at.row - token * teams) * HEADS;
    T* first = x.at(token, first_head * head_dim + at.col);
    Pack<T> a[HEADS], b[HEADS];
    EACH(h, HEADS) if (first_head + h < heads) {
        a[h] = load(first + h * head_dim, at.count);
        b[h] = load(first + h * head_dim + half, at.count);
    }
    const auto [cos, sin] = angles.of(token, at.col, half, at.count, direction);
    EACH(h, HEADS) if (first_head + h < heads) {
        float new_a[8], new_b[8];
        EACH(i, 8) {
            new_a[i] = fmaf(a[h][i], cos[i], -b[h][i] * sin[i]);
            new_b[i] = fmaf(b[h][i], cos[i], a[h][i] * sin[i]);
        }
        store(first + h * head_dim, new_a, at.count);
        store(first + h * head_dim + half, new_b, at.count);
        fit.add(new_a, at.count), fit.add(new_b, at.count);
    }
    // The elements that do not turn belong to the tensor too, so its FP8 scale must fit them.
    if (scale && at.count && 2 * half < head_dim) EACH(h, HEADS) if (first_head + h < heads) {
        for (Index col = 2 * half + at.col; col < head_dim; col += (half + 7) / 8 * 8) {
            const int count = inside(col, head_dim);
            const auto kept = load(x.at(token, (first_head + h) * head_dim + col), count);
            float values[8];
            EACH(i, 8) values[i] = kept[i];
            fit.add(values, count);
        }
    }
    fit.finish_block();
}
