// A product reads its input UNIT bytes at a time. Where a group's channels do not fill whole units,
// as in a three-channel stem, this first gathers each row of every window into a padded run:
// [image][input line][output column][group][run]. The product's window is then one cell wide.
//
// UNIT  4 or 16

typedef JOIN(uchar, UNIT) unit;

typedef struct {
    int groups, inputs;  // `inputs` channels in each group
    int run;             // bytes; those past the window's row meet zero weights, so may be anything
    int sharers;         // work-items that take turns at a line's output columns
    int padding;
} Unfolding;

INLINE void gather_run(global const uchar *line, int left, global uchar *run, Window window,
                       Unfolding unfolding)
{
    const int channels = unfolding.groups * unfolding.inputs;
    int cell = 0, channel = 0;
    for (int at = 0; at < unfolding.run; at += UNIT) {
        uchar values[UNIT];
        UNROLLED(i, UNIT) {
            const int x = left + cell * window.dilation_x;
            values[i] = (uint)x < window.width ? line[x * channels + channel] : unfolding.padding;
            channel = channel + 1 < unfolding.inputs ? channel + 1 : 0;
            cell += channel == 0;
        }
        *(global unit *)(run + at) = JOIN(vload, UNIT)(0, values);
    }
}

VECTOR_KERNEL void unfold(int images, READS_BYTES(input), WRITES_BYTES(output), Window window,
                          Unfolding unfolding)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int line = (int)get_global_id(0) / unfolding.sharers;
    if (line >= images * window.height)
        return;
    const int groups = unfolding.groups, channels = groups * unfolding.inputs, run = unfolding.run;
    const bool cells_adjoin = groups == 1 && window.dilation_x == 1;
    input += (long)line * window.width * channels;
    output += (long)line * window.output_width * groups * run;

    for (int column = (int)get_global_id(0) % unfolding.sharers; column < window.output_width;
         column += unfolding.sharers) {
        const int left = column * window.stride_x - window.pad_left;
        global uchar *runs = output + column * groups * run;
        if (cells_adjoin && left >= 0 && run <= (window.width - left) * channels) {
            ROLLED(i, run / UNIT)
                ((global unit *)runs)[i] = JOIN(vload, UNIT)(i, input + left * channels);
        } else {
            for (int group = 0; group < groups; ++group)
                gather_run(input + group * unfolding.inputs, left, runs + group * run, window,
                           unfolding);
        }
    }
}
