// The product of product.cl on a GPU, in the tiles of staged/stages.cl.

#define ITEM_VECTORS (ITEM_CHANNELS / LANES)

INLINE bool is_whole_chunk(global const uchar *address, int count)
{
    return count >= CHUNK && (size_t)address % CHUNK == 0;
}

INLINE uint4 load_chunk(global const uchar *from, int count)
{
    if (is_whole_chunk(from, count))
        return *(global const uint4 *)from;
    uint4 chunk = 0;
    ROLLED(i, min(count, CHUNK)) {
        const uint shifted = (uint)from[i] << i % 4 * 8;
        chunk |= select((uint4)0, (uint4)shifted, (int4)(0, 1, 2, 3) == i / 4);
    }
    return chunk;
}

INLINE void store_chunk(uint4 chunk, global uchar *to, int count)
{
    if (is_whole_chunk(to, count)) {
        *(global uint4 *)to = chunk;
        return;
    }
    ROLLED(i, min(count, CHUNK)) {
        to[i] = chunk.x;
        chunk = chunk >> 8 | chunk.yzwx << 24;
    }
}

INLINE int4 four_sums(const int sums[ITEM_CHANNELS], int v)
{
    return (int4)(sums[4 * v], sums[4 * v + 1], sums[4 * v + 2], sums[4 * v + 3]);
}

// `pixels` and `channels` count what exists from the work-item's first of each.
INLINE void finish_bytes(int sums[ITEM_PIXELS][ITEM_CHANNELS], int pixels, int channels,
                         global const Scales *scales, Rescaling rule, global const uchar *residual,
                         global uchar *output, int step)
{
    uint words[ITEM_PIXELS][ITEM_VECTORS];
    UNROLLED(p, ITEM_PIXELS) {
        const bool is_added = rule.has_residual && 8 * p < pixels;
        const uint4 chunk = is_added ? load_chunk(residual + p * step, channels) : (uint4)0;
        words[p][0] = chunk.x;
        words[p][1] = chunk.y;
        words[p][2] = chunk.z;
        words[p][3] = chunk.w;
    }
    UNROLLED(v, ITEM_VECTORS) {
        const Scales own = scales[v];
        UNROLLED(p, ITEM_PIXELS) {
            const int4 totals = four_sums(sums[p], v);
            words[p][v] = as_uint(requantize(totals, as_uchar4(words[p][v]), own, rule));
        }
    }
    UNROLLED(p, ITEM_PIXELS) {
        const uint4 chunk = (uint4)(words[p][0], words[p][1], words[p][2], words[p][3]);
        if (8 * p < pixels)
            store_chunk(chunk, output + p * step, channels);
    }
}

INLINE void finish_floats(int sums[ITEM_PIXELS][ITEM_CHANNELS], int pixels, int channels,
                          global const Scales *scales, global float *output, int step)
{
    UNROLLED(c, ITEM_CHANNELS) {
        const float factor = ((global const float *)&scales[c / LANES].multiplier)[c % LANES];
        UNROLLED(p, ITEM_PIXELS) {
            if (8 * p < pixels && c < channels)
                output[p * step + c] = (float)sums[p][c] * factor;
        }
    }
}

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void byte_product(int images, READS_BYTES(input), global const uint4 *restrict weights,
                  global const Scales *restrict scales, READS_BYTES(residual), WRITES_BYTES(output),
                  Window window, Product product, Rescaling rule,
                  global const Terms *restrict terms)
{
    SEEK_BYTES(input); SEEK_BYTES(residual); SEEK_BYTES(output);
    local uint4 stages[STAGES * STAGE_CHUNKS] __attribute__((aligned(128)));
    const int group = get_group_id(1);
    const int panel = (int)get_group_id(0) % product.panels;
    const int first_pixel = (int)get_group_id(0) / product.panels * TILE_PIXELS;
    const int pixels = images * window.output_height * window.output_width;
    const int own_channel = FIRST_WARP_CHANNEL + LANE % 4 * ITEM_CHANNELS;
    const int stage_count = (product.depth - 1) / (LINE_CHUNKS * CHUNK) + 1;
    const Source source = {input + group * product.inputs, product.input_step, pixels,
                           product.is_pointwise, product.padding * 0x01010101u};
    weights += (long)(group * product.panels + panel) * stage_count * PANEL * LINE_CHUNKS;
    scales += ((group * product.panels + panel) * PANEL + own_channel) / LANES;

    int sums[ITEM_PIXELS][ITEM_CHANNELS];
    UNROLLED(v, ITEM_VECTORS) {
        const int4 bias = scales[v].bias;
        const int four[LANES] = {bias.x, bias.y, bias.z, bias.w};
        UNROLLED(p, ITEM_PIXELS) UNROLLED(c, LANES) sums[p][v * LANES + c] = four[c];
    }
    multiply_tile(sums, stages, source, window, first_pixel, terms, weights, stage_count);

    const int pixel = first_pixel + FIRST_WARP_PIXEL + LANE / 4;
    const int channel = panel * PANEL + own_channel;
    const long place = (long)pixel * product.output_step + group * product.outputs + channel;
    const int step = 8 * product.output_step, channels = product.outputs - channel;
    if (rule.gives_floats)
        finish_floats(sums, pixels - pixel, channels, scales, (global float *)output + place, step);
    else
        finish_bytes(sums, pixels - pixel, channels, scales, rule, residual + place, output + place,
                     step);
}
