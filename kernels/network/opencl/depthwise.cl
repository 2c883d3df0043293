// A convolution in which each channel has its own window of weights: [size_y][size_x][channels].
// A row is a strip of STRIP output pixels side by side, so `window` moves a strip at a time and its
// output width counts strips.
//
// SIZE_X, STRIDE_X  of the layer's own window, where it is undilated and the channels fill whole
//                   vectors; both 0 for the one program that serves every other layer. On a CPU,
//                   the last vector may overlap the one before it.

#if SIZE_X

#define SPAN ((STRIP - 1) * STRIDE_X + SIZE_X)

#define load_channels(from, remaining) (ON_GPU ? load_aligned(from) : load_some(from, LANES))

// Adds one row of the window to the sums of a strip, whose pixels share their loads.
INLINE void accumulate(floats sums[STRIP], global const TYPE_OF(input) *line, int left,
                       Window window, global const float *weights, int channels, int remaining)
{
    floats row[SIZE_X];
    UNROLLED(j, SIZE_X) row[j] = load_channels(weights + j * channels, LANES);
    UNROLLED(x, SPAN) {
        const bool is_on_map = (uint)(left + x) < (uint)window.width;
        const floats value = load_if(is_on_map, line + (left + x) * channels);
        fetch_ahead(line + (left + x + STRIP * STRIDE_X) * channels);
        UNROLLED(p, STRIP) {
            const int j = x - p * STRIDE_X;
            if (j >= 0 && j < SIZE_X)
                sums[p] += value * row[j];
        }
    }
}

#else

#define load_channels load_some

INLINE void accumulate(floats sums[STRIP], global const TYPE_OF(input) *line, int left,
                       Window window, global const float *weights, int channels, int remaining)
{
    for (int j = 0; j < window.size_x; ++j) {
        const floats weight = load_some(weights + j * channels, remaining);
        UNROLLED(p, STRIP) {
            const int x = left + p * (window.stride_x / STRIP) + j * window.dilation_x;
            if ((uint)x < (uint)window.width)
                sums[p] += weight * load_some(line + x * channels, remaining);
        }
    }
}

#endif

// Unless `mean_factor` is 0, each strip's sum times that goes to `means`.
VECTOR_KERNEL void depthwise(int images, READS(input), global const float *restrict weights,
                             global const float *restrict bias, READS(residual), WRITES(output),
                             WRITES(means), Rows rows, Window window, int output_width,
                             float mean_factor, int has_residual, Activation activation)
{
    SEEK(input); SEEK(residual); SEEK(output); SEEK(means);
    const int strip = own_row(rows), channels = rows.length;
    if (strip >= images * rows.per_image)
        return;
    const Corner corner = corner_of(strip, window);
    const Cells cells = cells_inside(corner, window);
    const int first_x = strip % window.output_width * STRIP;
    const int first_pixel = strip / window.output_width * output_width + first_x;

    FOR_OWN_VECTORS(at, rows) {
        const int channel = SIZE_X ? min(at, channels - LANES) : at;
        const int remaining = SIZE_X ? LANES : channels - channel;
        floats sums[STRIP], total = 0.0f;
        UNROLLED(p, STRIP) sums[p] = load_channels(bias + channel, remaining);
        for (int i = cells.top; i < cells.bottom; ++i) {
            const int line = corner.image * window.height + corner.y + i * window.dilation_y;
            accumulate(sums, input + (line * window.width * channels + channel), corner.x, window,
                       weights + (i * window.size_x * channels + channel), channels, remaining);
        }
        UNROLLED(p, STRIP) {
            if (first_x + p >= output_width)
                continue;
            const int place = (first_pixel + p) * channels + channel;
            if (has_residual)
                sums[p] += load_channels(residual + place, remaining);
            const floats value = activate(sums[p], activation);
            store_some(value, output + place, remaining);
            total += value;
        }
        if (mean_factor != 0.0f)
            store_some(total * mean_factor, means + (strip * channels + channel), remaining);
    }
}
