// packed_portable.cl's functions, by AVX2 or AVX-512. Their instructions work on each 16 bytes
// apart, so the lanes are dealt out to those parts before, or gathered from them after.

#if LANES == 16
#define DEALT s048c159d26ae37bf
#define GATHERED s048c159d26ae37bf
#else
#define DEALT s02461357
#define GATHERED s04152637
#endif

#define INSTRUCTION(name) \
    INLINE uints name(uints a, uints b) \
    { \
        uints result; \
        __asm__(#name " %2, %1, %0" : "=v"(result) : "v"(a), "v"(b)); \
        return result; \
    }

INSTRUCTION(vpackssdw) INSTRUCTION(vpackuswb) INSTRUCTION(vpmaxub) INSTRUCTION(vpminub)
INSTRUCTION(vpunpcklbw) INSTRUCTION(vpunpckhbw) INSTRUCTION(vpunpcklwd) INSTRUCTION(vpunpckhwd)
INSTRUCTION(vpmulhw)

// OpenCL's own vectors end at 16 lanes.
typedef short shorts __attribute__((ext_vector_type(2 * LANES)));
#define as_shorts(value) __builtin_astype(value, shorts)

INLINE uints pack_shorts(uints first, uints second, Narrowing rule)
{
    const uints saturated = vpackuswb(first, second);
    return vpminub(vpmaxub(saturated, rule.low * 0x01010101u), rule.high * 0x01010101u).GATHERED;
}

INLINE uints saturate(ints first, ints second)
{
    return vpackssdw(as_uints(first), as_uints(second));
}

INLINE uints pack(const ints values[4], Narrowing rule)
{
    return pack_shorts(saturate(values[0], values[1]), saturate(values[2], values[3]), rule);
}

INLINE void shorten_multipliers(PackedScales *scales)
{
    const ints *wide = scales->multipliers;
    UNROLLED(i, 2) scales->short_multipliers[i] = saturate(wide[2 * i], wide[2 * i + 1]);
}

// `requantize_ints` in half the instructions, for a rule that `fits_shorts`.
INLINE uints requantize_shorts(const ints sums[4], const PackedScales *scales, Rescaling rule,
                               const int vectors)
{
    const short offset = rule.narrowing.offset >> 16, shift = rule.narrowing.shift - 16;
    uints results[2] = {0};
    UNROLLED(i, 2) if (2 * i < vectors) {
        const uints terms = saturate(sums[2 * i] >> scales->shifts[2 * i],
                                     sums[2 * i + 1] >> scales->shifts[2 * i + 1]);
        const shorts products = as_shorts(vpmulhw(terms, scales->short_multipliers[i]));
        results[i] = __builtin_astype((products + offset) >> shift, uints);
    }
    return pack_shorts(results[0], results[1], rule.narrowing);
}

INLINE void interleave(uints quads[4], const uints rows[3])
{
    const uints top = rows[0].DEALT, middle = rows[1].DEALT, bottom = rows[2].DEALT;
    const uints first[2] = {vpunpcklbw(top, middle), vpunpckhbw(top, middle)};
    const uints last[2] = {vpunpcklbw(bottom, bottom), vpunpckhbw(bottom, bottom)};
    UNROLLED(i, 2) {
        quads[2 * i] = vpunpcklwd(first[i], last[i]);
        quads[2 * i + 1] = vpunpckhwd(first[i], last[i]);
    }
}

INLINE uints larger_bytes(uints a, uints b) { return vpmaxub(a, b); }
