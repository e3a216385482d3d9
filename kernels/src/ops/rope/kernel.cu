// A thread turns eight pairs of one head. `direction` is 1 forward and -1 backward.
extern "C" __global__ void rope(Matrix<T> x, Matrix<float> table, const unsigned* positions, Index table_rows,
                                Index seq_len, Index tokens, Index heads, Index half, float direction) {
    const Spot<> at(tokens * heads, half);
    if (at.count == 0) return;
    const Index token = at.row / heads, position = positions ? positions[token] : token % seq_len;
    const bool known = position < table_rows;
    T* first = x.at(token, (at.row - token * heads) * 2 * half + at.col);
    const auto a = load(first, at.count), b = load(first + half, at.count);
    const auto cos = load(table.at(position, at.col), known ? at.count : 0);
    const auto sin = load(table.at(position, half + at.col), known ? at.count : 0);
    if (!known) direction = not_a_number();
    float new_a[8], new_b[8];
    EACH(i, 8) {
        new_a[i] = a[i] * cos[i] - b[i] * (sin[i] * direction);
        new_b[i] = b[i] * cos[i] + a[i] * (sin[i] * direction);
    }
    store(first, new_a, at.count);
    store(first + half, new_b, at.count);
}
