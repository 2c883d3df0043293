// From a CPU's tile of sums to the output.

// The pixels of a tile that share a register of bytes.
#define SHARERS (TILE_VECTORS == 2 ? 2 : 1)

INLINE uints load_sharers(global const uchar *from, long step, int channels)
{
    const uints first = load_packed(from, channels);
    return SHARERS == 1 ? first : (uints)(first.lo, load_packed(from + step, channels).lo);
}

INLINE void store_sharers(uints value, global uchar *to, long step, int channels)
{
    store_packed(value, to, channels);
    if (SHARERS == 2)
        store_packed((uints)(value.hi, value.hi), to + step, channels);
}

// For a whole tile, whose sums stay in their registers.
INLINE void finish_whole(ints sums[TILE_PIXELS][TILE_VECTORS], int channels,
                         const PackedScales *scales, Rescaling rule, global const uchar *residual,
                         global uchar *output, long step, const bool in_shorts)
{
    UNROLLED(i, TILE_PIXELS / SHARERS) {
        const int p = i * SHARERS, vectors = SHARERS * TILE_VECTORS;
        ints own[4] = {0};
        FOR_FIRST(v, vectors) own[v] = sums[p + v / TILE_VECTORS][v % TILE_VECTORS];
        uints added = 0;
        if (!in_shorts && rule.has_residual)
            added = load_sharers(residual + p * step, step, channels);
        const uints results = in_shorts ? requantize_shorts(own, scales, rule, vectors)
                                        : requantize_ints(own, added, scales, rule, vectors);
        store_sharers(results, output + p * step, step, channels);
    }
}

INLINE void finish(ints sums[TILE_PIXELS][TILE_VECTORS], int tile_pixels, int channels,
                   global const Scales *scales, const PackedScales *packed, Rescaling rule,
                   global const uchar *residual, global uchar *output, long place, long step)
{
    const bool is_whole = tile_pixels == TILE_PIXELS && (HAS_BYTE_MASKS || channels == PANEL);
    if (is_whole && !rule.gives_floats && !rule.wraps) {
        const int count = HAS_BYTE_MASKS ? channels : PANEL;
        if (rule.fits_shorts)
            finish_whole(sums, count, packed, rule, residual + place, output + place, step, true);
        else
            finish_whole(sums, count, packed, rule, residual + place, output + place, step, false);
        return;
    }
    // Only a copy is indexed at run time, or the sums themselves would live in memory.
    ints copy[TILE_PIXELS][TILE_VECTORS];
    FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) copy[p][v] = sums[p][v];
    ROLLED(p, tile_pixels) ROLLED(v, (channels + LANES - 1) / LANES)
        finish_vector(copy[p][v], scales[v], rule, residual, output, place + p * step + v * LANES,
                      channels - v * LANES);
}

// What the next tile will add, or else overwrite. Asking for both would stall the core.
INLINE void fetch_next_tile(Rescaling rule, global const uchar *residual, global uchar *output,
                            long place, long step)
{
    global const uchar *next = (rule.has_residual ? residual : output) + place + TILE_PIXELS * step;
    FOR_TILE_PIXELS(p) fetch_line(next + p * step);
}
