// A thread writes 16 bytes. It reads the five whole words that hold them, and shifts them into place.
extern "C" __global__ void pad(
    const u8* src, Index src_stride, Index src_bytes, u8* dst, Index dst_stride, Index dst_bytes, Index rows) {
    await_previous_kernel();
    const ThreadCoord<16> at(rows, dst_bytes);
    if (at.count == 0) return;
    const u8* from = src + at.row * src_stride + at.col;
    u8* to = dst + at.row * dst_stride + at.col;
    const u32 shift = (Index)from % 4;
    const bool words_are_in_row = at.col >= shift && at.col - shift + 20 <= src_bytes;
    u32 words[5] = {};
    if (words_are_in_row) {
        EACH(i, 5) words[i] = ((const u32*)(from - shift))[i];
        EACH(i, 4) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * shift);
    } else {
        EACH(i, 16) if (at.col + i < src_bytes) words[i / 4] |= (u32)from[i] << i % 4 * 8;
    }
    if (at.count == 16 && (Index)to % 16 == 0) {
        store_words(to, words[0], words[1], words[2], words[3]);
    } else {
        EACH(i, 16) if (i < at.count) to[i] = words[i / 4] >> i % 4 * 8;
    }
}
