// product_cpu.cl where output pixel n reads just input pixel n. A tile may have only a few quads to
// multiply, and following a window would then take longer than they do.

VECTOR_KERNEL void byte_pointwise(int images, READS_BYTES(input),
                                  global const ints *restrict weights,
                                  global const Scales *restrict scales, READS_BYTES(residual),
                                  WRITES_BYTES(output), Window window, Product product,
                                  Rescaling rule)
{
    SEEK_BYTES(input); SEEK_BYTES(residual); SEEK_BYTES(output);
    const int pixels = images * window.output_height * window.output_width;
    const int tiles = (pixels + TILE_PIXELS - 1) / TILE_PIXELS;
    const int panel = get_global_id(0), group = get_global_id(2);
    const long block = get_global_id(1), blocks = get_global_size(1);
    const long first_pixel = tiles * block / blocks * TILE_PIXELS;
    const long end_pixel = min(tiles * (block + 1) / blocks * TILE_PIXELS, (long)pixels);

    const long quads = product.depth / 4, input_step = product.input_step;
    const int channels = min(PANEL, product.outputs - panel * PANEL);
    weights += (group * product.panels + panel) * quads * TILE_VECTORS;
    scales += (group * product.panels + panel) * TILE_VECTORS;
    const PackedScales packed = pack_scales(scales, TILE_VECTORS);
    global const uchar *next_panel = (global const uchar *)(weights + quads * TILE_VECTORS);
    long place = first_pixel * product.output_step + group * product.outputs + panel * PANEL;
    input += first_pixel * input_step + group * product.inputs;

    for (int left = end_pixel - first_pixel; left > 0; left -= TILE_PIXELS) {
        global const uchar *patches[TILE_PIXELS];
        FOR_TILE_PIXELS(p) patches[p] = input + p * input_step;
        input += TILE_PIXELS * input_step;
        // The block's last tiles fetch the next panel, a share each, and the others fetch pixels.
        global const uchar *upcoming = input;
        if (left <= PANEL_LINES * TILE_PIXELS) {
            upcoming = next_panel + (left - 1) / TILE_PIXELS * quads * LINE_BYTES;
            FOR_TILE_PIXELS(p) patches[p] = p < left ? patches[p] : patches[0];
        }
        fetch_next_tile(rule, residual, output, place, product.output_step);

        ints sums[TILE_PIXELS][TILE_VECTORS];
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) sums[p][v] = scales[v].bias;
        accumulate(sums, patches, weights, quads, upcoming);
        finish(sums, min(left, TILE_PIXELS), channels, scales, &packed, rule, residual, output,
               place, product.output_step);
        place += TILE_PIXELS * product.output_step;
    }
}
