// The epilogue of a head's logits. See Note [The loss in the epilogue].

#if EXPONENTIALS
// out = exp(a · b - the row's shift), and each row's sum over the tile. A thread holds parts of two rows.
struct Exponentials : Epilogue16 {
    using Epilogue16::Epilogue16;
    static constexpr int ROUNDS = PANELS, SLICES = 2, COLUMNS = 64 * PANELS;
    // With a logit no further above the shift, every sum and quotient stays far inside fp32's range.
    static constexpr float LARGEST_EXCESS = 40.0f;
    static constexpr u32 MINUS_INFINITIES = 0xff80ff80;
    float shift[2], sum[2];
    // The largest logits so far, as pairs.
    u32 top[2];

    DEVICE int row(int r) const { return coord.row + threadIdx.x % 32 / 4 + 8 * r; }

    DEVICE void take_accumulators(const float (&acc)[ACCUMULATORS], float2 scales) {
        Epilogue16::take_accumulators(acc, scales);
        const RowSums& to = params.row_sums;
        EACH(r, 2) {
            const int known = min(row(r), to.rows - 1);
            shift[r] = to.shifts[known];
            if (to.is_second_pass) shift[r] += to.excess[known];
            sum[r] = 0.0f;
            top[r] = MINUS_INFINITIES;
        }
    }

    DEVICE void hide_padding() {
        const int known = params.row_sums.vocab - coord.col - threadIdx.x % 4 * 2;
        EACH(i, 16) {
            if (i / 2 * 8 >= known) pairs[i] = MINUS_INFINITIES;
            else if (i / 2 * 8 + 1 >= known) pairs[i] = pairs[i] & 0xffff | MINUS_INFINITIES << 16;
        }
    }

    DEVICE void exponentiate(int i) {
        constexpr float LOG2_E = 1.442695041f;
        const int r = i % 2;
        asm("max.bf16x2 %0, %0, %1;" : "+r"(top[r]) : "r"(pairs[i]));
        float values[2];
        EACH(j, 2) {
            values[j] = fmaf(Words<T>::get(pairs + i, j), LOG2_E, -shift[r] * LOG2_E);
            asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(values[j]));
        }
        pairs[i] = Words<T>::make(values, 0);
        // What is stored is summed, so that a row's gradient adds up to zero.
        sum[r] += Words<T>::get(pairs + i, 0) + Words<T>::get(pairs + i, 1);
    }

    DEVICE void finish_rows() const {
        const RowSums& to = params.row_sums;
        EACH(r, 2) {
            const float total = lane_sum<4>(sum[r]);
            if (row(r) >= to.rows) continue;
            if (threadIdx.x % 4 == 0) to.sums[(Index)row(r) * to.stride + coord.col / COLUMNS] = total;
            const float excess = fmaxf(Words<T>::get(top + r, 0), Words<T>::get(top + r, 1)) - shift[r];
            if (excess > LARGEST_EXCESS && !to.is_second_pass) {
                // Of two positive numbers, the larger has the larger bits.
                atomicMax((u32*)to.excess + row(r), __float_as_uint(excess));
                *to.needs_second_pass = 1;
            }
        }
    }

    DEVICE void run_slice(int index) {
        if (index == 0 && coord.col + 64 > params.row_sums.vocab) hide_padding();
        EACH(i, 8) exponentiate(8 * index + i);
        if (index == 0) return;
        tma_store_wait<0>();
        write(0, 0);
        tma_store(0, params.out, 0);
        if ((coord.col + 64) % COLUMNS == 0) finish_rows();
        next_panel();
    }
};
#endif
