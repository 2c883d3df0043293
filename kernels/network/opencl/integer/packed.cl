// A CPU's register full of bytes: four vectors of them, packed. packed_avx.cl and
// packed_portable.cl go between such a register and four vectors of integers.
//
// HAS_BYTE_MASKS  1 where AVX-512's assembly can move any part of a register

#define PACKED (4 * LANES)
#define FOR_QUARTERS(v) UNROLLED(v, 4)
// A loop whose length is known only after inlining would put its arrays in memory.
#define FOR_FIRST(v, count) FOR_QUARTERS(v) if (v < (count))

typedef uints unaligned_uints __attribute__((aligned(1)));
typedef JOIN(uint, HALF_LANES) half_uints __attribute__((aligned(1)));

typedef union {
    uints whole;
    bytes quarters[4];
    uchar each[PACKED];
} Packed;

#if HAS_BYTE_MASKS

INLINE uints load_part(global const uchar *from, int count)
{
    uints value;
    __asm__("vmovdqu8 %1, %0 %{%2%}%{z%}"
            : "=v"(value) : "m"(*(global const unaligned_uints *)from), "Yk"((1ul << count) - 1));
    return value;
}

INLINE void store_part(uints value, global uchar *to, int count)
{
    __asm__("vmovdqu8 %1, %0 %{%2%}"
            : "+m"(*(global unaligned_uints *)to) : "v"(value), "Yk"((1ul << count) - 1));
}

#else

INLINE uints load_part(global const uchar *from, int count)
{
    if (count == LANES) {
        const Packed first = {.quarters = {load_vector(from)}};
        return first.whole;
    }
    Packed packed = {(uints)0};
    ROLLED(v, count / LANES) packed.quarters[v] = load_vector(from + v * LANES);
    ROLLED(i, count % LANES) packed.each[count - 1 - i] = from[count - 1 - i];
    return packed.whole;
}

INLINE void store_part(uints value, global uchar *to, int count)
{
    if (count == LANES) {
        const Packed first = {value};
        store_vector(first.quarters[0], to);
        return;
    }
    const Packed packed = {value};
    ROLLED(v, count / LANES) store_vector(packed.quarters[v], to + v * LANES);
    ROLLED(i, count % LANES) to[count - 1 - i] = packed.each[count - 1 - i];
}

#endif

// The first `count` bytes, from 1 to PACKED. The others are 0.
INLINE uints load_packed(global const uchar *from, int count)
{
    if (count == PACKED)
        return *(global const unaligned_uints *)from;
    if (count == PACKED / 2)
        return (uints)(*(global const half_uints *)from, (half_uints)0);
    return load_part(from, count);
}

INLINE void store_packed(uints value, global uchar *to, int count)
{
    if (count == PACKED)
        *(global unaligned_uints *)to = value;
    else if (count == PACKED / 2)
        *(global half_uints *)to = value.lo;
    else
        store_part(value, to, count);
}

INLINE ints unpack(uints value, int quarter)
{
    const Packed packed = {value};
    return convert_ints(packed.quarters[quarter]);
}

// The constants of the channels in a register. Only packed_avx.cl has `short_multipliers`.
typedef struct {
    ints shifts[4], multipliers[4];
    uints short_multipliers[2];
} PackedScales;

INLINE uints pack(const ints values[4], Narrowing rule);
INLINE void shorten_multipliers(PackedScales *scales);

// Quarter v has the channels of `scales[v % period]`.
INLINE PackedScales pack_scales(global const Scales *scales, const int period)
{
    PackedScales own;
    FOR_QUARTERS(v) {
        own.shifts[v] = scales[v % period].shift;
        own.multipliers[v] = scales[v % period].multiplier;
    }
    shorten_multipliers(&own);
    return own;
}

// `requantize` without the wrapping. Bytes past the first `vectors` quarters may be anything.
INLINE uints requantize_ints(const ints sums[4], uints residual, const PackedScales *scales,
                             Rescaling rule, const int vectors)
{
    ints results[4] = {0};
    FOR_FIRST(v, vectors) {
        const ints terms = within(sums[v] >> scales->shifts[v], SHRT_MIN, SHRT_MAX);
        const uints added = as_uints(unpack(residual, v) * rule.residual_multiplier);
        const uints values = as_uints(terms * scales->multipliers[v]) + added;
        results[v] = as_ints(values + rule.narrowing.offset) >> rule.narrowing.shift;
    }
    return pack(results, rule.narrowing);
}
