// Layers that pass through float32, with one rounding in each operation.

INLINE bytes round_to_bytes(floats values, int zero)
{
    // Bounded first, so that the conversion is defined. NaN fails the first test.
    const float low = -zero, high = 255 - zero;
    values = values > low ? values : low;
    values = values < high ? values : high;
    // PoCL's rint takes 20 instructions. This sum has no bits for a fraction, so it rounds as well.
    const float rounder = 0x1.8p23f;
    const ints whole =
        ON_GPU ? convert_ints(rint(values)) : as_ints(values + rounder) - as_int(rounder);
    return convert_bytes(whole + zero);
}

VECTOR_KERNEL void quantize(int images, READS(input), WRITES_BYTES(output), Rows rows,
                            float factor, int zero)
{
    SEEK(input); SEEK_BYTES(output);
    const int row = own_row(rows);
    if (row >= images * rows.per_image)
        return;
    FOR_OWN_VECTORS(at, rows) {
        const int place = row * rows.length + at, remaining = rows.length - at;
        const floats values = load_some(input + place, remaining);
        store_bytes(round_to_bytes(values * factor, zero), output + place, remaining);
    }
}

VECTOR_KERNEL void dequantize(int images, READS_BYTES(input), WRITES(output), Rows rows,
                              float scale, int zero)
{
    SEEK_BYTES(input); SEEK(output);
    const int row = own_row(rows);
    if (row >= images * rows.per_image)
        return;
    FOR_OWN_VECTORS(at, rows) {
        const int place = row * rows.length + at, remaining = rows.length - at;
        const ints values = convert_ints(load_bytes(input + place, remaining)) - zero;
        store_some(convert_floats(values) * scale, output + place, remaining);
    }
}

// A row is one pixel.
VECTOR_KERNEL void byte_response_norm(int images, READS_BYTES(input), WRITES_BYTES(output),
                                      Rows rows, global const float *restrict factors, int size,
                                      int zero, int shift, int output_zero)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int pixel = own_row(rows), channels = rows.length;
    if (pixel >= images * rows.per_image)
        return;
    input += pixel * channels;
    output += pixel * channels;

    FOR_OWN_VECTORS(first, rows) {
        float scaled[LANES] = {0.0f};
        ROLLED(lane, min(LANES, channels - first)) {
            const int channel = first + lane, last = min(channel + size / 2, channels - 1);
            int squares = 0;
            for (int other = max(0, channel - (size - 1) / 2); other <= last; ++other)
                squares += (input[other] - zero) * (input[other] - zero);
            scaled[lane] = (float)(input[channel] - zero) * factors[squares >> shift];
        }
        store_bytes(round_to_bytes(vload_lanes(0, scaled), output_zero), output + first,
                    channels - first);
    }
}
