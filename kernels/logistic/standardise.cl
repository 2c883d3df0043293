// From stored rows to a pack's: centred and scaled in float64, rounded, and padded with zeros.
//
// VALUE is the stored type, and PACKED the pack's. The bits are those of `Scaling.rounded`.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

#define LANES 8
#define CONVERTER(type) convert_##type##8
#define CONVERTED(type, values) CONVERTER(type)(values)

// Dimension 0 shares out the strips of 8 columns, and dimension 1 the bands of rows.
__kernel void standardise(__global const VALUE *stored, long first_value, int rows, int width,
                          __global const double *centre, __global const double *reciprocals,
                          __global PACKED *pack, int first_row, int padded_rows, int padded_width,
                          int band_rows) {
    const int band = get_global_id(1) * band_rows;
    const int start = get_global_id(0) * LANES, stride = get_global_size(0) * LANES;
    for (int row = band; row < min(band + band_rows, padded_rows); row++) {
        __global const VALUE *from = stored + first_value + (size_t)min(row, rows - 1) * width;
        __global PACKED *to = pack + ((size_t)first_row + row) * padded_width;
        const int filled = row < rows ? width : 0;
        int at = start;
        for (; at + LANES <= filled; at += stride) {
            const double8 centred = convert_double8(vload8(0, from + at)) - vload8(0, centre + at);
            vstore8(CONVERTED(PACKED, centred * vload8(0, reciprocals + at)), 0, to + at);
        }
        for (; at < padded_width; at += stride)
            for (int j = at; j < min(at + LANES, padded_width); j++)
                to[j] = j < filled ? (PACKED)((from[j] - centre[j]) * reciprocals[j]) : 0;
    }
}
