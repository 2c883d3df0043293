// Four products of bytes in each of 8 lanes. quads_vnni.cl offers the same function.

// Compilers know this as one instruction: pmaddwd on x86.
INLINE int8 multiply_pairs(short16 a, short16 b)
{
    return convert_int8(a.even) * convert_int8(b.even) + convert_int8(a.odd) * convert_int8(b.odd);
}

// `values` holds four unsigned bytes, and each lane of `weights` four signed ones.
INLINE int8 add_products(int8 sums, uint values, int8 weights)
{
    const ushort16 pairs = as_ushort16((uint8)values);
    const short16 even_weights = as_short16(as_ushort16(weights) << 8) >> 8;
    const int8 even = multiply_pairs(as_short16(pairs & (ushort)0xff), even_weights);
    const int8 odd = multiply_pairs(as_short16(pairs >> 8), as_short16(weights) >> 8);
    return as_int8(as_uint8(sums) + as_uint8(even + odd));
}
