// A 1 x 1 expansion, if there is one, then a 3 x 3 depthwise layer and a 1 x 1 projection. A
// work-item takes a band of lines through all three, and the maps between them stay on its stack.
//
// ROOM  bytes that hold a band of both those maps

// A 1 x 1 layer. An expansion that is not there has no outputs.
typedef struct {
    int inputs, outputs;
    Rescaling rule;
} Stage;

// From `weights` on, the arguments are those of `byte_depthwise_3x3`.
VECTOR_KERNEL void byte_block(int images, READS_BYTES(input), READS_BYTES(residual),
                              WRITES_BYTES(output), global const ints *expansion_weights,
                              global const Scales *expansion_scales, Stage expansion,
                              global const ints *projection_weights,
                              global const Scales *projection_scales, Stage projection,
                              global const ints *restrict weights,
                              global const Scales *restrict scales, Window window, Rescaling rule,
                              int channels, global const uchar *restrict padding)
{
    SEEK_BYTES(input); SEEK_BYTES(residual); SEEK_BYTES(output);
    const long band = get_global_id(0), bands = get_global_size(0), image = get_global_id(1);
    if (image >= images)
        return;
    const int first = window.output_height * band / bands;
    const int lines = window.output_height * (band + 1) / bands - first;
    const int corner = first * window.stride_y - window.pad_top, top = max(0, corner);
    const int bottom = min(window.height, corner + (lines - 1) * window.stride_y + 3);
    const long input_line = (long)window.width * expansion.inputs;
    const long mixed_line = window.output_width * channels;
    input += image * window.height * input_line;

    // A CPU has one address space. Unlike a buffer, the stack is in this core's cache already.
    uints room[ROOM / sizeof(uints) + 1];
    global uchar *mixed = (global uchar *)(size_t)room;
    global uchar *wide = mixed + (lines * mixed_line + PACKED - 1) / PACKED * PACKED;

    // A loop, so that the product is compiled once.
    ROLLED(is_last, 2) {
        if (is_last) {
            global const uchar *map =
                expansion.outputs ? wide - top * window.width * channels : input;
            ROLLED(i, lines)
                depthwise_line(map, corner + i * window.stride_y, window, channels, weights, scales,
                               rule, padding, mixed + i * mixed_line);
        }
        const Stage stage = is_last ? projection : expansion;
        const int pixels = is_last ? lines * window.output_width : (bottom - top) * window.width;
        const long start = is_last * (image * window.output_height + first) * window.output_width;
        for (int channel = 0; channel < stage.outputs; channel += PANEL) {
            const long vector = channel / LANES, quads = stage.inputs / 4;
            multiply_pixels(is_last ? mixed : input + top * input_line, pixels,
                            (is_last ? projection_weights : expansion_weights) + vector * quads,
                            (is_last ? projection_scales : expansion_scales) + vector,
                            min(PANEL, stage.outputs - channel), quads, stage.inputs, stage.outputs,
                            stage.rule, residual, is_last ? output : wide,
                            start * stage.outputs + channel);
        }
    }
}
