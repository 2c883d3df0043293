// A convolution in which each channel has its own window of weights: [cell][vector of channels].
// A row is one output pixel.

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
    const int vectors = (channels + LANES - 1) / LANES;
    const Corner corner = corner_of(pixel, window);
    const Cells cells = cells_inside(corner, window);

    // The bias counts the padding in every cell, so only cells on the map are left to add.
    FOR_OWN_VECTORS(channel, rows) {
        const int remaining = channels - channel, vector = channel / LANES;
        uints sums = as_uints(scales[vector].bias);
        for (int i = cells.top; i < cells.bottom; ++i) {
            for (int j = cells.left; j < cells.right; ++j) {
                const int from = pixel_under(corner, i, j, window) * channels + channel;
                const ints values = convert_ints(load_bytes(input + from, remaining)) - padding;
                sums += as_uints(values * weights[(i * window.size_x + j) * vectors + vector]);
            }
        }
        finish_vector(as_ints(sums), scales[vector], rule, residual, output,
                      pixel * channels + channel, remaining);
    }
}
