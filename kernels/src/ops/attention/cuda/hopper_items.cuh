// How Hopper's persistent blocks cut attention into items. The producer works an item out and leaves it in
// shared memory, beside the consumers' resident rows.

enum Role { QUERY_ROWS, KEY_ROWS, VALUE_ROWS, FINISHED };

struct WorkItem {
    int role, batch, kv_head, first_tile, last_tile;
    // A consumer with nothing to do has a row past the end.
    int row[CONSUMERS], head[CONSUMERS];
};

// Each block draws until it gets `count` or more, and the very last draw sets the counter back to zero. Shares fixed in
// advance would double the time whenever a collective holds some multiprocessors.
DEVICE int next_work_index(const TmaParams& tma, int count) { return atomicInc(tma.next_item, count + gridDim.x - 1); }

// Items are ranked by cost within each (batch, kv head) pair. They run section by section, the longest first.
// Without a causal mask all cost the same, and only the sections matter.
struct ItemOrder {
    int batch, kv_head, rank;

    DEVICE ItemOrder(const Args& a, int index, int ranks, int section_pairs) {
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

DEVICE int query_ranks(const Args& a) { return (strips(a) + CONSUMERS - 1) / CONSUMERS; }

DEVICE int key_ranks(const Args& a) { return (a.seq + 64 * CONSUMERS - 1) / (64 * CONSUMERS); }

DEVICE WorkItem query_item(const Args& a, int index, int section_pairs) {
    ItemOrder at(a, index, query_ranks(a), section_pairs);
    int last = strips(a) - 1 - at.rank * CONSUMERS, first = max(last - CONSUMERS + 1, 0);
    WorkItem item = {QUERY_ROWS, at.batch, at.kv_head};
    item.first_tile = first_key(a, at.batch, first / a.group * 64) / COLUMNS;
    item.last_tile = last_key(a, at.batch, min(last / a.group * 64 + 63, a.seq - 1)) / COLUMNS;
    UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        int strip = last - consumer;
        item.row[consumer] = strip < 0 ? a.padded_seq : strip / a.group * 64;
        item.head[consumer] = at.kv_head * a.group + max(strip, 0) % a.group;
    }
    return item;
}

DEVICE WorkItem key_item(const Args& a, Role role, int index, int section_pairs) {
    ItemOrder at(a, index, key_ranks(a), section_pairs);
    Span span = span_of_any<true>(a, at.batch, at.rank * CONSUMERS * 64, CONSUMERS * 64);
    WorkItem item = {role, at.batch, at.kv_head, span.first / COLUMNS, span.last / COLUMNS};
    UNROLL for (int consumer = 0; consumer < CONSUMERS; consumer++) {
        item.row[consumer] = (at.rank * CONSUMERS + consumer) * 64;
        item.head[consumer] = at.kv_head;
    }
    return item;
}

// One warp's part of an item.
struct WarpTile {
    int batch, head, row, first_tile, last_tile;

    DEVICE WarpTile(const WorkItem& item, int consumer)
        : batch(uniform(item.batch)),
          head(uniform(item.head[consumer])),
          row(uniform(item.row[consumer] + threadIdx.x / 32 % 4 * 16)),
          first_tile(uniform(item.first_tile)),
          last_tile(uniform(item.last_tile)) {}
};

// A whole kernel: it creates the pipelines, then the producer loads items while each consumer works on them.
template <class ResidentPipeline, class TilePipeline, class Produce, class Consume>
DEVICE void run_warp_specialized(Produce produce, Consume consume) {
    if (threadIdx.x == 0) {
        ResidentPipeline::create();
        TilePipeline::create();
    }
    __syncthreads();
    await_previous_kernel();
    int consumer = uniform(threadIdx.x / 128) - 1;
    if (consumer < 0) {
        warpgroup_reg_dealloc();
        if (uniform(threadIdx.x / 32) == 0 && elect_one()) produce();
    } else {
        warpgroup_reg_alloc();
        consume(consumer);
    }
}
