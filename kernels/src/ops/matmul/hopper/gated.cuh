// The epilogues on either side of a gated unit, such as SwiGLU. With FP8 operands, they store what the next matmuls
// take as fragments: see Note [Quantizing in the epilogue].

// `offset` is from the warp's first column, and a fragment stands for `WIDTH` columns of the unit's output.
template <int WIDTH>
DEVICE void store_fragment(EpilogueBase& from, int offset, const float (&values)[16]) {
    const int per_row = (from.params.width + WIDTH - 1) / WIDTH, across = (from.coord.col + offset) / WIDTH;
    if (across < per_row) from.fit.add(from.params.fragments[(Index)(from.coord.row / 16) * per_row + across].store(values));
}

// gate_up = a · b, and out = the gated unit of that. The first two panels of a tile are gates, and the others their ups.
struct Glu : Epilogue16 {
    using Epilogue16::Epilogue16;
    static constexpr int SLICES = 8, COLUMNS = 128;
    // An expert's rows each get a scale, which takes all of their columns.
    static constexpr bool QUANTIZES = FP8 && !GROUPED;

    DEVICE void activate(int panel, int half) {
        u32* gate = pairs + 16 * panel + 8 * half;
        float out[16];
        EACH(i, 16) out[i] = Gated(Words<T>::get(gate, i), Words<T>::get(gate + 32, i)).output();
        if (QUANTIZES) store_fragment<32>(*this, 64 * panel + 32 * half, out);
        else EACH(i, 8) gate[i] = Words<T>::make(out, i);
    }

    DEVICE void run_slice(int index) {
        const int panel = index / 4, part = index % 4;
        if (part >= 2) activate(panel, part - 2);
        if (part == 2 || QUANTIZES && part == 3) return;
        tma_store_wait<0>();
        write(0, part == 1 ? panel + 2 : panel);
        tma_store(0, part == 0 ? params.gate : part == 1 ? params.up : params.out, 64 * panel);
    }
};

// The accumulators are the gradient of the unit's output. gate_up becomes its own gradient, and `out` gets that output.
// In FP8, where a layer keeps its input, only that gradient's fragments are stored.
// A round takes one panel.
struct GluBackward : Epilogue16 {
    using Epilogue16::Epilogue16;
    static constexpr int ROUNDS = PANELS, SLICES = 4, COLUMNS = 64 * PANELS;
    u32 parity = 0;

    DEVICE const TensorMap& gate_or_up(int index) const { return index == 0 ? params.gate : params.up; }

    // Also brings the next panel's into the L2 cache.
    DEVICE void load_gates_and_ups() const {
        mbarrier_expect_tx(warp_barrier(warp), 2 * PIECE_BYTES);
        EACH(i, 2) tma_load_panel(buffer(i), warp_barrier(warp), gate_or_up(i), coord.row, coord.col);
        if ((coord.col + 64) % COLUMNS == 0) return;
        EACH(i, 2) {
            asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&gate_or_up(i)),
                         "r"(coord.col + 64), "r"(coord.row)
                         : "memory");
        }
    }

    DEVICE void differentiate(int step) {
        u32 gate[4], up[4], *d = pairs + 4 * step;
        load_matrices(gate, matrices(0, step));
        load_matrices(up, matrices(1, step));
        // Eight of gates, and then eight of ups.
        float gradients[16], out[8];
        EACH(i, 8) {
            const Gated unit(Words<T>::get(gate, i), Words<T>::get(up, i));
            const float d_out = Words<T>::get(d, i);
            gradients[i] = unit.d_gate(d_out), gradients[8 + i] = unit.d_up(d_out), out[i] = unit.output();
        }
        if (FP8) return store_fragment<16>(*this, 16 * step, gradients);
        EACH(i, 4) {
            gate[i] = Words<T>::make(gradients, i), up[i] = Words<T>::make(gradients, 4 + i), d[i] = Words<T>::make(out, i);
        }
        store_matrices(matrices(0, step), gate);
        store_matrices(matrices(1, step), up);
    }

    DEVICE bool is_first_panel() const { return coord.col % COLUMNS == 0; }

    DEVICE void run_slice(int index) {
        if (index == 0) {
            tma_store_wait<0>();
            if ((!FP8 || is_first_panel()) && elect_one()) load_gates_and_ups();
        } else if (index == 1) {
            mbarrier_wait(warp_barrier(warp), parity);
            parity ^= 1;
            EACH(step, 2) differentiate(step);
        } else if (index == 2) {
            EACH(step, 2) differentiate(2 + step);
            if (FP8) {
                // The buffers are free already, and FP8's k-tiles leave half the time for a load.
                next_panel();
                __syncwarp();
                if (!is_first_panel() && elect_one()) load_gates_and_ups();
            } else {
                EACH(i, 2) tma_store(i, gate_or_up(i), 0);
            }
        } else if (!FP8) {
            tma_store_wait<1>();
            write(0, 0);
            tma_store(0, params.out, 0);
            next_panel();
        }
    }
};
