// How Hopper's persistent blocks cut attention into items. The fetching thread works an item out and leaves it in
// shared memory, beside the workers' own rows.

enum Role { QUERY_ROWS, KEY_ROWS, FINISHED };

struct Item {
    int role, batch, kv_head, first_tile, last_tile;
    // A worker with nothing to do has a row past the end.
    int row[WORKERS], head[WORKERS];
};

// Each block draws until it gets `count` or more, and the very last draw sets the counter back to zero. Shares fixed in
// advance would double the time whenever a collective holds some multiprocessors.
DEVICE int draw_item(const Tiling& tiling, int count) { return atomicInc(tiling.next_item, count + gridDim.x - 1); }

// Items are ranked by cost within each (batch, kv head) pair. They run section by section, the longest first.
struct Ranked {
    int batch, kv_head, rank;

    DEVICE Ranked(const Args& a, int index, int ranks, int section_pairs) {
        int pairs = a.batch * a.kv_heads, first_pair = index / (ranks * section_pairs) * section_pairs;
        int width = min(section_pairs, pairs - first_pair), within = index - first_pair * ranks;
        int pair = first_pair + within % width;
        batch = pair / a.kv_heads;
        kv_head = pair % a.kv_heads;
        rank = within / width;
    }
};

// A strip is 64 queries of one head. Heads of a group share their keys, so an item takes neighbouring strips in the
// order (position, head), which wastes less on the diagonal than more rows of one head would.
DEVICE int strips(const Args& a) { return (a.seq + 63) / 64 * a.group; }

DEVICE int query_ranks(const Args& a) { return (strips(a) + WORKERS - 1) / WORKERS; }

DEVICE int key_ranks(const Args& a) { return (a.seq + 64 * WORKERS - 1) / (64 * WORKERS); }

DEVICE Item query_item(const Args& a, int index, int section_pairs) {
    Ranked at(a, index, query_ranks(a), section_pairs);
    int last = strips(a) - 1 - at.rank * WORKERS, first = max(last - WORKERS + 1, 0);
    Item item = {QUERY_ROWS, at.batch, at.kv_head};
    item.first_tile = first_key(a, at.batch, first / a.group * 64) / COLUMNS;
    item.last_tile = last / a.group * 64 / COLUMNS;
    UNROLL for (int worker = 0; worker < WORKERS; worker++) {
        int strip = last - worker;
        item.row[worker] = strip < 0 ? a.padded_seq : strip / a.group * 64;
        item.head[worker] = at.kv_head * a.group + max(strip, 0) % a.group;
    }
    return item;
}

DEVICE Item key_item(const Args& a, int index, int section_pairs) {
    Ranked at(a, index, key_ranks(a), section_pairs);
    Span span = span_of_any<true>(a, at.batch, at.rank * WORKERS * 64, WORKERS * 64);
    Item item = {KEY_ROWS, at.batch, at.kv_head, span.first / COLUMNS, span.last / COLUMNS};
    UNROLL for (int worker = 0; worker < WORKERS; worker++) {
        item.row[worker] = (at.rank * WORKERS + worker) * 64;
        item.head[worker] = at.kv_head;
    }
    return item;
}

// One warp's part of an item.
struct Task {
    int batch, head, row, first_tile, last_tile;

    DEVICE Task(const Item& item, int worker)
        : batch(uniform(item.batch)),
          head(uniform(item.head[worker])),
          row(uniform(item.row[worker] + threadIdx.x / 32 % 4 * 16)),
          first_tile(uniform(item.first_tile)),
          last_tile(uniform(item.last_tile)) {}
};

// A whole kernel: it creates the rings, then one thread fetches items while each worker warpgroup works on them.
template <class OwnRing, class TileRing, class Fetch, class Work>
DEVICE void run_roles(Fetch fetch, Work work) {
    if (threadIdx.x == 0) {
        OwnRing::create();
        TileRing::create();
    }
    __syncthreads();
    int worker = uniform(threadIdx.x / 128) - 1;
    if (worker < 0) {
        give_registers();
        if (uniform(threadIdx.x / 32) == 0 && elect()) fetch();
    } else {
        take_registers();
        work(worker);
    }
}
