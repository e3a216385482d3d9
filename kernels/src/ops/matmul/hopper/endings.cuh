// What becomes of a warp's sums.
//
// An ending `hold`s them in spare registers, so that the next tile can start at once. It then does its work in `TURNS`
// small turns between that tile's steps, while the tensor cores are busy.

// A warp's way to and from global memory: two buffers, each for a piece of 16 rows and 128 bytes.
struct Staging {
    const Product& product;
    const int warp = uniform(threadIdx.x / 32) - 4;
    Corner corner;
    // Only with FP8 operands. What lies beyond the matrices comes out as zeros.
    Fit<T> fit;

    DEVICE Staging(const Product& product) : product(product), fit(FP8 ? product.fitted : nullptr, false) {}

    DEVICE void finish() const {
        fit.finish_warp();
        await_sent<0>();
    }


    DEVICE u32 buffer(int index) const {
        return shared_address(shared_bytes) + STAGING + (2 * warp + index) * PIECE_BYTES;
    }

    // This lane's row in a buffer, for 16 columns of 16 bits.
    DEVICE u32 matrices(int index, int step) const {
        const int lane = threadIdx.x % 32;
        return buffer(index) + lane % 16 * 128 + ((2 * step + lane / 16) ^ (lane % 8)) * 16;
    }

    // Waits until at most `PENDING` of the pieces that were sent are still in their buffers.
    template <int PENDING>
    DEVICE static void await_sent() {
        asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
        __syncwarp();
    }

    // Stores a buffer or adds it, `offset` columns from the corner, if it is `wanted`.
    template <bool ADD = false>
    DEVICE void send(int index, const TensorMap& map, int offset, bool wanted = true) const {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (wanted && elect()) {
#define FROM_BUFFER \
    " [%0, {%2, %3}], [%1];" ::"l"(&map), "r"(buffer(index)), "r"(corner.col + offset), "r"(corner.row) : "memory"
            if (ADD) asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group" FROM_BUFFER);
            else asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group" FROM_BUFFER);
        }
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }

    // Brings a piece into the L2 cache.
    DEVICE void prefetch(const TensorMap& map, int row, int col) const {
        asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map), "r"(col), "r"(row)
                     : "memory");
    }
};

// The sums, rounded to `T` in pairs.
struct Rounded : Staging {
    using Staging::Staging;
    u32 pairs[SUMS / 2];

    DEVICE void hold(const float (&sums)[SUMS], float scale) {
        EACH(i, SUMS / 2) {
            const float pair[2] = {sums[2 * i] * scale, sums[2 * i + 1] * scale};
            pairs[i] = Words<T>::make(pair, 0);
        }
    }

    DEVICE void write(int index, int panel) const {
        EACH(step, 4) store_matrices(matrices(index, step), pairs + 16 * panel + 4 * step);
    }
};

// out = a · b, in `T`.
struct Narrow : Rounded {
    using Rounded::Rounded;
    static constexpr int TURNS = PANELS, COLUMNS = 64 * PANELS;

    DEVICE void turn(int panel) {
        await_sent<0>();
        write(0, panel);
        send(0, product.out, 64 * panel);
    }
};

// out = a · b or out += a · b, in fp32. The L2 cache adds, so the old values never come here.
template <bool ADD>
struct Wide : Staging {
    using Staging::Staging;
    // The buffers take the first two pieces at once, and registers the others.
    static constexpr int TURNS = SUMS / 16 - 2, COLUMNS = 64 * PANELS;
    float rest[16 * TURNS];

    DEVICE void pass_on(int piece, const float* values) const {
        const int row = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
        EACH(pair, 8) {
            const u32 chunk = (pair / 2 * 2 + quad / 2) ^ row;
            const u32 address = buffer(piece % 2) + (row + pair % 2 * 8) * 128 + chunk * 16 + quad % 2 * 8;
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(values[2 * pair]),
                         "f"(values[2 * pair + 1])
                         : "memory");
        }
        send<ADD>(piece % 2, product.out, 32 * piece);
    }

    // There is no scale, since FP8 never ends here.
    DEVICE void hold(const float (&sums)[SUMS], float) {
        await_sent<0>();
        EACH(piece, 2) pass_on(piece, sums + 16 * piece);
        EACH(i, 16 * TURNS) asm volatile("mov.f32 %0, %1;" : "=f"(rest[i]) : "f"(sums[32 + i]));
    }

    DEVICE void turn(int index) {
        await_sent<1>();
        pass_on(2 + index, rest + 16 * index);
    }
};

// gate_up = a · b, and out = SwiGLU of that. The first two panels of a tile are gates, and the others their ups.
struct Swiglu : Rounded {
    using Rounded::Rounded;
    static constexpr int TURNS = 8, COLUMNS = 128;

    DEVICE void activate(int panel, int first_pair) {
        EACH(i, 8) {
            u32* gate = pairs + 16 * panel + first_pair + i;
            float out[2];
            EACH(j, 2) out[j] = Gated(Words<T>::get(gate, j), Words<T>::get(gate + 32, j)).output();
            if (FP8) EACH(j, 2) fit.add(out[j]);
            *gate = Words<T>::make(out, 0);
        }
    }

    DEVICE void turn(int index) {
        const int panel = index / 4, part = index % 4;
        if (part >= 2) activate(panel, 8 * (part - 2));
        if (part == 2) return;
        await_sent<0>();
        write(0, part == 1 ? panel + 2 : panel);
        const int offset = 64 * panel + (part == 1 ? product.width : 0);
        send(0, part == 3 ? product.out : product.gate_up, offset, corner.col + 64 * panel < product.width);
    }
};

// The sums are the gradient of SwiGLU's output. gate_up becomes its own gradient, and `out` gets that output,
// unless the operands are FP8: such a layer keeps its input.
struct SwigluBackward : Rounded {
    using Rounded::Rounded;
    static constexpr int TURNS = 4 * PANELS, COLUMNS = 64 * PANELS;
    u32 parity = 0;

    DEVICE u32 barrier() const { return warp_barrier(warp); }

    DEVICE void fetch(int col) const {
        expect_bytes(barrier(), 2 * PIECE_BYTES);
        EACH(i, 2) fetch_panel(buffer(i), barrier(), product.gate_up, corner.row, col + i * product.width);
        if (col + 64 == corner.col + COLUMNS) return;
        EACH(i, 2) prefetch(product.gate_up, corner.row, col + 64 + i * product.width);
    }

    DEVICE void differentiate(int panel, int step) {
        u32 gate[4], up[4], *d = pairs + 16 * panel + 4 * step;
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

    DEVICE void turn(int index) {
        const int panel = index / 4, part = index % 4;
        if (corner.col + 64 * panel >= product.width) return;
        if (part == 0) {
            await_sent<0>();
            if (elect()) fetch(corner.col + 64 * panel);
        } else if (part == 1) {
            await_phase(barrier(), parity);
            parity ^= 1;
            EACH(step, 2) differentiate(panel, step);
        } else if (part == 2) {
            EACH(step, 2) differentiate(panel, 2 + step);
            EACH(i, 2) send(i, product.gate_up, 64 * panel + i * product.width);
        } else if (!FP8) {
            await_sent<1>();
            write(0, panel);
            send(0, product.out, 64 * panel);
        }
    }
};
