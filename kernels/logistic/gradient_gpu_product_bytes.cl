// The product step of gradient_gpu_common.cl on tensor cores, for uint8 rows.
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
#define EVEN_BYTES 0x4240
#define ODD_BYTES 0x4341

INLINE void store_factor(Place place, float factor) {
    const float rest = store_bf16(place, 0, factor * FACTOR_SCALE);
    store_bf16(place, 4, store_bf16(place, 2, rest));
}

// For the logits, a work-item's slots are features 4 * QUAD_ITEM + 0, 2, 1 and 3.
INLINE void store_coefficient(FACTOR_SPACE Chunk *line, uint feature, float coefficient) {
    const Place place = {line + feature / STEP * STEP_FACTOR_CHUNKS, feature % STEP / 4,
                         feature % 2 * 2 + feature % 4 / 2};
    store_factor(place, coefficient);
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

// Converts two bytes of a word. Read as bfloat16, the bits 0x00nn are nn * 2^-133, subnormal or
// not, and the largest power of two brings that to nn / 64.
INLINE uint bytes_to_bf16(uint word, const uint which) {
    const uint two_to_127 = 0x7f007f00, minus_zero = 0x80008000;
    uint pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(which));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(two_to_127), "r"(minus_zero));
    return pair;
}

INLINE Values load_values(__local const Chunk *array, int corner, const int stride) {
    const uint2 rows = load_two_matrices(array, corner + LANE % 16 * stride);
    return (uint4)(bytes_to_bf16(rows.x, EVEN_BYTES), bytes_to_bf16(rows.y, EVEN_BYTES),
                   bytes_to_bf16(rows.x, ODD_BYTES), bytes_to_bf16(rows.y, ODD_BYTES));
}

INLINE Values load_transposed_values(__local const Chunk *array, int corner, const int stride) {
    const uint2 rows = load_two_transposed_matrices(array, corner + LANE % 16 * stride);
    return (uint4)(bytes_to_bf16(rows.x, EVEN_BYTES), bytes_to_bf16(rows.x, ODD_BYTES),
                   bytes_to_bf16(rows.y, EVEN_BYTES), bytes_to_bf16(rows.y, ODD_BYTES));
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
