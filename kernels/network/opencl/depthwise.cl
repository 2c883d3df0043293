// A convolution in which each channel has its own window of weights: [size_y][size_x][channels].
// A row is one output pixel.

VECTOR_KERNEL void depthwise(int images, READS(input), global const float *restrict weights,
                             global const float *restrict bias, READS(residual), WRITES(output),
                             Rows rows, Window window, int has_residual, Activation activation)
{
    SEEK(input); SEEK(residual); SEEK(output);
    const int pixel = own_row(rows), channels = rows.length;
    if (pixel >= images * rows.per_image)
        return;
    const Corner corner = corner_of(pixel, window);
    const Cells cells = cells_inside(corner, window);

    FOR_OWN_VECTORS(channel, rows) {
        const int remaining = channels - channel;
        floats sum = load_some(bias + channel, remaining);
        for (int i = cells.top; i < cells.bottom; ++i) {
            for (int j = cells.left; j < cells.right; ++j) {
                const int from = pixel_under(corner, i, j, window) * channels + channel;
                const int weight = (i * window.size_x + j) * channels + channel;
                sum += load_some(input + from, remaining) * load_some(weights + weight, remaining);
            }
        }
        const int place = pixel * channels + channel;
        if (has_residual)
            sum += load_some(residual + place, remaining);
        store_some(activate(sum, activation), output + place, remaining);
    }
}
