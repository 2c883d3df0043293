// NVIDIA's matrix instructions, for compute capability 8.0 and later. The PTX manual's section on
// warp-level matrix instructions says which work-item holds which element.
//
// Tensor cores truncate as they accumulate, and over a long sum that is a bias. So the kernels
// chain only a few product steps, starting from zero, and add the result to its total in float32.
//
// In a step, a work-item holds four of the 16 terms of each of its lines. They are its "slots":
// for the gradient, rows 2 * QUAD_ITEM + 0, 1, 8 and 9. A step's factors are stored in a few
// chunks, and each work-item loads word QUAD_ITEM of them all.

// Rounds two floats to bfloat16. The first takes the low half.
INLINE uint bf16_pair(float first, float second) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE uint f16_pair(float first, float second) {
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE float2 from_f16_pair(uint pair) {
    float first, second;
    asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
        : "=f"(first), "=f"(second)
        : "r"(pair));
    return (float2)(first, second);
}

INLINE uint f16_products(uint pair, uint factors) {
    uint products;
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(products) : "r"(pair), "r"(factors));
    return products;
}

// sum + a [16][16] * b [16][8]
INLINE float4 mma_f16(uint4 a, uint2 b, float4 sum) {
    float x = sum.x, y = sum.y, z = sum.z, w = sum.w;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
}

INLINE float4 mma_bf16(uint4 a, uint2 b, float4 sum) {
    float x = sum.x, y = sum.y, z = sum.z, w = sum.w;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
}

// sum + a [16][8] * b [8][8]
INLINE float4 mma_tf32(uint4 a, uint2 b, float4 sum) {
    float x = sum.x, y = sum.y, z = sum.z, w = sum.w;
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
}

// Every lane names a chunk, counting from `array`. Word i of the result is word QUAD_ITEM of the
// chunk that lane 8 * i + QUAD named.
INLINE uint4 load_four_matrices(__local const Chunk *array, int chunk) {
    uint x, y, z, w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "r"(local_address(array) + 16 * chunk)
                 : "memory");
    return (uint4)(x, y, z, w);
}

INLINE uint2 load_two_matrices(__local const Chunk *array, int chunk) {
    uint x, y;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x), "=r"(y)
                 : "r"(local_address(array) + 16 * chunk)
                 : "memory");
    return (uint2)(x, y);
}

// Word i of the result is half-word QUAD of the chunks that lanes 8 * i + 2 * QUAD_ITEM and the
// next named.
INLINE uint2 load_two_transposed_matrices(__local const Chunk *array, int chunk) {
    uint x, y;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x), "=r"(y)
                 : "r"(local_address(array) + 16 * chunk)
                 : "memory");
    return (uint2)(x, y);
}

INLINE uint4 load_four_transposed_matrices(__local const Chunk *array, int chunk) {
    uint x, y, z, w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "r"(local_address(array) + 16 * chunk)
                 : "memory");
    return (uint4)(x, y, z, w);
}

INLINE uint even_bytes(uint word) {
    return word & 0x00ff00ff;
}

INLINE uint odd_bytes(uint word) {
    uint pair;
    asm("prmt.b32 %0, %1, 0, 0x4341;" : "=r"(pair) : "r"(word));
    return pair;
}

// A step of byte rows as the matrix instructions take it, with each byte in 16 bits.
INLINE uint4 load_widened_bytes(__local const Chunk *array, int corner, const int stride) {
    const uint2 rows = load_two_matrices(array, corner + LANE % 16 * stride);
    return (uint4)(even_bytes(rows.x), even_bytes(rows.y), odd_bytes(rows.x), odd_bytes(rows.y));
}

INLINE uint4 load_transposed_widened_bytes(__local const Chunk *array, int corner,
                                           const int stride) {
    const uint2 rows = load_two_transposed_matrices(array, corner + LANE % 16 * stride);
    return (uint4)(even_bytes(rows.x), odd_bytes(rows.x), even_bytes(rows.y), odd_bytes(rows.y));
}

// Where one of a step's 16 factors goes.
typedef struct {
    FACTOR_SPACE Chunk *step;
    int quad_item, slot;
} Place;

INLINE Place residual_place(FACTOR_SPACE Chunk *line, uint row) {
    const Place place = {line + row / STEP * STEP_FACTOR_CHUNKS, row % 8 / 2,
                         row % 2 + row % STEP / 8 * 2};
    return place;
}

// For logits whose slots are features 4 * QUAD_ITEM + 0, 2, 1 and 3.
INLINE Place even_first_place(FACTOR_SPACE Chunk *line, uint feature) {
    const Place place = {line + feature / STEP * STEP_FACTOR_CHUNKS, feature % STEP / 4,
                         feature % 2 * 2 + feature % 4 / 2};
    return place;
}

// Into the two chunks from `chunk`.
INLINE void store_16_bits(Place place, const int chunk, ushort bits) {
    FACTOR_SPACE ushort *halves = (FACTOR_SPACE ushort *)(place.step + chunk + place.slot / 2);
    halves[2 * place.quad_item + place.slot % 2] = bits;
}

// Stores a number as bfloat16 in the two chunks from `chunk`, and returns what rounding left out.
INLINE float store_bf16(Place place, const int chunk, float number) {
    const uint bits = bf16_pair(0.0f, number);
    store_16_bits(place, chunk, bits >> 16);
    return number - as_float(bits);
}

// Only `outputs` lines exist. The results for the others mean nothing.
INLINE int line_to_load(const int outputs) {
    return outputs >= STEP_OUTPUTS ? LANE % 8 : min(LANE % 8, outputs - 1);
}

INLINE float sum_of_four(float4 numbers) {
    return (numbers.x + numbers.y) + (numbers.z + numbers.w);
}

// Adds the 16 bfloat16 numbers of two chunks into four sums.
INLINE float4 fold_bf16(__local const Chunk *chunks) {
    return (as_float4(chunks[0] << 16) + as_float4(chunks[0] & 0xffff0000u)) +
           (as_float4(chunks[1] << 16) + as_float4(chunks[1] & 0xffff0000u));
}
