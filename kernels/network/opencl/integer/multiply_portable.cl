// One stage of a warp's product in plain OpenCL C. staged/multiply_warps.cl offers the same.

INLINE uint word_of(local const uint4 *lines, int line, int word)
{
    return ((local const uint *)(lines + slot(line, word / 4)))[word % 4];
}

INLINE void multiply_stage(int sums[ITEM_PIXELS][ITEM_CHANNELS], local const uint4 *pixels,
                           local const uint4 *channels)
{
    ROLLED(word, 4 * LINE_CHUNKS) {
        int4 values[ITEM_PIXELS];
        UNROLLED(p, ITEM_PIXELS)
            values[p] = convert_int4(as_uchar4(word_of(pixels, LANE / 4 + 8 * p, word)));
        UNROLLED(c, ITEM_CHANNELS) {
            const int4 weights = convert_int4(as_char4(word_of(channels, channel_line(c), word)));
            UNROLLED(p, ITEM_PIXELS) {
                const int4 products = values[p] * weights;
                sums[p][c] += (uint)(products.x + products.y + products.z + products.w);
            }
        }
    }
}
