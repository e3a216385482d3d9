// The layout of the accumulator is described in mod.rs.
constexpr int BINS = 64;

struct Term {
    int word;
    long long amount;
    DEVICE explicit Term(float value) {
        const unsigned bits = __float_as_uint(value), stored = bits >> 23 & 255, exponent = max(stored, 1u);
        const int size = ((bits & 0x7fffff) | (stored ? 0x800000 : 0)) << exponent % 4;
        word = stored == 255 ? BINS : exponent / 4;
        amount = stored == 255 ? 1 : bits >> 31 ? -size : size;
    }
};

DEVICE void add_word(Index* acc, int word, long long amount) {
    if (amount != 0) atomicAdd(acc + word, (Index)amount);
}

// A warp sums one block of 128 values at a time. Each lane keeps two words of the accumulator in registers.
extern "C" __global__ void add_squares(const float* src, Index blocks, Index* acc) {
    await_previous_kernel();
    constexpr int AHEAD = 4;
    const int lane = threadIdx.x % 32;
    const Index warp = ((Index)blockIdx.x * blockDim.x + threadIdx.x) / 32, warps = (Index)gridDim.x * blockDim.x / 32;
    long long low = 0, high = 0, non_finite = 0;
    for (Index first = warp * AHEAD; first < blocks; first += warps * AHEAD) {
        Pack<float, 4> values[AHEAD];
        EACH(b, AHEAD) values[b] = load<4>(src + (first + b) * 128 + lane * 4, first + b < blocks ? 4 : 0);
        EACH(b, AHEAD) {
            float squares = 0.0f;
            EACH(i, 4) squares = fmaf(values[b][i], values[b][i], squares);
            const Term term(lane_sum(squares));
            if (term.word == lane) low += term.amount;
            if (term.word == lane + 32) high += term.amount;
            if (term.word == BINS) ++non_finite;
        }
    }
    add_word(acc, lane, low);
    add_word(acc, lane + 32, high);
    if (lane == 0) add_word(acc, BINS, non_finite);
}

extern "C" __global__ void add_values(const float* src, Index len, Index* acc) {
    await_previous_kernel();
    __shared__ Index words[BINS + 1];
    if (threadIdx.x <= BINS) words[threadIdx.x] = 0;
    __syncthreads();
    for (Index i = (Index)blockIdx.x * blockDim.x + threadIdx.x; i < len; i += (Index)gridDim.x * blockDim.x) {
        const Term term(src[i]);
        add_word(words, term.word, term.amount);
    }
    __syncthreads();
    if (threadIdx.x <= BINS) add_word(acc, threadIdx.x, words[threadIdx.x]);
}
