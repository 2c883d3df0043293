// The product of product.cl on a GPU, laid out as stages.cl says. Weights are
// [group][panel][stage][line][64], with their lines and chunks already in local memory's order.

// A work-item copies the same chunk of every LINES_AT_ONCE-th pixel.
#define LINES_AT_ONCE (ITEMS / LINE_CHUNKS)
#define COPIED_PIXELS (TILE_PIXELS / LINES_AT_ONCE)
#define ITEM_VECTORS (ITEM_CHANNELS / LANES)

// Where a chunk of terms lies, counting from the first cell of its window.
typedef struct __attribute__((aligned(16))) {
    int offset, down, across, unused;
} Terms;

typedef struct {
    global const uchar *origin;
    int y, x;
} Patch;

INLINE void start_stage(local uint4 *stage, const Patch patches[COPIED_PIXELS], Terms terms,
                        global const uint4 *weights, Window window, uint padding)
{
    const int item = get_local_id(0);
    local uint4 *first = stage + slot(item / LINE_CHUNKS, item % LINE_CHUNKS);
    UNROLLED(p, COPIED_PIXELS) {
        if (is_inside(patches[p].y + terms.down, patches[p].x + terms.across, window))
            start_copy(first + p * ITEMS, (global const uint4 *)(patches[p].origin + terms.offset));
        else
            first[p * ITEMS] = padding;
    }
    local uint4 *channels = stage + TILE_PIXELS * LINE_CHUNKS;
    UNROLLED(i, PANEL / LINES_AT_ONCE)
        start_copy(channels + i * ITEMS + item, weights + i * ITEMS + item);
}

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
    local uint4 stages[STAGES][STAGE_CHUNKS] __attribute__((aligned(128)));
    const int item = get_local_id(0), group = get_group_id(1);
    const int panel = (int)get_group_id(0) % product.panels;
    const int first_pixel = (int)get_group_id(0) / product.panels * TILE_PIXELS;
    const int pixels = images * window.output_height * window.output_width;
    const int warp_pixel = item / 32 / WARPS_ACROSS * WARP_PIXELS;
    const int warp_channel = item / 32 % WARPS_ACROSS * WARP_CHANNELS;
    const int own_channel = warp_channel + LANE % 4 * ITEM_CHANNELS;
    const int stage_count = (product.depth - 1) / (LINE_CHUNKS * CHUNK) + 1;
    const uint padding = product.padding * 0x01010101u;
    input += group * product.inputs;
    weights += (long)(group * product.panels + panel) * stage_count * PANEL * LINE_CHUNKS;
    scales += ((group * product.panels + panel) * PANEL + own_channel) / LANES;
    terms += item % LINE_CHUNKS;

    Patch patches[COPIED_PIXELS];
    UNROLLED(p, COPIED_PIXELS) {
        int pixel = min(first_pixel + item / LINE_CHUNKS + p * LINES_AT_ONCE, pixels - 1);
        Corner corner = {0, 0, 0};
        if (!product.is_pointwise) {
            corner = corner_of(pixel, window);
            pixel = pixel_under(corner, 0, 0, window);
        }
        patches[p].origin = input + (long)pixel * product.input_step;
        patches[p].y = corner.y;
        patches[p].x = corner.x;
    }

    UNROLLED(stage, STAGES - 1) {
        if (stage < stage_count)
            start_stage(stages[stage], patches, terms[stage * LINE_CHUNKS],
                        weights + stage * PANEL * LINE_CHUNKS, window, padding);
        end_stage_of_copies();
    }
    int sums[ITEM_PIXELS][ITEM_CHANNELS];
    UNROLLED(v, ITEM_VECTORS) {
        const int4 bias = scales[v].bias;
        const int four[LANES] = {bias.x, bias.y, bias.z, bias.w};
        UNROLLED(p, ITEM_PIXELS) UNROLLED(c, LANES) sums[p][v * LANES + c] = four[c];
    }

    int filling = STAGES - 1, full = 0;
    for (int ahead = STAGES - 1; ahead < stage_count + STAGES - 1; ++ahead) {
        const Terms next = terms[min(ahead, stage_count - 1) * LINE_CHUNKS];
        await_oldest_stage();
        barrier(CLK_LOCAL_MEM_FENCE);
        if (ahead < stage_count)
            start_stage(stages[filling], patches, next, weights + ahead * PANEL * LINE_CHUNKS,
                        window, padding);
        end_stage_of_copies();
        multiply_stage(sums, stages[full] + warp_pixel * LINE_CHUNKS,
                       stages[full] + (TILE_PIXELS + warp_channel) * LINE_CHUNKS);
        filling = full;
        full = full + 1 < STAGES ? full + 1 : 0;
    }

    const int pixel = first_pixel + warp_pixel + LANE / 4, channel = panel * PANEL + own_channel;
    const long place = (long)pixel * product.output_step + group * product.outputs + channel;
    const int step = 8 * product.output_step, channels = product.outputs - channel;
    if (rule.gives_floats)
        finish_floats(sums, pixels - pixel, channels, scales, (global float *)output + place, step);
    else
        finish_bytes(sums, pixels - pixel, channels, scales, rule, residual + place, output + place,
                     step);
}
