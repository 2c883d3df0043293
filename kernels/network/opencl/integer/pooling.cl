// The largest or the mean byte of each window. A row is one output pixel.

VECTOR_KERNEL void byte_max(int images, READS_BYTES(input), WRITES_BYTES(output), Rows rows,
                            Window window)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int pixel = own_row(rows), channels = rows.length;
    if (pixel >= images * rows.per_image)
        return;
    const Corner corner = corner_of(pixel, window);
    const Cells cells = cells_inside(corner, window);

    FOR_OWN_VECTORS(channel, rows) {
        bytes largest = 0;
        for (int i = cells.top; i < cells.bottom; ++i) {
            for (int j = cells.left; j < cells.right; ++j) {
                const int from = pixel_under(corner, i, j, window) * channels + channel;
                largest = max(largest, load_bytes(input + from, channels - channel));
            }
        }
        store_bytes(largest, output + (pixel * channels + channel), channels - channel);
    }
}

VECTOR_KERNEL void byte_mean(int images, READS_BYTES(input), WRITES_BYTES(output), Rows rows,
                             Window window, global const int *restrict multipliers, int zero,
                             Narrowing narrowing)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int pixel = own_row(rows), channels = rows.length;
    if (pixel >= images * rows.per_image)
        return;
    const Corner corner = corner_of(pixel, window);
    const Cells cells = cells_inside(corner, window);
    const int multiplier = multipliers[pixel % rows.per_image];

    FOR_OWN_VECTORS(channel, rows) {
        ints sums = 0;
        for (int i = cells.top; i < cells.bottom; ++i) {
            for (int j = cells.left; j < cells.right; ++j) {
                const int from = pixel_under(corner, i, j, window) * channels + channel;
                sums += convert_ints(load_bytes(input + from, channels - channel)) - zero;
            }
        }
        store_bytes(narrow(sums * multiplier, narrowing), output + (pixel * channels + channel),
                    channels - channel);
    }
}
