// Local response normalisation. A row is one pixel.

// The vector that starts at channel `first`, with 0 for channels that do not exist.
INLINE floats load_neighbours(global const float *row, int first, int channels)
{
    if (first >= 0 && first + LANES <= channels)
        return vload_lanes(0, row + first);
    float lanes[LANES];
    for (int lane = 0; lane < LANES; ++lane)
        lanes[lane] = (uint)(first + lane) < (uint)channels ? row[first + lane] : 0.0f;
    return vload_lanes(0, lanes);
}

VECTOR_KERNEL void response_norm(int images, READS(input), WRITES(output), Rows rows, int size,
                                 float scale, float beta, float bias)
{
    SEEK(input); SEEK(output);
    const int pixel = own_row(rows), channels = rows.length;
    if (pixel >= images * rows.per_image)
        return;
    input += pixel * channels;
    output += pixel * channels;

    FOR_OWN_VECTORS(channel, rows) {
        floats squares = 0.0f;
        for (int shift = -((size - 1) / 2); shift <= size / 2; ++shift) {
            const floats neighbours = load_neighbours(input, channel + shift, channels);
            squares += neighbours * neighbours;
        }
        // Nearly every network has beta = 0.75, and two roots are far cheaper than pow.
        const floats base = bias + scale * squares, root = sqrt(base);
        const floats divisor = beta == 0.75f ? root * sqrt(root) : pow(base, (floats)beta);
        const int remaining = channels - channel;
        store_some(load_some(input + channel, remaining) / divisor, output + channel, remaining);
    }
}
