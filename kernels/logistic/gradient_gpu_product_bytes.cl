// The product step of gradient_gpu_common.cl on tensor cores, for uint8 rows.
//
// A byte is exact in bfloat16, and a float32 factor is exactly the sum of three.

typedef uint4 Values;

typedef struct {
    uint2 high, middle, low;
} Factors;

// Converts the two bytes of `word` that `selector` puts in the low half of each half-word. Read as
// bfloat16, the bits 0x00nn are nn * 2^-133, subnormal or not; two exact products undo the factor.
INLINE uint bytes_to_bf16(uint word, const uint selector) {
    const uint two_to_127 = 0x7f007f00, two_to_6 = 0x42804280, minus_zero = 0x80008000;
    uint pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(selector));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(two_to_127), "r"(minus_zero));
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(two_to_6), "r"(minus_zero));
    return pair;
}

INLINE uint even_bytes(uint word) {
    return bytes_to_bf16(word, 0x4240);
}

INLINE uint odd_bytes(uint word) {
    return bytes_to_bf16(word, 0x4341);
}

// The leading 8 bits of each of four floats, as pairs of bfloat16.
INLINE uint2 leading_parts(float4 numbers) {
    const uint4 bits = as_uint4(numbers);
    uint first, second;
    asm("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(first) : "r"(bits.x), "r"(bits.y));
    asm("prmt.b32 %0, %1, %2, 0x7632;" : "=r"(second) : "r"(bits.z), "r"(bits.w));
    return (uint2)(first, second);
}

INLINE float4 after_leading_parts(float4 numbers) {
    return numbers - as_float4(as_uint4(numbers) & 0xffff0000u);
}

INLINE Factors split_factors(float4 numbers) {
    const float4 rest = after_leading_parts(numbers);
    const Factors factors = {leading_parts(numbers), leading_parts(rest),
                             leading_parts(after_leading_parts(rest))};
    return factors;
}

// A work-item takes features 4 * QUAD_ITEM + 0, 2, 1 and 3, of values and of coefficients.
INLINE Values load_values(__local const Chunk *corner, const int stride) {
    const uint2 rows = load_two_matrices(corner + LANE % 16 * stride);
    return (uint4)(even_bytes(rows.x), even_bytes(rows.y), odd_bytes(rows.x), odd_bytes(rows.y));
}

// Only `outputs` lines exist. The results for the others mean nothing.
INLINE Factors load_coefficients(__local const Chunk *corner, const int stride, const int outputs) {
    const int line = outputs >= STEP_OUTPUTS ? QUAD : min(QUAD, outputs - 1);
    return split_factors(as_float4(corner[line * stride + QUAD_ITEM]).xzyw);
}

// A work-item takes the same rows as in `own_residuals`.
INLINE Values load_transposed_values(__local const Chunk *corner, const int stride) {
    const uint2 rows = load_two_transposed_matrices(corner + LANE % 16 * stride);
    return (uint4)(even_bytes(rows.x), odd_bytes(rows.x), even_bytes(rows.y), odd_bytes(rows.y));
}

INLINE Factors load_residuals(__local const Chunk *corner, const int stride) {
    return split_factors(own_residuals(corner, stride));
}

INLINE float4 product(Values values, Factors factors) {
    const float4 small = mma_bf16(values, factors.low, (float4)0.0f);
    return mma_bf16(values, factors.high, mma_bf16(values, factors.middle, small));
}
