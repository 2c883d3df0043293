// Stands in for the PTX that multiplies a stage of halves, on any device. Each work-item takes the
// sums that tensor cores give it.

INLINE void multiply_stage(float sums[ITEM_PIXELS][ITEM_CHANNELS], local const uint4 *pixels,
                           local const uint4 *channels)
{
    ROLLED(p, ITEM_PIXELS) ROLLED(c, ITEM_CHANNELS) ROLLED(chunk, LINE_CHUNKS) {
        const float8 terms = widen_eight(pixels[slot(LANE / 4 + 8 * p, chunk)]) *
                             widen_eight(channels[slot(channel_line(c), chunk)]);
        sums[p][c] += dot(terms.lo + terms.hi, (float4)1.0f);
    }
}

#define allow_warpgroups()
#define show_stage_to_tensor_cores()
#define start_products(sums, stage)
#define await_products(sums) \
    multiply_stage(sums, stage + FIRST_WARP_PIXEL * LINE_CHUNKS, stage + TILE_PIXELS * LINE_CHUNKS)
