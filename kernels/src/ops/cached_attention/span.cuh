// What both kernels of cached attention share. A block takes one span and one key head, and some of the pairs of that
// span's tokens and that head's query heads. `D` is the head size.

// The running maximum starts finite, so that keys which a query does not see give zeros and not NaN.
constexpr float LOWEST_SCORE = -1e30f;

// Mirrors `TokenSpan` in mod.rs, which says what the fields hold.
struct Span {
    u32 row, tokens, position, cached, shared_start, shared_tokens, own_start, stores;

    DEVICE u32 cache_row(u32 at) const { return at < shared_tokens ? shared_start + at : own_start + (at - shared_tokens); }

    DEVICE bool fits(Index rows, Index cache_rows) const {
        const Index end = stores ? (Index)position + tokens : cached;
        return (Index)row + tokens <= rows && shared_tokens <= cached && cached <= position && position - cached <= row &&
               (Index)shared_start + shared_tokens <= cache_rows && own_start + end - shared_tokens <= cache_rows;
    }
};

// Mirrors `Args` in mod.rs.
struct Args {
    Matrix<T> q, k, v, out, cache;
    float* lse;  // [sequences, heads, seq], or null
    const Span* spans;
    u32 rows, cache_rows, heads, kv_heads, window, seq;
    float scale;
    u32 longest_span;
};

struct KeyAndValue {
    T *key, *value;
};

struct Work {
    Span span;
    u32 kv_head, group, pairs;

    DEVICE Work(const Args& a) : span(a.spans[blockIdx.x / a.kv_heads]), kv_head(blockIdx.x % a.kv_heads) {
        group = a.heads / a.kv_heads;
        pairs = span.fits(a.rows, a.cache_rows) && span.tokens <= a.longest_span ? span.tokens * group : 0;
    }

    DEVICE u32 row(u32 pair) const { return span.row + pair / group; }
    DEVICE u32 head(u32 pair) const { return kv_head * group + pair % group; }
    DEVICE int position(u32 pair) const { return span.position + pair / group; }
    DEVICE int first_seen(const Args& a, u32 pair) const { return max(position(pair) + 1 - (int)a.window, 0); }

    DEVICE KeyAndValue in_cache(const Args& a, u32 position) const {
        T* key = a.cache.at(span.cache_row(position), kv_head * 2 * D);
        return {key, key + D};
    }

    DEVICE KeyAndValue at(const Args& a, u32 position) const {
        if (position < span.cached) return in_cache(a, position);
        const u32 row = span.row + position - span.position;
        return {a.k.at(row, kv_head * D), a.v.at(row, kv_head * D)};
    }

    // The span's first block copies its keys and values to the cache, in pieces of type E.
    template <class E> DEVICE void store_in_cache(const Args& a) const {
        if (!span.stores || blockIdx.y > 0) return;
        constexpr u32 PIECES = D * sizeof(T) / sizeof(E);
        for (u32 i = threadIdx.x; i < span.tokens * PIECES; i += blockDim.x) {
            const u32 position = span.position + i / PIECES, piece = i % PIECES;
            const KeyAndValue from = at(a, position);
            const E key = ((const E*)from.key)[piece], value = ((const E*)from.value)[piece];
            const KeyAndValue to = in_cache(a, position);
            ((E*)to.key)[piece] = key;
            ((E*)to.value)[piece] = value;
        }
    }

    DEVICE void store_lse(const Args& a, u32 pair, float lse) const {
        if (a.lse) a.lse[((Index)(row(pair) / a.seq) * a.heads + head(pair)) * a.seq + row(pair) % a.seq] = lse;
    }
};
