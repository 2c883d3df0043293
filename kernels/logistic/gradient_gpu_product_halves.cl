// The product step of gradient_gpu_common.cl on tensor cores, for moderate problems (problem.py).
//
// A float32 is the sum of two float16s, to 22 bits, if it is within their range:
//
//     v * f = high(v) * high(f) + high(v) * low(f) + low(v) * high(f)
//
// That is three instructions, and two for a byte, which has no low part. Float rows are split once,
// when they are loaded, so a step only reads them. A factor's low part is stored LOW_SCALE times
// too large, which keeps the digits of tiny residuals. Where a step has at most four outputs, their
// two parts go side by side in its eight columns, and save an instruction.
//
// Both products take a step's even features first.

typedef struct {
    uint4 high, low;
    uint4 shrunk;  // high / LOW_SCALE
} Values;

// Stored as two chunks of each.
typedef struct {
    uint2 high, low;
    bool side_by_side;  // all in `high`
} Factors;

#define LOW_SCALE 2048.0f
#define SIDE_BY_SIDE_OUTPUTS 4

// Stores a number as float16 in the two chunks from `chunk`, and returns what rounding left out.
INLINE float store_f16(Place place, const int chunk, float number) {
    const uint bits = f16_pair(number, 0.0f);
    store_16_bits(place, chunk, bits);
    return number - from_f16_pair(bits).x;
}

INLINE void store_factor(Place place, float factor) {
    store_f16(place, 2, LOW_SCALE * store_f16(place, 0, factor));
}

// The caller has scaled the coefficient.
INLINE void store_coefficient(FACTOR_SPACE Chunk *line, uint feature, float coefficient) {
    store_factor(even_first_place(line, feature), coefficient);
}

INLINE void store_residual(FACTOR_SPACE Chunk *line, uint row, float residual) {
    store_factor(residual_place(line, row), residual * (1.0f / RESIDUAL_UNIT));
}

INLINE Factors load_factors(__local const Chunk *array, int corner, const int stride,
                            const int outputs) {
    if (outputs <= SIDE_BY_SIDE_OUTPUTS) {
        const int line = corner + min(LANE % 4, outputs - 1) * stride, part = LANE % 8 / 4;
        const uint2 parts = load_two_matrices(array, line + 2 * part + LANE / 8 % 2);
        const Factors factors = {parts, (uint2)0, true};
        return factors;
    }
    const int line = corner + line_to_load(outputs) * stride;
    const uint4 parts = load_four_matrices(array, line + LANE / 8);
    const Factors factors = {parts.lo, parts.hi, false};
    return factors;
}

INLINE float sum_of_f16(Chunk chunk) {
    const float2 sum = (from_f16_pair(chunk.x) + from_f16_pair(chunk.y)) +
                       (from_f16_pair(chunk.z) + from_f16_pair(chunk.w));
    return sum.x + sum.y;
}

// The sum of one output's 16 residuals.
INLINE float sum_of_factors(__local const Chunk *step) {
    const float low = sum_of_f16(step[2]) + sum_of_f16(step[3]);
    return RESIDUAL_UNIT * (sum_of_f16(step[0]) + sum_of_f16(step[1]) + low * (1.0f / LOW_SCALE));
}

INLINE uint4 scaled(uint4 pairs, const uint factors) {
    return (uint4)(f16_products(pairs.x, factors), f16_products(pairs.y, factors),
                   f16_products(pairs.z, factors), f16_products(pairs.w, factors));
}

#if BYTE_ROWS

// Read as float16, the bits 0x00nn are nn * 2^-24, and LOW_SCALE times that is nn / 2^13.
INLINE Values from_bytes(uint4 widened) {
    const uint low_scale = 0x68006800;
    const Values values = {scaled(widened, low_scale), (uint4)0, widened};
    return values;
}

INLINE Values load_values(__local const Chunk *array, int corner, const int stride) {
    return from_bytes(load_widened_bytes(array, corner, stride));
}

INLINE Values load_transposed_values(__local const Chunk *array, int corner, const int stride) {
    return from_bytes(load_transposed_widened_bytes(array, corner, stride));
}

#else

INLINE Chunk f16_chunk(float8 numbers) {
    return (Chunk)(f16_pair(numbers.s0, numbers.s1), f16_pair(numbers.s2, numbers.s3),
                   f16_pair(numbers.s4, numbers.s5), f16_pair(numbers.s6, numbers.s7));
}

INLINE float8 from_f16_chunk(Chunk chunk) {
    return (float8)(from_f16_pair(chunk.x), from_f16_pair(chunk.y), from_f16_pair(chunk.z),
                    from_f16_pair(chunk.w));
}

// Replaces each step of float32s by chunks of even highs, odd highs, even lows and odd lows.
__kernel void split_values(__global float16 *values, long steps) {
    const long step = get_global_id(0);
    if (step >= steps)
        return;
    const float16 whole = values[step] * (1.0f / VALUE_UNIT);
    const Chunk even = f16_chunk(whole.even), odd = f16_chunk(whole.odd);
    values[step] = as_float16((uint16)(even, odd, f16_chunk(whole.even - from_f16_chunk(even)),
                                       f16_chunk(whole.odd - from_f16_chunk(odd))));
}

INLINE Values from_parts(uint4 high, uint4 low) {
    const uint over_low_scale = 0x10001000;
    const Values values = {high, low, scaled(high, over_low_scale)};
    return values;
}

INLINE Values load_values(__local const Chunk *array, int corner, const int stride) {
    const int chunk = corner + LANE % 16 * stride + LANE / 16;
    return from_parts(load_four_matrices(array, chunk), load_four_matrices(array, chunk + 2));
}

INLINE Values load_transposed_values(__local const Chunk *array, int corner, const int stride) {
    const int chunk = corner + (LANE / 16 * 8 + LANE % 8) * stride + LANE / 8 % 2;
    return from_parts(load_four_transposed_matrices(array, chunk),
                      load_four_transposed_matrices(array, chunk + 2));
}

#endif

#define TERMS (BYTE_ROWS ? 2 : 3)

INLINE float4 plus_term(const int term, Values values, Factors factors, float4 sum) {
    if (term == TERMS - 1)
        return mma_f16(values.high, factors.high, sum);
    if (term == TERMS - 2)
        return factors.side_by_side ? sum : mma_f16(values.shrunk, factors.low, sum);
    return mma_f16(values.low, factors.high, sum);
}

// Right for the first two work-items of a quad, whose next two hold the low parts.
INLINE float4 finished(float4 sum, const int outputs) {
    if (outputs > SIDE_BY_SIDE_OUTPUTS)
        return sum;
    const float4 low = (float4)(from_partner(sum.x, 2, 0), from_partner(sum.y, 2, 0),
                                from_partner(sum.z, 2, 0), from_partner(sum.w, 2, 0));
    return sum + low * (1.0f / LOW_SCALE);
}
