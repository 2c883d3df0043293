// One stage of a warp's product on tensor cores. integer/multiply_portable.cl has its twin.

typedef JOIN(SUM, 4) Sums;

INLINE void multiply_stage(SUM sums[ITEM_PIXELS][ITEM_CHANNELS], local const uint4 *pixels,
                           local const uint4 *channels)
{
    UNROLLED(step, LINE_CHUNKS / 2) {
        const int pixel_slot = slot(LANE % 16, 2 * step + LANE / 16);
        const int channel_slot = slot(LANE % 8 + LANE / 16 * 8, 2 * step + LANE / 8 % 2);
        uint4 values[ITEM_PIXELS / 2], weights[ITEM_CHANNELS / 4];
        UNROLLED(m, ITEM_PIXELS / 2)
            values[m] = load_fragments(pixels + pixel_slot + 16 * m * LINE_CHUNKS);
        UNROLLED(n, ITEM_CHANNELS / 4)
            weights[n] = load_fragments(channels + channel_slot + 16 * n * LINE_CHUNKS);

        UNROLLED(n, ITEM_CHANNELS / 2) UNROLLED(m, ITEM_PIXELS / 2) {
            SUM *upper = &sums[2 * m][2 * n], *lower = &sums[2 * m + 1][2 * n];
            const Sums before = (Sums)(upper[0], upper[1], lower[0], lower[1]);
            const uint2 columns = n % 2 ? weights[n / 2].hi : weights[n / 2].lo;
            const Sums after = multiply_fragments(values[m], columns, before);
            upper[0] = after.x;
            upper[1] = after.y;
            lower[0] = after.z;
            lower[1] = after.w;
        }
    }
}
