// depthwise.cl's usual case on a CPU: a 3 x 3 window that steps 1 or 2 pixels across, whole vectors
// of channels, and nothing but requantisation after the sums.
//
// A work-item computes one line of the output, a vector of channels at a time. The three cells of a
// window's column are the low bytes of a lane, so one quad product multiplies them, and the next
// windows use the column again. Weights are such quads too: [vector of channels][column].

// The three lines of the input that a line of the output is made from.
typedef struct {
    global const uchar *lines[3];  // off the map, the nearest line on it
    uint on_map;                   // ones in the bytes of the lines that are on it
    uint padding;                  // in every byte
    int width, channels;
} Band;

INLINE uints column_at(Band band, int x, int channel)
{
    if ((uint)x >= (uint)band.width)
        return band.padding;
    const long place = (long)x * band.channels + channel;
    uints cells = 0;
    UNROLLED(i, 3) cells |= as_uints(convert_ints(load_vector(band.lines[i] + place))) << 8 * i;
    return (cells & band.on_map) | (band.padding & ~band.on_map);
}

INLINE void slide(Band band, int channel, const int stride, Window window,
                  global const ints *weights, Scales scales, Rescaling rule, global uchar *output)
{
    const int kept = 3 - stride;
    int x = -window.pad_left;
    ints quads[3];
    uints columns[3];
    UNROLLED(j, 3) quads[j] = weights[j];
    UNROLLED(j, 3) columns[j] = j < stride ? 0 : column_at(band, x++, channel);
    ROLLED(pixel, window.output_width) {
        ints sums = scales.bias;
        UNROLLED(j, 3) {
            columns[j] = j < kept ? columns[j + stride] : column_at(band, x++, channel);
            sums = add_products(sums, columns[j], quads[j]);
        }
        store_vector(requantize(sums, (bytes)0, scales, rule), output + channel);
        output += band.channels;
    }
}

VECTOR_KERNEL void byte_depthwise_3x3(int images, READS_BYTES(input),
                                      global const ints *restrict weights,
                                      global const Scales *restrict scales, WRITES_BYTES(output),
                                      Window window, Rescaling rule, int channels, int padding)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int first_pixel = (int)get_global_id(0) * window.output_width;
    const Corner corner = corner_of(first_pixel, window);
    Band band = {.padding = padding * 0x01010101u, .width = window.width, .channels = channels};
    UNROLLED(i, 3) {
        const int y = corner.y + i * window.dilation_y;
        const long line = corner.image * window.height + clamp(y, 0, window.height - 1);
        band.lines[i] = input + line * window.width * channels;
        band.on_map |= is_inside(y, 0, window) ? 0xffu << 8 * i : 0;
    }
    output += (long)first_pixel * channels;
    ROLLED(vector, channels / LANES) {
        global const ints *own = weights + 3 * vector;
        if (window.stride_x == 1)
            slide(band, vector * LANES, 1, window, own, scales[vector], rule, output);
        else
            slide(band, vector * LANES, 2, window, own, scales[vector], rule, output);
    }
}
