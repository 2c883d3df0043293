// The product of product.cl on a CPU. A work-item takes one panel of weights through a block of
// pixels, a register tile at a time. Weights are [group][panel][depth / 4][PANEL][4].
//
// Inputs are a multiple of 4, unless every row of every window is one run of bytes on the map.

// The sums for a whole tile whose windows are `step` bytes apart, need no padding, and have rows of
// adjoining cells.
INLINE void multiply_rows(ints sums[TILE_PIXELS][TILE_VECTORS], global const uchar *input,
                          int step, global const ints *weights, Product product,
                          global const uchar *upcoming, Window window)
{
    const int quads = (window.size_x * product.inputs + 3) / 4;
    ROLLED(i, window.size_y) {
        global const uchar *patches[TILE_PIXELS];
        FOR_TILE_PIXELS(p) patches[p] = input + p * (long)step;
        accumulate(sums, patches, weights, quads, upcoming);
        input += (long)window.dilation_y * window.width * product.input_step;
        weights += quads * TILE_VECTORS;
        upcoming += quads * LINE_BYTES;
    }
}

// The sums for any tile. `corner` is that of its first pixel, and moves on to the next tile's.
// `padding` is as long as a row of the window.
INLINE void multiply_windows(ints sums[TILE_PIXELS][TILE_VECTORS], global const uchar *input,
                             int tile_pixels, global const ints *weights, Product product,
                             global const uchar *upcoming, Corner *corner, Window window,
                             global const uchar *padding)
{
    bool cells_adjoin = window.dilation_x == 1 && product.inputs == product.input_step;
    Corner corners[TILE_PIXELS];
    long origins[TILE_PIXELS];
    FOR_TILE_PIXELS(p) {
        corners[p] = p == 0 || p < tile_pixels ? *corner : corners[0];
        origins[p] = (long)pixel_under(corners[p], 0, 0, window) * product.input_step;
        cells_adjoin &= corners[p].x >= 0 && corners[p].x + window.size_x <= window.width;
        *corner = next_corner(*corner, window);
    }
    const int cells = cells_adjoin ? window.size_x : 1, quads = (cells * product.inputs + 3) / 4;

    for (int i = 0; i < window.size_y; ++i) {
        for (int j = 0; j < window.size_x; j += cells) {
            const int down = i * window.dilation_y, across = j * window.dilation_x;
            const long offset = (long)(down * window.width + across) * product.input_step;
            global const uchar *patches[TILE_PIXELS];
            FOR_TILE_PIXELS(p) {
                const bool inside = is_inside(corners[p].y + down, corners[p].x + across, window);
                patches[p] = inside ? input + (origins[p] + offset) : padding;
            }
            accumulate(sums, patches, weights, quads, upcoming);
            weights += quads * TILE_VECTORS;
            upcoming += quads * LINE_BYTES;
        }
    }
}

VECTOR_KERNEL void byte_product(int images, READS_BYTES(input), global const ints *restrict weights,
                                global const Scales *restrict scales, READS_BYTES(residual),
                                WRITES_BYTES(output), Window window, Product product,
                                Rescaling rule, global const uchar *restrict padding)
{
    SEEK_BYTES(input); SEEK_BYTES(residual); SEEK_BYTES(output);
    const int pixels = images * window.output_height * window.output_width;
    const int tiles = (pixels + TILE_PIXELS - 1) / TILE_PIXELS;
    const int panel = get_global_id(0), group = get_global_id(2);
    const long block = get_global_id(1), blocks = get_global_size(1);
    const int first_tile = tiles * block / blocks, end_tile = tiles * (block + 1) / blocks;

    const long quads = product.depth / 4;
    const int channels = min(PANEL, product.outputs - panel * PANEL);
    const int first_channel = group * product.outputs + panel * PANEL;
    input += group * product.inputs;
    weights += (group * product.panels + panel) * quads * TILE_VECTORS;
    scales += (group * product.panels + panel) * TILE_VECTORS;
    global const uchar *next_panel = (global const uchar *)(weights + quads * TILE_VECTORS);
    const PackedScales packed = pack_scales(scales, TILE_VECTORS);
    Corner corner = corner_of(first_tile * TILE_PIXELS, window);
    const bool rows_are_runs =
        window.size_x == 1 || (window.dilation_x == 1 && product.inputs == product.input_step);

    for (int tile = first_tile; tile < end_tile; ++tile) {
        const long first_pixel = tile * TILE_PIXELS;
        const int tile_pixels = min(TILE_PIXELS, pixels - tile * TILE_PIXELS);
        const long place = first_pixel * product.output_step + first_channel;

        fetch_next_tile(rule, residual, output, place, product.output_step);
        // The block's last tiles fetch the next panel, a share each.
        global const uchar *upcoming =
            next_panel + min(end_tile - 1 - tile, PANEL_LINES - 1) * quads * LINE_BYTES;

        ints sums[TILE_PIXELS][TILE_VECTORS];
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) sums[p][v] = scales[v].bias;
        if (rows_are_runs && are_all_inside(corner, TILE_PIXELS, window)) {
            const long pixel = pixel_under(corner, 0, 0, window);
            multiply_rows(sums, input + pixel * product.input_step,
                          window.stride_x * product.input_step, weights, product, upcoming, window);
            corner.x += (TILE_PIXELS - 1) * window.stride_x;
            corner = next_corner(corner, window);
        } else {
            multiply_windows(sums, input, tile_pixels, weights, product, upcoming, &corner, window,
                             padding);
        }
        finish(sums, tile_pixels, channels, scales, &packed, rule, residual, output, place,
               product.output_step);
    }
}
