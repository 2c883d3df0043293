// sums [16][8] + values [16][16] * weights [16][8], shared among a warp as the PTX manual says.
INLINE float4 multiply_fragments(uint4 values, uint2 weights, float4 sums)
{
    float x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
                 : "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "r"(weights.x),
                   "r"(weights.y));
    return (float4)(x, y, z, w);
}

// As `load_fragments`, with each 8 x 8 matrix transposed.
INLINE uint4 load_transposed_fragments(local const uint4 *chunk)
{
    uint x, y, z, w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "r"(local_address(chunk))
                 : "memory");
    return (uint4)(x, y, z, w);
}

// The value of the lane whose number differs in these bits.
INLINE float from_lane(float value, int bits)
{
    asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+f"(value) : "r"(bits));
    return value;
}

INLINE float quick_power(float exponent)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(exponent));
    return exponent;
}
