// The product step of gradient_gpu_common.cl on tensor cores, for any float32 rows.
//
// Each operand is split into a head of 11 bits, which is exact in tf32, and a tail:
//
//     v * f = head(v) * head(f) + tail(v) * head(f) + v * tail(f)
//
// The last two terms are some 4,000 times smaller than the first, so bfloat16 is enough for them,
// at twice the rate. That keeps about 21 bits, and float32's range, in four instructions where
// three tf32 products would take six.

typedef struct {
    uint8 heads;
    uint4 coarse, tails;
} Values;

// Stored as four chunks of heads and two of tails.
typedef struct {
    uint4 heads;
    uint2 coarse, tails;
} Factors;

#define HEAD_BITS 0xffffe000u
#define HALF_OF_LAST_HEAD_BIT 0x1000u

INLINE void store_factor(Place place, float factor) {
    const uint head = (as_uint(factor) + HALF_OF_LAST_HEAD_BIT) & HEAD_BITS;
    ((FACTOR_SPACE uint *)(place.step + place.slot))[place.quad_item] = head;
    store_bf16(place, 4, factor - as_float(head));
}

// For the logits, a work-item's slots are features QUAD_ITEM + 0, 4, 8 and 12.
INLINE void store_coefficient(FACTOR_SPACE Chunk *line, uint feature, float coefficient) {
    const Place place = {line + feature / STEP * STEP_FACTOR_CHUNKS, feature % 4,
                         feature % STEP / 4};
    store_factor(place, coefficient);
}

INLINE void store_residual(FACTOR_SPACE Chunk *line, uint row, float residual) {
    store_factor(residual_place(line, row), residual);
}

INLINE Factors load_factors(__local const Chunk *array, int corner, const int stride,
                            const int outputs) {
    const int line = corner + line_to_load(outputs) * stride;
    const float4 heads = as_float4(load_four_matrices(array, line + LANE / 8));
    const Factors factors = {as_uint4(heads),
                             (uint2)(bf16_pair(heads.x, heads.y), bf16_pair(heads.z, heads.w)),
                             load_two_matrices(array, line + 4 + LANE / 8 % 2)};
    return factors;
}

// The sum of one output's 16 factors.
INLINE float sum_of_factors(__local const Chunk *step) {
    return sum_of_four(fold_bf16(step + 4) + (as_float4(step[0]) + as_float4(step[1])) +
                       (as_float4(step[2]) + as_float4(step[3])));
}

// `numbers` goes slot by slot, with the work-item's two lines side by side.
INLINE uint4 to_bf16(float8 numbers) {
    return (uint4)(bf16_pair(numbers.s0, numbers.s2), bf16_pair(numbers.s1, numbers.s3),
                   bf16_pair(numbers.s4, numbers.s6), bf16_pair(numbers.s5, numbers.s7));
}

// Large logits magnify any error, so these heads are rounded, which halves the tails.
INLINE Values load_values(__local const Chunk *array, int corner, const int stride) {
    const int chunk = corner + LANE % 16 * stride + LANE / 16;
    const uint8 bits =
        (uint8)(load_four_matrices(array, chunk), load_four_matrices(array, chunk + 2));
    const uint8 heads = (bits + HALF_OF_LAST_HEAD_BIT) & HEAD_BITS;
    const Values values = {heads, to_bf16(as_float8(bits)),
                           to_bf16(as_float8(bits) - as_float8(heads))};
    return values;
}

// The tf32 instruction reads only the head of a float32.
INLINE Values load_transposed_values(__local const Chunk *array, int corner, const int stride) {
    __local const Chunk *first_row = array + corner + 2 * QUAD_ITEM * stride;
    __local const uint2 *pair = (__local const uint2 *)first_row + QUAD;
    const int row = 2 * stride;
    const uint8 bits = (uint8)(pair[0], pair[row], pair[8 * row], pair[9 * row]);
    const Values values = {bits, to_bf16(as_float8(bits)),
                           to_bf16(as_float8(bits) - as_float8(bits & HEAD_BITS))};
    return values;
}

#define TERMS 4

INLINE float4 plus_term(const int term, Values values, Factors factors, float4 sum) {
    switch (term) {
    case 0: return mma_bf16(values.coarse, factors.tails, sum);
    case 1: return mma_bf16(values.tails, factors.coarse, sum);
    case 2: return mma_tf32(values.heads.lo, factors.heads.lo, sum);
    default: return mma_tf32(values.heads.hi, factors.heads.hi, sum);
    }
}

INLINE float4 finished(float4 sum, const int outputs) {
    return sum;
}
