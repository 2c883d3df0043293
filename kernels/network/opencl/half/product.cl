// The product of product.cl on tensor cores: halves are multiplied, and summed in float32. A
// group's inputs fill whole chunks.
//
// WHOLE_CHUNKS  1 if its outputs do too, and they and the residual are halves

#define CHUNK_HALVES 8
#define ITEM_CHUNKS (ITEM_CHANNELS / CHUNK_HALVES)

// The weights are stored divided by `scale`.
kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void half_product(int images, READS(input), global const uint4 *restrict weights,
                  global const float8 *restrict bias, READS(residual), WRITES(output),
                  Window window, Product product, float scale, Activation activation,
                  global const Terms *restrict terms)
{
    local uint4 stages[STAGES * STAGE_CHUNKS] __attribute__((aligned(1024)));
#if BY_WARPGROUPS
    allow_warpgroups();
#endif
    SEEK(input); SEEK(residual); SEEK(output);
    const int group = get_group_id(1), panel = (uint)get_group_id(0) % product.panels;
    const int first_pixel = (uint)get_group_id(0) / product.panels * TILE_PIXELS;
    const int pixels = images * window.output_height * window.output_width;
    const int stage_count = product.depth / (LINE_CHUNKS * CHUNK_HALVES);
    const Source source = {(global const uchar *)input + 2 * group * product.input_group_step,
                           2 * product.input_step, pixels, product.is_pointwise, 0};
    weights += (long)(group * product.panels + panel) * stage_count * PANEL * LINE_CHUNKS;

    const int pixel = first_pixel + FIRST_WARP_PIXEL + LANE / 4;
    const int channel = panel * PANEL + FIRST_WARP_CHANNEL + LANE % 4 * CHUNK_HALVES;
    const int place = pixel * product.output_step + group * product.output_group_step + channel;
    bias += (group * product.panels * PANEL + channel) / CHUNK_HALVES;
#define AHEAD(c) (4 * CHUNK_HALVES * (c))
#define PLACE(p, c) (place + 8 * (p) * product.output_step + AHEAD(c))
#define EXISTS(p, c) (pixel + 8 * (p) < pixels && channel + AHEAD(c) < product.outputs)

    float sums[ITEM_PIXELS][ITEM_CHANNELS];
    UNROLLED(p, ITEM_PIXELS) UNROLLED(c, ITEM_CHANNELS) sums[p][c] = 0.0f;
    multiply_tile(sums, stages, source, window, first_pixel, terms, weights, stage_count);

    // Two chunks at a time are a whole cache line of each pixel.
    UNROLLED(pair, ITEM_CHUNKS / 2) {
#if WHOLE_CHUNKS
        uint4 added[ITEM_PIXELS][2];
        UNROLLED(p, ITEM_PIXELS) UNROLLED(i, 2) {
            added[p][i] = 0;
            if (product.has_residual && EXISTS(p, 2 * pair + i))
                added[p][i] = *(global const uint4 *)(residual + PLACE(p, 2 * pair + i));
        }
#endif
        const float8 offsets[2] = {bias[8 * pair], bias[8 * pair + 4]};
        UNROLLED(p, ITEM_PIXELS) UNROLLED(i, 2) {
            const int c = 2 * pair + i;
            float8 x = eight_from(sums[p] + CHUNK_HALVES * c) * scale + offsets[i];
#if WHOLE_CHUNKS
            x += widen_eight(added[p][i]);
            x = (float8)(activate(x.lo, activation), activate(x.hi, activation));
            if (EXISTS(p, c))
                *(global uint4 *)(output + PLACE(p, c)) = narrow_eight(x);
#else
            ROLLED(side, EXISTS(p, c) ? 2 : 0) {
                const int at = PLACE(p, c) + LANES * side;
                const int remaining = product.outputs - channel - AHEAD(c) - LANES * side;
                floats four = side ? x.hi : x.lo;
                if (remaining > 0 && product.has_residual)
                    four += load_some(residual + at, remaining);
                if (remaining > 0)
                    store_some(activate(four, activation), output + at, remaining);
            }
#endif
        }
    }
}
