// Four products of bytes in each of 8 lanes, as quads_avx.cl and quads_vnni.cl also offer.

// Written just so, this is one instruction to Intel's compiler. Each lane is a pair of shorts.
INLINE uint8 multiply_pairs(uint8 a, short16 b)
{
    const int16 products = convert_int16(as_short16(a)) * convert_int16(b);
    return as_uint8(products.even + products.odd);
}

// Each lane of `values` holds four unsigned bytes, and each of `weights` four signed ones.
INLINE int8 add_products(int8 sums, uint8 values, int8 weights)
{
    const short16 even_weights = as_short16(as_ushort16(weights) << 8) >> 8;
    const uint8 even = multiply_pairs(values & 0x00ff00ffu, even_weights);
    const uint8 odd = multiply_pairs(values >> 8 & 0x00ff00ffu, as_short16(weights) >> 8);
    return as_int8(as_uint8(sums) + even + odd);
}
