// Four products of bytes in each lane, by AVX2 or AVX-512. quads_portable.cl offers the same
// function, but PoCL's compiler does not find these instructions in it.

// Each lane is a pair of 16-bit integers.
INLINE uints multiply_pairs(uints a, uints b)
{
    uints sums;
    __asm__("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(a), "v"(b));
    return sums;
}

INLINE uints add_pairs(uints sums, uints a, uints b) { return sums + multiply_pairs(a, b); }

INLINE uints signed_high_bytes(uints pairs)
{
    uints high;
    __asm__("vpsraw $8, %1, %0" : "=v"(high) : "v"(pairs));
    return high;
}

INLINE uints unsigned_high_bytes(uints pairs)
{
    uints high;
    __asm__("vpsrlw $8, %1, %0" : "=v"(high) : "v"(pairs));
    return high;
}

INLINE ints add_products(ints sums, uints values, ints weights)
{
    const uints quads = as_uints(weights);
    const uints even = multiply_pairs(values & 0x00ff00ffu, signed_high_bytes(quads << 8));
    const uints odd = multiply_pairs(unsigned_high_bytes(values), signed_high_bytes(quads));
    return as_ints(as_uints(sums) + even + odd);
}
