// Stands in for kernels/network/opencl/half/pairs.cl on any device.

INLINE uint narrow_pair(float2 values)
{
    uint pair;
    vstore_half2(fabs(values) < 65520.0f ? values : (float2)NAN, 0, (half *)&pair);
    return pair;
}

INLINE float2 widen_pair(uint pair) { return vload_half2(0, (const half *)&pair); }
