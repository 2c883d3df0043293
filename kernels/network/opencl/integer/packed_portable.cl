// Into and out of packed bytes, as packed_avx.cl also offers.

// The values, within the rule's bounds.
INLINE uints pack(const ints values[4], Narrowing rule)
{
    Packed packed;
    FOR_QUARTERS(v) packed.quarters[v] = convert_bytes(within(values[v], rule.low, rule.high));
    return packed.whole;
}

INLINE void shorten_multipliers(PackedScales *scales) {}

INLINE uints requantize_shorts(const ints sums[4], const PackedScales *scales, Rescaling rule,
                               const int vectors)
{
    return requantize_ints(sums, 0, scales, rule, vectors);
}

// A lane for each of the packed places, whose low bytes are those of the three rows.
INLINE void interleave(uints quads[4], const uints rows[3])
{
    FOR_QUARTERS(v) {
        quads[v] = 0;
        UNROLLED(i, 3) quads[v] |= as_uints(unpack(rows[i], v)) << 8 * i;
    }
}

INLINE uints larger_bytes(uints a, uints b)
{
    return (uints)(as_uint4(max(as_uchar16(a.lo), as_uchar16(b.lo))),
                   as_uint4(max(as_uchar16(a.hi), as_uchar16(b.hi))));
}
