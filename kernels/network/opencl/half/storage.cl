// Lets the loads and stores of vectors.cl take tensors of halves too. Arithmetic stays in float32.

INLINE float4 widen_four(uint2 bits) { return (float4)(widen_pair(bits.x), widen_pair(bits.y)); }

INLINE uint2 narrow_four(float4 x) { return (uint2)(narrow_pair(x.lo), narrow_pair(x.hi)); }

INLINE float8 widen_eight(uint4 bits) { return (float8)(widen_four(bits.lo), widen_four(bits.hi)); }

INLINE uint4 narrow_eight(float8 x) { return (uint4)(narrow_four(x.lo), narrow_four(x.hi)); }

INLINE float8 eight_from(const float *x)
{
    return (float8)(x[0], x[1], x[2], x[3], x[4], x[5], x[6], x[7]);
}

INLINE floats load_halves(global const ushort *from, int count, bool is_aligned)
{
    if (is_aligned || (count >= LANES && (size_t)from % sizeof(uint2) == 0))
        return widen_four(*(global const uint2 *)from);
    return widen_four(as_uint2((ushort4)(from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0,
                                         count > 3 ? from[3] : 0)));
}

INLINE void store_halves(floats value, global ushort *to, int count, bool is_aligned)
{
    const uint2 bits = narrow_four(value);
    if (is_aligned || (count >= LANES && (size_t)to % sizeof(uint2) == 0)) {
        *(global uint2 *)to = bits;
        return;
    }
    to[0] = bits.x;
    if (count > 1) to[1] = bits.x >> 16;
    if (count > 2) to[2] = bits.y;
    if (count > 3) to[3] = bits.y >> 16;
}

#define IS_HALF(pointer) (sizeof *(pointer) == sizeof(Half))
#define load_aligned(from) \
    (IS_HALF(from) ? load_halves((global const ushort *)(from), LANES, true) \
                   : load_aligned((global const float *)(from)))
#define load_some(from, count) \
    (IS_HALF(from) ? load_halves((global const ushort *)(from), count, false) \
                   : load_some((global const float *)(from), count))
#define store_some(value, to, count) \
    (IS_HALF(to) ? store_halves(value, (global ushort *)(to), count, false) \
                 : store_some(value, (global float *)(to), count))
#define fetch_ahead(address)

// Widening within the condition would wait for each load before starting the next.
#undef load_if
#define load_if(is_wanted, from) \
    (IS_HALF(from) ? widen_four((is_wanted) ? *(global const uint2 *)(from) : (uint2)0) \
     : (is_wanted) ? load_aligned(from) \
                   : (floats)0.0f)

#undef load_one
#undef store_one
#define load_one(from) load_some(from, 1).x
#define store_one(value, to) store_some((floats)(value), to, 1)
