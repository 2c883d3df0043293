// Four products of bytes in each lane, by x86's VNNI. quads_portable.cl offers the same function.
// It is assembly because PoCL 3.1 targets an older processor, and aborts on the builtin.

#if LANES == 16
#define ADD_BY(name, sums, a, b) __asm__(#name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#else
#define ADD_BY(name, sums, a, b) \
    __asm__("%{vex%} " #name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#endif

INLINE ints add_products(ints sums, uints values, ints weights)
{
    ADD_BY(vpdpbusd, sums, values, weights);
    return sums;
}

// Each lane of `a` and `b` is a pair of 16-bit integers.
INLINE uints add_pairs(uints sums, uints a, uints b)
{
    ADD_BY(vpdpwssd, sums, a, b);
    return sums;
}
