// product_cpu.cl where output pixel n reads just input pixel n. A tile may have only a few quads to
// multiply, and following a window would then take longer than they do.

// Takes one panel through `pixels` adjoining pixels, of which the first goes to `place`.
INLINE void multiply_pixels(global const uchar *input, int pixels, global const ints *weights,
                            global const Scales *scales, int channels, long quads, long input_step,
                            long output_step, Rescaling rule, global const uchar *residual,
                            global uchar *output, long place)
{
    const PackedScales packed = pack_scales(scales, TILE_VECTORS);
    global const uchar *next_panel = (global const uchar *)(weights + quads * TILE_VECTORS);
    for (int left = pixels; left > 0; left -= TILE_PIXELS) {
        global const uchar *patches[TILE_PIXELS];
        FOR_TILE_PIXELS(p) patches[p] = input + p * input_step;
        input += TILE_PIXELS * input_step;
        // The last tiles fetch the next panel, a share each, and the others fetch pixels.
        global const uchar *upcoming = input;
        if (left <= PANEL_LINES * TILE_PIXELS) {
            upcoming = next_panel + (left - 1) / TILE_PIXELS * quads * LINE_BYTES;
            FOR_TILE_PIXELS(p) patches[p] = p < left ? patches[p] : patches[0];
        }
        fetch_next_tile(rule, residual, output, place, output_step);

        ints sums[TILE_PIXELS][TILE_VECTORS];
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) sums[p][v] = scales[v].bias;
        accumulate(sums, patches, weights, quads, upcoming);
        finish(sums, min(left, TILE_PIXELS), channels, scales, &packed, rule, residual, output,
               place, output_step);
        place += TILE_PIXELS * output_step;
    }
}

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
    const long first = tiles * block / blocks * TILE_PIXELS;
    const long end = min(tiles * (block + 1) / blocks * TILE_PIXELS, (long)pixels);
    const long vector = (group * product.panels + panel) * TILE_VECTORS;
    const int quads = product.depth / 4, channels = min(PANEL, product.outputs - panel * PANEL);
    multiply_pixels(input + first * product.input_step + group * product.inputs, end - first,
                    weights + vector * quads, scales + vector, channels, quads, product.input_step,
                    product.output_step, rule, residual, output,
                    first * product.output_step + group * product.outputs + panel * PANEL);
}
