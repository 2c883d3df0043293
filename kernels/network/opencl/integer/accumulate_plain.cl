// The inner loop of product_cpu.cl. accumulate_avx.cl offers the same function.

// Adds 4 * `quads` terms to every sum, and asks for one cache line of `upcoming` with each quad.
INLINE void accumulate(ints sums[TILE_PIXELS][TILE_VECTORS],
                       global const uchar *patches[TILE_PIXELS], global const ints *weights,
                       int quads, global const uchar *upcoming)
{
    _Pragma("unroll 1") for (long k = 0; k < quads; ++k)
        add_quad(sums, patches, weights, k, upcoming);
}
