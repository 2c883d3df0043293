// The product step of gradient_gpu_common.cl on tensor cores, for any uint8 rows.
//
// A byte is exact in bfloat16, and a float32 factor is the sum of three. Where a step has at most
// two outputs, their three parts go side by side in its eight columns and take one instruction.

typedef uint4 Values;

// Stored as two chunks of each.
typedef struct {
    uint2 high, middle, low;
    bool side_by_side;  // all in `high`
} Factors;

// Values come out of `bytes_to_bf16` this much too small, and factors make up for it.
#define FACTOR_SCALE 64.0f

INLINE void store_factor(Place place, float factor) {
    const float rest = store_bf16(place, 0, factor * FACTOR_SCALE);
    store_bf16(place, 4, store_bf16(place, 2, rest));
}

INLINE void store_coefficient(FACTOR_SPACE Chunk *line, uint feature, float coefficient) {
    store_factor(even_first_place(line, feature), coefficient);
}

INLINE void store_residual(FACTOR_SPACE Chunk *line, uint row, float residual) {
    store_factor(residual_place(line, row), residual);
}

INLINE Factors load_factors(__local const Chunk *array, int corner, const int stride,
                            const int outputs) {
    if (outputs <= 2) {
        const int line = corner + min(LANE % 2, outputs - 1) * stride, part = min(LANE % 8 / 2, 2);
        const uint2 parts = load_two_matrices(array, line + 2 * part + LANE / 8 % 2);
        const Factors factors = {parts, (uint2)0, (uint2)0, true};
        return factors;
    }
    const int line = corner + line_to_load(outputs) * stride;
    const uint4 larger = load_four_matrices(array, line + LANE / 8);
    const uint2 low = load_two_matrices(array, line + 4 + LANE / 8 % 2);
    const Factors factors = {larger.lo, larger.hi, low, false};
    return factors;
}

// The sum of one output's 16 factors.
INLINE float sum_of_factors(__local const Chunk *step) {
    return sum_of_four(fold_bf16(step + 4) + fold_bf16(step + 2) + fold_bf16(step)) / FACTOR_SCALE;
}

// Read as bfloat16, the bits 0x00nn are nn * 2^-133, subnormal or not, and the largest power of
// two brings that to nn / 64.
INLINE uint bytes_to_bf16(uint pair) {
    const uint two_to_127 = 0x7f007f00, minus_zero = 0x80008000;
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(two_to_127), "r"(minus_zero));
    return pair;
}

INLINE Values from_bytes(uint4 widened) {
    return (uint4)(bytes_to_bf16(widened.x), bytes_to_bf16(widened.y), bytes_to_bf16(widened.z),
                   bytes_to_bf16(widened.w));
}

INLINE Values load_values(__local const Chunk *array, int corner, const int stride) {
    return from_bytes(load_widened_bytes(array, corner, stride));
}

INLINE Values load_transposed_values(__local const Chunk *array, int corner, const int stride) {
    return from_bytes(load_transposed_widened_bytes(array, corner, stride));
}

#define TERMS 3

INLINE float4 plus_term(const int term, Values values, Factors factors, float4 sum) {
    const uint2 part = term == 0 ? factors.low : term == 1 ? factors.middle : factors.high;
    return factors.side_by_side && term < TERMS - 1 ? sum : mma_bf16(values, part, sum);
}

// Right for the first work-item of a quad, whose next two hold the middle and low parts.
INLINE float sum_of_parts(float own) {
    return own + (from_partner(own, 1, 0) + from_partner(own, 2, 0));
}

INLINE float4 finished(float4 sum, const int outputs) {
    if (outputs > 2)
        return sum;
    return (float4)(sum_of_parts(sum.x), sum_of_parts(sum.y), sum_of_parts(sum.z),
                    sum_of_parts(sum.w));
}
