// The float32 `scale_lines` and then `quantize`, without storing the floats.

INLINE bytes quantize_pixels(bytes pixels, floats scale, floats offset, float factor, int zero)
{
    return round_to_bytes(scale_vector(convert_floats(pixels), scale, offset) * factor, zero);
}

VECTOR_KERNEL void quantize_lines(int images, global const uchar *restrict input,
                                  global const float *restrict scales,
                                  global const float *restrict offsets, WRITES_BYTES(output),
                                  Rows rows, float factor, int zero)
{
    SEEK_BYTES(output);
    const int line = own_row(rows), length = rows.length;
    if (line >= images * rows.per_image)
        return;
    const floats scale = load_aligned(scales), offset = load_aligned(offsets);
    input += (long)line * length;
    output += (long)line * length;
    int at = 0;
    for (; at + LANES <= length; at += STEP)
        store_vector(quantize_pixels(load_vector(input + at), scale, offset, factor, zero),
                     output + at);
    const bytes last = load_bytes(input + at, length - at);
    store_bytes(quantize_pixels(last, scale, offset, factor, zero), output + at, length - at);
}
