// Each column's mean, squares and range, with the bits of moments.py.
//
// Columns are taken in strips of 8, of which the last overlaps the one before it, so there must be
// at least 8. Every sum runs down the rows in order, however the strips are shared out.
// VALUE is the rows' type. Without WEIGHTED, the rows have no weights and only the tiles do.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

#define LANES 8
// So many rows are read side by side: few enough for a processor to fetch each of them ahead.
#define BAND_ROWS 8

typedef struct {
    double8 mean, squares, minimum, maximum;
} Strip;

static double8 strip_of(__global const VALUE *values, int width, int row, int strip) {
    const int column = min(strip * LANES, width - LANES);
    return convert_double8(vload8(0, values + (size_t)row * width + column));
}

static double8 weighed(double8 terms, __global const double *weights, int row) {
    return WEIGHTED ? terms * weights[row] : terms;
}

#define EACH_OWN_STRIP for (int s = get_global_id(0); s < strips; s += get_global_size(0))

// Dimension 0 shares out the strips, and dimension 1 is the tile. The shard's `weights` start at
// `first_weight`, and are followed by each tile's total.
__kernel void tile_moments(__global const VALUE *values, long first_value, int rows, int width,
                           int tile_rows, __global const double *weights, long first_weight,
                           __global Strip *tiles) {
    values += first_value;
    weights += first_weight;
    __global const double *totals = weights + (WEIGHTED ? rows : 0);
    const int strips = (width + LANES - 1) / LANES, tile = get_global_id(1);
    const int first = tile * tile_rows, end = min(first + tile_rows, rows);
    __global Strip *own = tiles + (size_t)tile * strips;

    EACH_OWN_STRIP {
        own[s].mean = own[s].squares = 0.0;
        own[s].minimum = own[s].maximum = strip_of(values, width, first, s);
    }
    for (int band = first; band < end; band += BAND_ROWS)
        EACH_OWN_STRIP {
            double8 sum = own[s].mean, minimum = own[s].minimum, maximum = own[s].maximum;
            for (int row = band; row < min(band + BAND_ROWS, end); row++) {
                const double8 x = strip_of(values, width, row, s);
                sum += weighed(x, weights, row);
                minimum = x < minimum ? x : minimum;
                maximum = x > maximum ? x : maximum;
            }
            own[s].mean = sum;
            own[s].minimum = minimum;
            own[s].maximum = maximum;
        }
    EACH_OWN_STRIP
        own[s].mean /= totals[tile] == 0.0 ? 1.0 : totals[tile];
    for (int band = first; band < end; band += BAND_ROWS)
        EACH_OWN_STRIP {
            const double8 mean = own[s].mean;
            double8 squares = own[s].squares;
            for (int row = band; row < min(band + BAND_ROWS, end); row++) {
                const double8 distance = strip_of(values, width, row, s) - mean;
                squares += weighed(distance * distance, weights, row);
            }
            own[s].squares = squares;
        }
}

// Merges a shard's tiles into its own place among the `results`.
__kernel void merge_tiles(__global const Strip *tiles, int count, int strips,
                          __global const double *totals, long first_total,
                          __global Strip *results, int place) {
    totals += first_total;
    EACH_OWN_STRIP {
        Strip merged = tiles[s];
        double weight = totals[0];
        for (int tile = 1; tile < count; tile++) {
            const Strip other = tiles[(size_t)tile * strips + s];
            merged.minimum = fmin(merged.minimum, other.minimum);
            merged.maximum = fmax(merged.maximum, other.maximum);
            if (totals[tile] != 0.0) {
                const double share = totals[tile] / (weight + totals[tile]);
                const double8 step = other.mean - merged.mean;
                merged.squares = merged.squares + other.squares + step * step * (weight * share);
                merged.mean += step * share;
            }
            weight += totals[tile];
        }
        results[(size_t)place * strips + s] = merged;
    }
}
