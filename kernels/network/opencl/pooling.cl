// The largest or the mean value of each window. A row is one output pixel.

#define PIXELS_AHEAD 16

INLINE int mean_divisor(Corner corner, Cells cells, Window window, int count_padding)
{
    if (!count_padding)
        return (cells.bottom - cells.top) * (cells.right - cells.left);
    const int bottom = window.height + window.pad_bottom, right = window.width + window.pad_right;
    return cells_before(bottom, corner.y, window.size_y, window.dilation_y) *
           cells_before(right, corner.x, window.size_x, window.dilation_x);
}

VECTOR_KERNEL void pool(int images, READS(input), WRITES(output), Rows rows, Window window,
                        int is_mean, int count_padding)
{
    SEEK(input); SEEK(output);
    const int pixel = own_row(rows), channels = rows.length;
    if (pixel >= images * rows.per_image)
        return;
    const Corner corner = corner_of(pixel, window);
    const Cells cells = cells_inside(corner, window);

    FOR_OWN_VECTORS(channel, rows) {
        const int remaining = channels - channel;
        floats result = is_mean ? 0.0f : -INFINITY;
#if HAS_HALVES
        // Halves wait less on memory than on each other. A cell that is read twice does no harm.
        if (!is_mean && window.size_y <= 3 && window.size_x <= 3 && channels % LANES == 0 &&
            cells.top < cells.bottom && cells.left < cells.right) {
            UNROLLED(i, 3) UNROLLED(j, 3) {
                const int from = pixel_under(corner, min(cells.top + i, cells.bottom - 1),
                                             min(cells.left + j, cells.right - 1), window);
                if (max(i, j) < 2 || max(window.size_y, window.size_x) == 3)
                    result = larger(result, load_aligned(input + (from * channels + channel)));
            }
            store_some(result, output + (pixel * channels + channel), LANES);
            continue;
        }
#endif
        for (int i = cells.top; i < cells.bottom; ++i) {
            for (int j = cells.left; j < cells.right; ++j) {
                const int from = pixel_under(corner, i, j, window) * channels + channel;
                const floats value = load_some(input + from, remaining);
                fetch_ahead(input + from + PIXELS_AHEAD * channels);
                result = is_mean ? result + value : larger(result, value);
            }
        }
        if (is_mean)
            result /= (float)mean_divisor(corner, cells, window, count_padding);
        store_some(result, output + (pixel * channels + channel), remaining);
    }
}
