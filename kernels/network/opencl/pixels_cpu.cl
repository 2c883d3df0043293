// rearrange.cl's `scale_pixels` on a CPU, where the network keeps the pixels in their places. A
// vector takes as many whole pixels as fit, and the next one overwrites its other lanes.
//
// CHANNELS  in a pixel, at most LANES
// SOURCES   for each lane, the byte that it is made from

#define STEP (LANES / CHANNELS * CHANNELS)

INLINE floats scale_vector(floats pixels, floats scale, floats offset)
{
#pragma OPENCL FP_CONTRACT OFF  // Round twice, as NumPy does: bytes and floats then agree exactly.
    return shuffle(pixels, (JOIN(uint, LANES))(SOURCES)) * scale + offset;
}

// `scales` and `offsets` have a value for each lane. A row is one line of an image.
VECTOR_KERNEL void scale_lines(int images, global const uchar *restrict input,
                               global const float *restrict scales,
                               global const float *restrict offsets, WRITES(output), Rows rows)
{
#pragma OPENCL FP_CONTRACT OFF
    SEEK(output);
    const int line = own_row(rows), length = rows.length;
    if (line >= images * rows.per_image)
        return;
    const floats scale = load_aligned(scales), offset = load_aligned(offsets);
    input += (long)line * length;
    output += (long)line * length;
    int at = 0;
    for (; at + LANES <= length; at += STEP) {
        const floats values = JOIN(convert_float, LANES)(vload_lanes(0, input + at));
        store_floats(scale_vector(values, scale, offset), output + at);
    }
    const int lane_sources[LANES] = {SOURCES};
    ROLLED(lane, length - at)
        output[at + lane] = input[at + lane_sources[lane]] * scales[lane] + offsets[lane];
}
