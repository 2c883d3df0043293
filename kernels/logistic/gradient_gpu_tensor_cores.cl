// NVIDIA's matrix instructions, for compute capability 8.0 and later. The PTX manual's section on
// warp-level matrix instructions says which work-item holds which element.
//
// Tensor cores truncate as they accumulate, and over a long sum that is a bias. So every product
// step starts from zero, takes its small terms first, and is added to its total in float32.

// Rounds two floats to bfloat16. The first takes the low half.
INLINE uint bf16_pair(float first, float second) {
    uint pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// sum + a [16][16] * b [16][8]
INLINE float4 mma_bf16(uint4 a, uint2 b, float4 sum) {
    float x = sum.x, y = sum.y, z = sum.z, w = sum.w;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
}

// sum + a [16][8] * b [8][8]
INLINE float4 mma_tf32(uint4 a, uint2 b, float4 sum) {
    float x = sum.x, y = sum.y, z = sum.z, w = sum.w;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
}

// Every lane names a chunk. Word i of the result is word QUAD_ITEM of the chunk that lane
// 8 * i + QUAD named.
INLINE uint4 load_four_matrices(__local const Chunk *chunk) {
    uint x, y, z, w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "r"(local_address(chunk))
                 : "memory");
    return (uint4)(x, y, z, w);
}

INLINE uint2 load_two_matrices(__local const Chunk *chunk) {
    uint x, y;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x), "=r"(y)
                 : "r"(local_address(chunk))
                 : "memory");
    return (uint2)(x, y);
}

// Word i of the result is half-word QUAD of the chunks that lanes 8 * i + 2 * QUAD_ITEM and the
// next named.
INLINE uint2 load_two_transposed_matrices(__local const Chunk *chunk) {
    uint x, y;
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                 : "=r"(x), "=r"(y)
                 : "r"(local_address(chunk))
                 : "memory");
    return (uint2)(x, y);
}

// The residuals of output QUAD for rows 2 * QUAD_ITEM and the next, and for the two 8 further on.
INLINE float4 own_residuals(__local const Chunk *corner, const int stride) {
    __local const float2 *line = (__local const float2 *)(corner + QUAD * stride);
    return (float4)(line[QUAD_ITEM], line[QUAD_ITEM + 4]);
}
