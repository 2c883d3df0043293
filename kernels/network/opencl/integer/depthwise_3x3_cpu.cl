// depthwise.cl's usual case on a CPU: a 3 x 3 window that steps 1 or 2 pixels across, and nothing
// but requantisation after the sums.
//
// A work-item computes one line of the output, PACKED channels at a time. The three cells of a
// column are the low bytes of a lane, so one quad product adds them to a window that holds the
// column. Weights are such quads too: [PACKED channels][column][4 vectors].

// The three lines that a line of the output is made from, at some of their channels.
typedef struct {
    global const uchar *starts[3];
    long step, ahead;  // bytes to the next pixel, and to the next output line's lines
    int width, count;  // pixels, and channels
    uint padding;
} Lines;

INLINE void load_column(uints quads[4], const Lines *lines, int x)
{
    FOR_QUARTERS(v) quads[v] = lines->padding;
    if ((uint)x < (uint)lines->width) {
        uints rows[3];
        UNROLLED(i, 3) rows[i] = load_packed(lines->starts[i] + x * lines->step, lines->count);
        fetch_ahead((global const float *)(lines->starts[2] + x * lines->step + lines->ahead));
        interleave(quads, rows);
    }
}

// The channels lie in the first `vectors` of the four.
INLINE void slide(Lines lines, Window window, global const ints *weights,
                  global const Scales *scales, Rescaling rule, global uchar *output,
                  const int vectors)
{
    const PackedScales packed = pack_scales(scales, vectors);
    uints columns[3][4];
    int x = -window.pad_left;
    load_column(columns[0], &lines, x++);
    load_column(columns[1], &lines, x++);
    ROLLED(pixel, window.output_width) {
        load_column(columns[2], &lines, x++);
        ints sums[4] = {0};
        FOR_FIRST(v, vectors) sums[v] = scales[v].bias;
        UNROLLED(j, 3) FOR_FIRST(v, vectors)
            sums[v] = add_products(sums[v], columns[j][v], weights[4 * j + v]);
        const uints results = rule.fits_shorts ? requantize_shorts(sums, &packed, rule, vectors)
                                               : requantize_ints(sums, 0, &packed, rule, vectors);
        store_packed(results, output, lines.count);
        output += lines.step;
        if (window.stride_x == 1) {
            UNROLLED(j, 2) FOR_FIRST(v, vectors) columns[j][v] = columns[j + 1][v];
        } else {
            FOR_FIRST(v, vectors) columns[0][v] = columns[2][v];
            load_column(columns[1], &lines, x++);
        }
    }
}

// The output line whose first window starts at line `top` of `map`. `padding` is as long as a line.
INLINE void depthwise_line(global const uchar *map, int top, Window window, int channels,
                           global const ints *weights, global const Scales *scales, Rescaling rule,
                           global const uchar *padding, global uchar *output)
{
    const long line_bytes = (long)window.width * channels;
    Lines lines = {{0}, channels, window.stride_y * line_bytes, window.width, PACKED,
                   padding[0] * 0x01010101u};
    UNROLLED(i, 3) {
        const int y = top + i * window.dilation_y;
        lines.starts[i] = is_inside(y, 0, window) ? map + y * line_bytes : padding;
    }
    int left = channels;
    for (; left >= PACKED; left -= PACKED, weights += 12, scales += 4, output += PACKED) {
        slide(lines, window, weights, scales, rule, output, 4);
        UNROLLED(i, 3) lines.starts[i] += PACKED;
    }
    for (; left > 0; left -= PACKED / 2, weights += 2, scales += 2, output += PACKED / 2) {
        lines.count = min(left, PACKED / 2);
        slide(lines, window, weights, scales, rule, output, 2);
        UNROLLED(i, 3) lines.starts[i] += PACKED / 2;
    }
}

VECTOR_KERNEL void byte_depthwise_3x3(int images, READS_BYTES(input), WRITES_BYTES(output),
                                      global const ints *restrict weights,
                                      global const Scales *restrict scales, Window window,
                                      Rescaling rule, int channels,
                                      global const uchar *restrict padding)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int first_pixel = (int)get_global_id(0) * window.output_width;
    const Corner corner = corner_of(first_pixel, window);
    if (corner.image < images)
        depthwise_line(input + (long)corner.image * window.height * window.width * channels,
                       corner.y, window, channels, weights, scales, rule, padding,
                       output + (long)first_pixel * channels);
}
