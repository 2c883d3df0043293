// sums [16][8] + values [16][32] * weights [32][8], shared among a warp as the PTX manual says.
INLINE int4 multiply_fragments(uint4 values, uint2 weights, int4 sums)
{
    int x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(x), "+r"(y), "+r"(z), "+r"(w)
                 : "r"(values.x), "r"(values.y), "r"(values.z), "r"(values.w), "r"(weights.x),
                   "r"(weights.y));
    return (int4)(x, y, z, w);
}
