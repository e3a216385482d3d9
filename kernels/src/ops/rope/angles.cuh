// RoPE's table, which the norms read too.

// Of eight neighbouring pairs.
struct CosSin {
    Pack<float> cos;
    float sin[8];
};

// Mirrors `Angles` in mod.rs.
struct Angles {
    Matrix<float> table;
    const u32* positions;
    Index table_rows, seq_len;

    // `count` of them, from `pair` on, in a table of `half` pairs. `direction` is 1 forward and -1 backward.
    DEVICE CosSin of(Index token, Index pair, Index half, int count, float direction) const {
        const Index position = positions && count ? positions[token] : (u32)token % (u32)seq_len;
        const bool known = position < table_rows;
        CosSin turn = {load(table.at(position, pair), known ? count : 0)};
        const auto sin = load(table.at(position, half + pair), known ? count : 0);
        EACH(i, 8) turn.sin[i] = sin[i] * (known ? direction : not_a_number());
        return turn;
    }
};
