// Which elements dropout keeps. mask.rs is the same for the CPU.
//
// Attention needs a bit for every score, and Philox would cost more than the softmax. So the thorough mixing is done
// once for each row, and picks a multiply-add-shift hash (Dietzfelbinger), under which any two columns are independent:
//
//   hash = scramble(column) · multiplier + offset   (mod 2³²),   kept if hash ≥ p · 2³²
//
// Without `scramble`, a row's hashes would be evenly spaced, and its mask a regular pattern.

// Mirrors `DropoutParams` in mask.rs.
struct DropoutParams {
    u64 site;
    u32 threshold;
    float scale;
    u64 first_column;
};

// A column times this is its `stepped` form, in which a neighbour costs one addition.
constexpr u32 COLUMN_STEP = 0x2c1b3c6d;

DEVICE u32 stepped(const DropoutParams& dropout, u32 column) { return (column + (u32)dropout.first_column) * COLUMN_STEP; }

struct RowSeed {
    u32 multiplier, offset;

    DEVICE static RowSeed of(const DropoutParams& dropout, const u32* keys, i64 row) {
        u64 key = keys[2 * row] | (u64)keys[2 * row + 1] << 32;
        u64 bits = (key ^ dropout.site) + 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        bits ^= bits >> 31;
        return {(u32)bits, (u32)(bits >> 32)};
    }

    DEVICE bool keeps(const DropoutParams& dropout, u32 stepped_column) const {
        return (stepped_column ^ 0x55555555) * multiplier + offset >= dropout.threshold;
    }

    // What an element is multiplied by.
    DEVICE float factor(const DropoutParams& dropout, u32 column) const {
        return keeps(dropout, stepped(dropout, column)) ? dropout.scale : 0.0f;
    }
};

// The column of an attention probability in its query's row. Heads lie far apart on the circle of 2³² columns.
DEVICE u32 attention_column(u32 head, u32 query, u32 key) { return head * 0x9e3779b9 + query - key; }
