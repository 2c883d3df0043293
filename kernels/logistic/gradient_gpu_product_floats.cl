// The product step of gradient_gpu_common.cl on tensor cores, for float32 rows.
//
// Each operand is split into a head of 11 bits, which is exact in tf32, and a tail:
//
//     v * f = head(v) * head(f) + (tail(v) * head(f) + v * tail(f))
//
// The bracket is some 4,000 times smaller than the product, so bfloat16 is enough for it, and one
// bfloat16 instruction takes both of its terms as a pair. That keeps about 21 bits, and float32's
// range, in two instructions where three tf32 products are usual.

typedef struct {
    uint8 heads;
    uint8 corrections;
} Values;

typedef struct {
    uint4 heads;
    uint4 corrections;
} Factors;

INLINE uint4 heads_of(float4 numbers) {
    return (as_uint4(numbers) + 0x1000u) & 0xffffe000u;
}

INLINE uint4 bf16_pairs(float4 first, float4 second) {
    return (uint4)(bf16_pair(first.x, second.x), bf16_pair(first.y, second.y),
                   bf16_pair(first.z, second.z), bf16_pair(first.w, second.w));
}

INLINE Values split_values(float4 near, float4 far) {
    const uint4 near_heads = heads_of(near), far_heads = heads_of(far);
    const Values values = {
        (uint8)(near_heads, far_heads),
        (uint8)(bf16_pairs(near - as_float4(near_heads), near),
                bf16_pairs(far - as_float4(far_heads), far)),
    };
    return values;
}

INLINE Factors split_factors(float4 numbers) {
    const float4 heads = as_float4(heads_of(numbers));
    const Factors factors = {as_uint4(heads), bf16_pairs(heads, numbers - heads)};
    return factors;
}

// A work-item takes features QUAD_ITEM + 0, 4, 8 and 12, of values and of coefficients.
INLINE Values load_values(__local const Chunk *corner, const int stride) {
    __local const Chunk *chunk = corner + LANE % 16 * stride + LANE / 16;
    return split_values(as_float4(load_four_matrices(chunk)),
                        as_float4(load_four_matrices(chunk + 2)));
}

// Only `outputs` lines exist. The results for the others mean nothing.
INLINE Factors load_coefficients(__local const Chunk *corner, const int stride, const int outputs) {
    const int line = outputs >= STEP_OUTPUTS ? LANE % 8 : min(LANE % 8, outputs - 1);
    return split_factors(as_float4(load_four_matrices(corner + line * stride + LANE / 8)));
}

// A work-item takes the same rows as in `own_residuals`.
INLINE Values load_transposed_values(__local const Chunk *corner, const int stride) {
    __local const float2 *pair = (__local const float2 *)(corner + 2 * QUAD_ITEM * stride) + QUAD;
    const int row = 2 * stride;
    return split_values((float4)(pair[0], pair[row]), (float4)(pair[8 * row], pair[9 * row]));
}

INLINE Factors load_residuals(__local const Chunk *corner, const int stride) {
    return split_factors(own_residuals(corner, stride));
}

INLINE float4 product(Values values, Factors factors) {
    float4 sum = mma_bf16(values.corrections.lo, factors.corrections.lo, (float4)0.0f);
    sum = mma_bf16(values.corrections.hi, factors.corrections.hi, sum);
    sum = mma_tf32(values.heads.lo, factors.heads.lo, sum);
    return mma_tf32(values.heads.hi, factors.heads.hi, sum);
}
