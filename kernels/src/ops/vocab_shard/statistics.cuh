// What a rank tells the others about one row of its part of the logits. mod.rs has the same for the CPU.
struct Statistics {
    // The log of the sum of its exponentials.
    float lse;
    // Minus infinity, unless the target is among its words.
    float target_logit;

    // Of the whole row, from `[ranks, tokens]` of them.
    DEVICE static Statistics combine(const Statistics* all, Index ranks, Index tokens, Index row) {
        Statistics whole = {minus_infinity(), minus_infinity()};
        for (Index rank = 0; rank < ranks; ++rank) {
            whole.lse = fmaxf(whole.lse, all[rank * tokens + row].lse);
            whole.target_logit = fmaxf(whole.target_logit, all[rank * tokens + row].target_logit);
        }
        float sum = 0.0f;
        for (Index rank = 0; rank < ranks; ++rank) sum += expf(all[rank * tokens + row].lse - whole.lse);
        whole.lse += logf(sum);
        return whole;
    }
};
