// From a convolution's sums to its output.
//
// WRAPS  1 in PipeCNN's arithmetic, else 0; or `rule.wraps`, for one program that serves both

// The constants of LANES adjacent output channels.
typedef struct {
    ints bias, shift;
    ints multiplier;  // the bits of a float, where the output is floats
    ints wrapping_bias;
} Scales;

typedef struct {
    Narrowing narrowing;
    int has_residual, residual_multiplier, wraps, gives_floats;
    int fits_shorts;  // whether only the high half of each product can change the result
} Rescaling;

INLINE bytes requantize(ints sums, bytes residual, Scales scales, Rescaling rule)
{
    const Narrowing narrowing = rule.narrowing;
    const ints terms = within(sums >> scales.shift, SHRT_MIN, SHRT_MAX);
    const ints added = convert_ints(residual) * rule.residual_multiplier;
    const uints values = as_uints(terms * scales.multiplier) + (as_uints(added) + narrowing.offset);
    ints results = as_ints(values) >> narrowing.shift;
    if (WRAPS)
        results = as_uints(results) <= 255u ? (results + scales.wrapping_bias) & 255 : results;
    return convert_bytes(within(results, narrowing.low, narrowing.high));
}

INLINE floats rescale(ints sums, Scales scales)
{
    return convert_floats(sums) * as_floats(scales.multiplier);
}

// Writes `count` values, or a whole vector if there are more, at `place` of the output.
INLINE void finish_vector(ints sums, Scales scales, Rescaling rule, global const uchar *residual,
                          global uchar *output, int place, int count)
{
    if (rule.gives_floats) {
        store_some(rescale(sums, scales), (global float *)output + place, count);
        return;
    }
    const bytes added = rule.has_residual ? load_bytes(residual + place, count) : (bytes)0;
    store_bytes(requantize(sums, added, scales, rule), output + place, count);
}
