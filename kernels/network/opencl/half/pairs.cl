// Between two floats and a word of two halves, in PTX.

// What is too large becomes a NaN and not an infinity, which a later clip or maximum could hide.
INLINE uint narrow_pair(float2 values)
{
    uint pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(values.y), "f"(values.x));
    asm("fma.rn.f16x2 %0, %0, %1, %0;" : "+r"(pair) : "r"(0));
    return pair;
}

INLINE float2 widen_pair(uint pair)
{
    float x, y;
    asm("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
        : "=f"(x), "=f"(y)
        : "r"(pair));
    return (float2)(x, y);
}
