// The product of product.cl on a CPU. A work-item takes one panel of weights through a block of
// pixels, a register tile at a time, while the panel stays in its core's cache.
//
// TILE_PIXELS x TILE_VECTORS  sums held in registers; TILE_VECTORS + 1 more registers are needed
// CAN_PREFETCH                whether the compiler has __builtin_prefetch

#define PANEL (TILE_VECTORS * LANES)
#define FLOATS_PER_LINE 16
#define FOR_TILE_PIXELS(p) UNROLLED(p, TILE_PIXELS)
#define FOR_TILE_VECTORS(v) UNROLLED(v, TILE_VECTORS)

INLINE void prefetch_to_second_cache(global const float *address)
{
#if CAN_PREFETCH
    __builtin_prefetch((const void *)(size_t)address, 0, 2);
#endif
}

// Adds `count` terms to every sum, and asks for one cache line of `upcoming` with each.
INLINE void accumulate(floats sums[TILE_PIXELS][TILE_VECTORS],
                       global const float *patches[TILE_PIXELS], global const float *weights,
                       int count, global const float *upcoming)
{
    for (long k = 0; k < count; ++k) {
        floats row[TILE_VECTORS];
        FOR_TILE_VECTORS(v) row[v] = load_aligned(weights + k * PANEL + v * LANES);
        prefetch_to_second_cache(upcoming + k * FLOATS_PER_LINE);
        FOR_TILE_PIXELS(p) {
            const floats value = patches[p][k];
            FOR_TILE_VECTORS(v) sums[p][v] += value * row[v];
        }
    }
}

INLINE Corner next_corner(Corner corner, Window window)
{
    corner.x += window.stride_x;
    if (corner.x + window.pad_left == window.output_width * window.stride_x) {
        corner.x = -window.pad_left;
        corner.y += window.stride_y;
        if (corner.y + window.pad_top == window.output_height * window.stride_y) {
            corner.y = -window.pad_top;
            ++corner.image;
        }
    }
    return corner;
}

// `zeros` stands in for the padding, and is as long as a row of the window.
VECTOR_KERNEL void product(int images, READS(input), global const float *restrict weights,
                           global const float *restrict bias, READS(residual), WRITES(output),
                           Window window, Product product, Activation activation,
                           global const float *restrict zeros)
{
    SEEK(input); SEEK(residual); SEEK(output);
    const int pixels = images * window.output_height * window.output_width;
    const int tiles = (pixels + TILE_PIXELS - 1) / TILE_PIXELS;
    const int panel = get_global_id(0), group = get_global_id(2);
    const long block = get_global_id(1), blocks = get_global_size(1);
    const int first_tile = tiles * block / blocks, end_tile = tiles * (block + 1) / blocks;

    const long panel_floats = (long)product.depth * PANEL;
    const int channels = min(PANEL, product.outputs - panel * PANEL);
    const int first_channel = group * product.output_group_step + panel * PANEL;
    input += group * product.input_group_step;
    weights += (group * product.panels + panel) * panel_floats;
    bias += (group * product.panels + panel) * PANEL;

    const int span_x = (window.size_x - 1) * window.dilation_x + 1;
    const bool cells_adjoin = window.dilation_x == 1 && product.inputs == product.input_step;
    Corner corner = corner_of(first_tile * TILE_PIXELS, window);

    for (int tile = first_tile; tile < end_tile; ++tile) {
        const int first_pixel = tile * TILE_PIXELS;
        const int tile_pixels = min(TILE_PIXELS, pixels - first_pixel);

        // A last tile that is not full repeats its last pixel.
        Corner corners[TILE_PIXELS];
        bool clear_of_sides = true;
        FOR_TILE_PIXELS(p) {
            corners[p] = corner;
            clear_of_sides &= corner.x >= 0 && corner.x + span_x <= window.width;
            if (first_pixel + p + 1 < pixels)
                corner = next_corner(corner, window);
        }
        // Taking a whole row of the window at once is what makes a three-channel stem fast.
        const int cells = cells_adjoin && clear_of_sides ? window.size_x : 1;
        const int terms = cells * product.inputs;

        // The block's first tiles fetch the next panel from memory, a share each.
        global const float *upcoming =
            weights + panel_floats +
            min(tile - first_tile, PANEL / FLOATS_PER_LINE - 1) * product.depth * FLOATS_PER_LINE;

        floats sums[TILE_PIXELS][TILE_VECTORS];
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) sums[p][v] = 0.0f;
        long k = 0;
        for (int i = 0; i < window.size_y; ++i) {
            for (int j = 0; j < window.size_x; j += cells, k += terms) {
                global const float *patches[TILE_PIXELS];
                FOR_TILE_PIXELS(p) {
                    const int y = corners[p].y + i * window.dilation_y;
                    const int x = corners[p].x + j * window.dilation_x;
                    const long pixel = (corners[p].image * window.height + y) * window.width + x;
                    patches[p] =
                        is_inside(y, x, window) ? input + pixel * product.input_step : zeros;
                }
                accumulate(sums, patches, weights + k * PANEL, terms,
                           upcoming + k * FLOATS_PER_LINE);
            }
        }

        // Only a copy is indexed at run time, or the sums themselves would live in memory.
        floats finished[TILE_PIXELS][TILE_VECTORS];
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v)
            finished[p][v] = sums[p][v] + load_aligned(bias + v * LANES);
        for (int p = 0; p < tile_pixels; ++p) {
            const long row = (long)(first_pixel + p) * product.output_step + first_channel;
            FOR_TILE_VECTORS(v) {
                const int at = v * LANES;
                if (at >= channels)
                    break;
                floats value = finished[p][v];
                if (product.has_residual)
                    value += load_some(residual + row + at, channels - at);
                store_some(activate(value, activation), output + row + at, channels - at);
            }
        }
    }
}
