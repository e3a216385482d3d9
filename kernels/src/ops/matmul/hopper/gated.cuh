// The epilogues on either side of a gated unit, such as SwiGLU.

// gate_up = a · b, and out = the gated unit of that. The first two panels of a tile are gates, and the others their ups.
struct Glu : Epilogue16 {
    using Epilogue16::Epilogue16;
    static constexpr int SLICES = 8, COLUMNS = 128;

    DEVICE void activate(int panel, int first_pair) {
        EACH(i, 8) {
            u32* gate = pairs + 16 * panel + first_pair + i;
            float out[2];
            EACH(j, 2) out[j] = Gated(Words<T>::get(gate, j), Words<T>::get(gate + 32, j)).output();
            if (FP8) EACH(j, 2) fit.add(out[j]);
            *gate = Words<T>::make(out, 0);
        }
    }

    DEVICE void run_slice(int index) {
        const int panel = index / 4, part = index % 4;
        if (part >= 2) activate(panel, 8 * (part - 2));
        if (part == 2) return;
        tma_store_wait<0>();
        write(0, part == 1 ? panel + 2 : panel);
        tma_store(0, part == 0 ? params.gate : part == 1 ? params.up : params.out, 64 * panel);
    }
};

// The accumulators are the gradient of the unit's output. gate_up becomes its own gradient, and `out` gets that output,
// unless the operands are FP8: such a layer keeps its input.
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
        EACH(i, 4) {
            float d_gate[2], d_up[2], out[2];
            EACH(j, 2) {
                const Gated unit(Words<T>::get(gate + i, j), Words<T>::get(up + i, j));
                const float d_out = Words<T>::get(d + i, j);
                d_gate[j] = unit.d_gate(d_out), d_up[j] = unit.d_up(d_out), out[j] = unit.output();
                if (FP8) fit.add(d_gate[j]), fit.add(d_up[j]);
            }
            gate[i] = Words<T>::make(d_gate, 0), up[i] = Words<T>::make(d_up, 0), d[i] = Words<T>::make(out, 0);
        }
        store_matrices(matrices(0, step), gate);
        store_matrices(matrices(1, step), up);
    }

    DEVICE void run_slice(int index) {
        if (index == 0) {
            tma_store_wait<0>();
            if (elect_one()) load_gates_and_ups();
        } else if (index == 1) {
            mbarrier_wait(warp_barrier(warp), parity);
            parity ^= 1;
            EACH(step, 2) differentiate(step);
        } else if (index == 2) {
            EACH(step, 2) differentiate(2 + step);
            EACH(i, 2) tma_store(i, gate_or_up(i), 0);
        } else {
            if (!FP8) {
                tma_store_wait<1>();
                write(0, 0);
                tma_store(0, params.out, 0);
            }
            next_panel();
        }
    }
};
