// The epilogues: what becomes of a warp's accumulators.
//
// `take_accumulators` moves them to spare registers, so that the next tile's mainloop can start at once. The epilogue
// then runs in small parts between that mainloop's k-tiles, while the tensor cores are busy: `ROUNDS` times `SLICES`.
// Slices are unrolled, so that they can name registers. Rounds are not, which keeps a long epilogue quick to compile.

// A warp's way to and from global memory: two buffers, each for a piece of 16 rows and 128 bytes.
struct EpilogueBase {
    static constexpr int ROUNDS = 1;
    const Params& params;
    const int warp = uniform(threadIdx.x / 32) - 4;
    TileCoord coord;
    // Of the fragments. What lies beyond the matrices comes out as zeros.
    Fit<float> fit;

    DEVICE EpilogueBase(const Params& params) : params(params), fit(FP8 ? params.fitted : nullptr, false) {}

    DEVICE void finish() const {
        fit.finish_warp();
        tma_store_wait<0>();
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
    DEVICE static void tma_store_wait() {
        asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
        __syncwarp();
    }

    // Stores a buffer or adds it, `offset` columns from `coord`.
    template <bool ADD = false>
    DEVICE void tma_store(int index, const TensorMap& map, int offset) const {
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        __syncwarp();
        if (elect_one()) {
#define FROM_BUFFER \
    " [%0, {%2, %3}], [%1];" ::"l"(&map), "r"(buffer(index)), "r"(coord.col + offset), "r"(coord.row) : "memory"
            if (ADD) asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group" FROM_BUFFER);
            else asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group" FROM_BUFFER);
        }
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
};

// The accumulators, rounded to `T` in pairs.
struct Epilogue16 : EpilogueBase {
    using EpilogueBase::EpilogueBase;
    u32 pairs[ACCUMULATORS / 2];

    DEVICE void take_accumulators(const float (&acc)[ACCUMULATORS], float2 row_scales) {
        EACH(i, ACCUMULATORS / 2) {
            const float scale = i % 2 ? row_scales.y : row_scales.x;
            const float pair[2] = {acc[2 * i] * scale, acc[2 * i + 1] * scale};
            pairs[i] = Words<T>::make(pair, 0);
        }
    }

    // For an epilogue that works on the first panel's registers in every round.
    DEVICE void next_panel() {
        EACH(i, ACCUMULATORS / 2 - 16) pairs[i] = pairs[i + 16];
        coord.col += 64;
    }

    DEVICE void write(int index, int panel) const {
        EACH(step, 4) store_matrices(matrices(index, step), pairs + 16 * panel + 4 * step);
    }
};

// out = a · b, in `T`.
struct Store16 : Epilogue16 {
    using Epilogue16::Epilogue16;
    static constexpr int SLICES = PANELS, COLUMNS = 64 * PANELS;

    DEVICE void run_slice(int panel) {
        tma_store_wait<0>();
        write(0, panel);
        tma_store(0, params.out, 64 * panel);
    }
};

// Sends fp32 pieces to `out`.
template <bool ADD>
struct ToOut {
    DEVICE void begin_tile(EpilogueBase&) {}

    DEVICE void send(const EpilogueBase& from, int index, int offset) const {
        from.tma_store<ADD>(index, from.params.out, offset);
    }
};

#if SEGMENTS
// Adds them to the segment that holds the warp's rows, which may lie in another GPU's memory.
struct ToSegments {
    int segment;

    DEVICE void begin_tile(EpilogueBase& from) {
        segment = 0;
        EACH(i, SEGMENTS - 1) segment += from.coord.row >= from.params.first_rows[i + 1];
        from.coord.row -= from.params.first_rows[segment];
    }

    DEVICE void send(const EpilogueBase& from, int index, int offset) const {
        const Seam& seam = from.params.seams[segment];
        if (seam.len == 0) from.tma_store<true>(index, from.params.segments[segment], offset);
        else add_to_seam(from, seam, from.buffer(index), from.coord.col + offset);
    }

    // Without TMA: each lane adds one column. The loop stays rolled, since the accumulators leave few registers.
    DEVICE static void add_to_seam(const EpilogueBase& from, const Seam& seam, u32 buffer, int first_col) {
        const int lane = threadIdx.x % 32, width = from.params.width;
        __syncwarp();
#pragma unroll 1
        for (int row = 0; row < 16; row++) {
            const int at = (from.coord.row + row) * width + first_col + lane;
            float value;
            const u32 address = buffer + row * 128 + (lane / 4 ^ row % 8) * 16 + lane % 4 * 4;
            asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address) : "memory");
            const float* to = at < seam.top_len ? seam.top + at : seam.bottom + (at - seam.top_len);
            if (first_col + lane < width && at < seam.len) {
                asm volatile("red.relaxed.sys.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
            }
        }
        // An empty group, so that `tma_store_wait` counts one for each piece.
        asm volatile("cp.async.bulk.commit_group;" ::: "memory");
    }
};
#endif

// Stores or adds a · b in fp32. The L2 cache adds, so the old values never come here.
template <class Target>
struct StoreF32 : EpilogueBase {
    using EpilogueBase::EpilogueBase;
    Target target;
    // The buffers take the first two pieces at once, and registers the others.
    static constexpr int SLICES = ACCUMULATORS / 16 - 2, COLUMNS = 64 * PANELS;
    float rest[16 * SLICES];

    DEVICE void store_piece(int piece, const float* values) const {
        const int row = threadIdx.x % 32 / 4, quad = threadIdx.x % 4;
        EACH(pair, 8) {
            const u32 chunk = (pair / 2 * 2 + quad / 2) ^ row;
            const u32 address = buffer(piece % 2) + (row + pair % 2 * 8) * 128 + chunk * 16 + quad % 2 * 8;
            asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(values[2 * pair]),
                         "f"(values[2 * pair + 1])
                         : "memory");
        }
        target.send(*this, piece % 2, 32 * piece);
    }

    // There is no scale, since FP8 never uses this epilogue.
    DEVICE void take_accumulators(const float (&acc)[ACCUMULATORS], float2) {
        target.begin_tile(*this);
        tma_store_wait<0>();
        EACH(piece, 2) store_piece(piece, acc + 16 * piece);
        EACH(i, 16 * SLICES) asm volatile("mov.f32 %0, %1;" : "=f"(rest[i]) : "f"(acc[32 + i]));
    }

    DEVICE void run_slice(int index) {
        tma_store_wait<1>();
        store_piece(2 + index, rest + 16 * index);
    }
};
