// Four products of bytes in each lane, by x86's VNNI. quads_portable.cl offers the same function.
// It is assembly because PoCL 3.1 targets an older processor, and aborts on the builtin.

INLINE ints add_products(ints sums, uint values, ints weights)
{
    const uints spread = values;
#if LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(spread), "v"(weights));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(spread), "x"(weights));
#endif
    return sums;
}
