// Four products of bytes in each lane, by x86's VNNI. quads_portable.cl offers the same function.
// It is assembly because PoCL 3.1 targets an older processor, and aborts on the builtin.

INLINE ints add_products(ints sums, uints values, ints weights)
{
#if LANES == 16
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(values), "v"(weights));
#else
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(values), "x"(weights));
#endif
    return sums;
}
