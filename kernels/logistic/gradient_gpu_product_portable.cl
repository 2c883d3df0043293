// The product step of gradient_gpu_common.cl in plain float32 arithmetic. Each work-item loads the
// two lines of values and the two lines of factors that meet in its part of the result.

typedef struct {
    float16 first, second;
} Values, Factors;

#if BYTE_ROWS
typedef uchar Stored;
#else
typedef float Stored;
#endif

INLINE float16 line_of_values(__local const Chunk *line) {
    return convert_float16(vload16(0, (__local const Stored *)line));
}

INLINE Values load_values(__local const Chunk *array, int corner, const int stride) {
    const Values values = {line_of_values(array + corner + QUAD * stride),
                           line_of_values(array + corner + (QUAD + 8) * stride)};
    return values;
}

INLINE float8 pairs_of_four_rows(__local const Chunk *top, const int stride) {
    return (float8)(convert_float2(vload2(QUAD, (__local const Stored *)top)),
                    convert_float2(vload2(QUAD, (__local const Stored *)(top + stride))),
                    convert_float2(vload2(QUAD, (__local const Stored *)(top + 2 * stride))),
                    convert_float2(vload2(QUAD, (__local const Stored *)(top + 3 * stride))));
}

INLINE Values load_transposed_values(__local const Chunk *array, int corner, const int stride) {
    __local const Chunk *top = array + corner;
    const float16 upper = (float16)(pairs_of_four_rows(top, stride),
                                    pairs_of_four_rows(top + 4 * stride, stride));
    const float16 lower = (float16)(pairs_of_four_rows(top + 8 * stride, stride),
                                    pairs_of_four_rows(top + 12 * stride, stride));
    const Values values = {(float16)(upper.even, lower.even), (float16)(upper.odd, lower.odd)};
    return values;
}

INLINE void store_coefficient(FACTOR_SPACE Chunk *line, int feature, float coefficient) {
    ((FACTOR_SPACE float *)line)[feature] = coefficient;
}

INLINE void store_residual(FACTOR_SPACE Chunk *line, int row, float residual) {
    ((FACTOR_SPACE float *)line)[row] = residual;
}

// Only `outputs` lines exist. The results for the others mean nothing.
INLINE Factors load_factors(__local const Chunk *array, int corner, const int stride,
                            const int outputs) {
    __local const Chunk *top = array + corner;
    const int first = min(2 * QUAD_ITEM, outputs - 1), second = min(first + 1, outputs - 1);
    const Factors factors = {vload16(0, (__local const float *)(top + first * stride)),
                             vload16(0, (__local const float *)(top + second * stride))};
    return factors;
}

INLINE float dot16(float16 a, float16 b) {
    const float2 sum = a.s01 * b.s01 + a.s23 * b.s23 + a.s45 * b.s45 + a.s67 * b.s67 +
                       a.s89 * b.s89 + a.sab * b.sab + a.scd * b.scd + a.sef * b.sef;
    return sum.x + sum.y;
}

// The sum of one output's 16 factors.
INLINE float sum_of_factors(__local const Chunk *step) {
    return dot16(vload16(0, (__local const float *)step), (float16)1.0f);
}

#define TERMS 1

INLINE float4 plus_term(const int term, Values values, Factors factors, float4 sum) {
    return sum +
           (float4)(dot16(values.first, factors.first), dot16(values.first, factors.second),
                    dot16(values.second, factors.first), dot16(values.second, factors.second));
}

INLINE float4 finished(float4 sum, const int outputs) {
    return sum;
}
