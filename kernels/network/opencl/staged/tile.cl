// The sums of one tile, laid out as stages.cl says. A panel's weights are [stage][line][chunk],
// with their lines and chunks already in local memory's order.

// A work-item copies the same chunk of every LINES_AT_ONCE-th pixel.
#define LINES_AT_ONCE (ITEMS / LINE_CHUNKS)
#define COPIED_PIXELS (TILE_PIXELS / LINES_AT_ONCE)

// Where a chunk of terms lies, counting from the first cell of its window.
typedef struct __attribute__((aligned(16))) {
    int offset, down, across, unused;
} Terms;

typedef struct {
    global const uchar *origin;
    int y, x;
} Patch;

// The left matrix, which is never stored.
typedef struct {
    global const uchar *input;
    int pixel_bytes, pixels;
    int is_pointwise;  // whether output pixel n reads just input pixel n
    uint padding;      // a word of what lies off the map
} Source;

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

INLINE void multiply_tile(SUM sums[ITEM_PIXELS][ITEM_CHANNELS], local uint4 *stages, Source source,
                          Window window, int first_pixel, global const Terms *terms,
                          global const uint4 *weights, int stage_count)
{
    const int item = get_local_id(0);
    terms += item % LINE_CHUNKS;

    Patch patches[COPIED_PIXELS];
    UNROLLED(p, COPIED_PIXELS) {
        int pixel = min(first_pixel + item / LINE_CHUNKS + p * LINES_AT_ONCE, source.pixels - 1);
        Corner corner = {0, 0, 0};
        if (!source.is_pointwise) {
            corner = corner_of(pixel, window);
            pixel = pixel_under(corner, 0, 0, window);
        }
        patches[p].origin = source.input + (long)pixel * source.pixel_bytes;
        patches[p].y = corner.y;
        patches[p].x = corner.x;
    }

    UNROLLED(stage, STAGES - 1) {
        if (stage < stage_count)
            start_stage(stages + stage * STAGE_CHUNKS, patches, terms[stage * LINE_CHUNKS],
                        weights + stage * PANEL * LINE_CHUNKS, window, source.padding);
        end_stage_of_copies();
    }

    int filling = STAGES - 1, full = 0;
    for (int ahead = STAGES - 1; ahead < stage_count + STAGES - 1; ++ahead) {
        const Terms next = terms[min(ahead, stage_count - 1) * LINE_CHUNKS];
        await_oldest_stage();
#if BY_WARPGROUPS
        show_stage_to_tensor_cores();
#endif
        barrier(CLK_LOCAL_MEM_FENCE);
        local const uint4 *stage = stages + full * STAGE_CHUNKS;
#if BY_WARPGROUPS
        start_products(sums, stage);
#endif
        if (ahead < stage_count)
            start_stage(stages + filling * STAGE_CHUNKS, patches, next,
                        weights + ahead * PANEL * LINE_CHUNKS, window, source.padding);
        end_stage_of_copies();
#if BY_WARPGROUPS
        await_products(sums);
#else
        multiply_stage(sums, stage + FIRST_WARP_PIXEL * LINE_CHUNKS,
                       stage + (TILE_PIXELS + FIRST_WARP_CHANNEL) * LINE_CHUNKS);
#endif
        filling = full;
        full = full + 1 < STAGES ? full + 1 : 0;
    }
}
