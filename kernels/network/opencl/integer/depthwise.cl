// A convolution in which each channel has its own window of weights: [vector of channels][cell].
// A row is one output pixel.

// The usual window, wholly on the map, with no test and no loop.
INLINE uints sum_3x3(global const uchar *input, global const ints *weights, int channels,
                     Window window, int padding)
{
    const int down = window.dilation_y * window.width * channels;
    const int across = window.dilation_x * channels;
    uints sums = 0;
    UNROLLED(i, 3) UNROLLED(j, 3) {
        const ints values = convert_ints(load_vector(input + i * down + j * across)) - padding;
        sums += as_uints(values * weights[3 * i + j]);
    }
    return sums;
}

INLINE uints sum_cells(global const uchar *input, global const ints *weights, int channels,
                       Window window, int padding, Corner corner, int remaining)
{
    const Cells cells = cells_inside(corner, window);
    uints sums = 0;
    for (int i = cells.top; i < cells.bottom; ++i) {
        for (int j = cells.left; j < cells.right; ++j) {
            const int from = pixel_under(corner, i, j, window) * channels;
            const ints values = convert_ints(load_bytes(input + from, remaining)) - padding;
            sums += as_uints(values * weights[i * window.size_x + j]);
        }
    }
    return sums;
}

VECTOR_KERNEL void byte_depthwise(int images, READS_BYTES(input),
                                  global const ints *restrict weights,
                                  global const Scales *restrict scales, READS_BYTES(residual),
                                  WRITES_BYTES(output), Rows rows, Window window, Rescaling rule,
                                  int padding)
{
    SEEK_BYTES(input); SEEK_BYTES(residual); SEEK_BYTES(output);
    const int pixel = own_row(rows), channels = rows.length;
    if (pixel >= images * rows.per_image)
        return;
    const Corner corner = corner_of(pixel, window);
    const bool is_usual =
        window.size_y == 3 && window.size_x == 3 && channels % LANES == 0 &&
        is_inside(corner.y, corner.x, window) &&
        is_inside(corner.y + 2 * window.dilation_y, corner.x + 2 * window.dilation_x, window);
    const int origin = pixel_under(corner, 0, 0, window) * channels;

    // The bias counts the padding in every cell, so only cells on the map are left to add.
    FOR_OWN_VECTORS(channel, rows) {
        const int remaining = channels - channel, vector = channel / LANES;
        global const ints *own = weights + vector * window.size_y * window.size_x;
        uints sums = as_uints(scales[vector].bias);
        if (is_usual)
            sums += sum_3x3(input + origin + channel, own, channels, window, padding);
        else
            sums += sum_cells(input + channel, own, channels, window, padding, corner, remaining);
        finish_vector(as_ints(sums), scales[vector], rule, residual, output,
                      pixel * channels + channel, remaining);
    }
}
