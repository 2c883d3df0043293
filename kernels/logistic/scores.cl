// Scores for prediction, in float64: scores[row][k] = parameters[k] . [values[row], 1].
//
// Reading the rows takes longer than this does, so it is plain, and compiled once for any shape.
// VALUE is the rows' type.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable

__kernel void scores(__global const VALUE *values, int rows, int features,
                     __global const double *parameters, int outputs, __global double *result) {
    const size_t at = get_global_id(0);
    if (at >= (size_t)rows * outputs)
        return;
    __global const VALUE *row = values + at / outputs * features;
    __global const double *coefficients = parameters + at % outputs * (features + 1);

    const int vectors = features / 16;
    double16 lanes = 0.0;
    for (int v = 0; v < vectors; v++)
        lanes += convert_double16(vload16(v, row)) * vload16(v, coefficients);
    const double8 eight = lanes.lo + lanes.hi;
    const double4 four = eight.lo + eight.hi;
    double sum = (four.x + four.z) + (four.y + four.w);
    for (int j = vectors * 16; j < features; j++)
        sum += row[j] * coefficients[j];
    result[at] = sum + coefficients[features];
}
