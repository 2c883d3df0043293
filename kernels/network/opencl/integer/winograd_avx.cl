// Winograd's F(2 x 2, 3 x 3) in integers, for AVX2 or AVX-512 without VNNI: 16 products of shorts
// for a square of 4 outputs, in place of 36 of bytes. The points are 0, 1, -1 and infinity.
//
// Nothing is rounded. Spread inputs are at most 4 * 255 in size, and spread weights 9 * 128. The
// results are four times the sums, which winograd.py keeps within 32 bits.
//
// A work-item takes one panel of weights through a block of squares, a chunk of input channels at a
// time. A square stands where tile_cpu.cl has a pixel. Outputs are a multiple of LANES, and weights
// are [panel][chunk][point][CHUNK / 2][PANEL][2].
//
// BLOCK  the most squares that a work-item takes; a multiple of TILE_PIXELS
// CHUNK  a multiple of 2 * LANES that divides the inputs

#define POINTS 16
#define CHUNK_PAIRS (CHUNK / 2)
#define CHUNK_VECTORS (CHUNK_PAIRS / LANES)
// With a gap, or the points of a square would compete for the same cache sets.
#define POINT_STEP (BLOCK + 1)

// OpenCL's own vectors end at 16 lanes.
typedef short shorts __attribute__((ext_vector_type(2 * LANES)));
typedef uchar byte_pairs __attribute__((ext_vector_type(2 * LANES), aligned(1)));

// The spread inputs at one point of one square, and the sums of their products.
typedef union {
    shorts vectors[CHUNK_VECTORS];
    uint pairs[CHUNK_PAIRS];
} Chunk;
typedef uints Totals[TILE_VECTORS];

INLINE void spread(shorts line[4])
{
    const shorts left = line[1], right = line[2];
    line[0] -= right;
    line[1] = left + right;
    line[2] = right - left;
    line[3] -= left;
}

// Leaves its two results at the start of the line.
INLINE void collect(uints line[4])
{
    line[0] += line[1] + line[2];
    line[1] += line[3] - line[2];
}

INLINE void spread_square(Chunk *points, global const uchar *input, int inputs, Corner corner,
                          Window window, global const uchar *padding)
{
    const long origin = pixel_under(corner, 0, 0, window);
    UNROLLED(v, CHUNK_VECTORS) {
        shorts cells[4][4];
        UNROLLED(i, 4) {
            UNROLLED(j, 4) {
                const bool inside = is_inside(corner.y + i, corner.x + j, window);
                const long place = (origin + i * window.width + j) * inputs;
                global const uchar *cell = inside ? input + place : padding;
                cells[i][j] = __builtin_convertvector(((global const byte_pairs *)cell)[v], shorts);
            }
            spread(cells[i]);
        }
        UNROLLED(j, 4) {
            shorts column[4];
            UNROLLED(i, 4) column[i] = cells[i][j];
            spread(column);
            UNROLLED(i, 4) points[(4 * i + j) * POINT_STEP].vectors[v] = column[i];
        }
    }
}

// One point of a tile of squares. Asks for one cache line of `upcoming` with each pair of inputs.
INLINE void multiply_chunks(Totals *totals, bool are_first, const Chunk *chunks,
                            global const uints *weights, global const uchar *upcoming)
{
    uints sums[TILE_PIXELS][TILE_VECTORS];
    FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) sums[p][v] = are_first ? 0 : totals[p][v];
    _Pragma("unroll 2") for (long k = 0; k < CHUNK_PAIRS; ++k) {
        fetch_line(upcoming + k * LINE_BYTES);
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v)
            sums[p][v] += multiply_pairs(chunks[p].pairs[k], weights[k * TILE_VECTORS + v]);
    }
    FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) totals[p][v] = sums[p][v];
}

// The sums of vector `v`, for each output of a square.
INLINE void collect_square(ints sums[2][2], const Totals *points, int v, ints bias)
{
    uints cells[2][4];
    UNROLLED(j, 4) {
        uints column[4];
        UNROLLED(i, 4) column[i] = points[(4 * i + j) * POINT_STEP][v];
        collect(column);
        UNROLLED(i, 2) cells[i][j] = column[i];
    }
    UNROLLED(i, 2) {
        collect(cells[i]);
        UNROLLED(j, 2) sums[i][j] = as_ints(as_uints(as_ints(cells[i][j]) >> 2) + as_uints(bias));
    }
}

// `window` is 4 x 4 over the input and `square` is 2 x 2 over the output. Both move by 2.
// `padding` is as long as a chunk.
VECTOR_KERNEL void byte_winograd(int images, READS_BYTES(input),
                                 global const uints *restrict weights,
                                 global const Scales *restrict scales, READS_BYTES(residual),
                                 WRITES_BYTES(output), Window window, Window square, int inputs,
                                 int outputs, Rescaling rule, global const uchar *restrict padding)
{
    SEEK_BYTES(input); SEEK_BYTES(residual); SEEK_BYTES(output);
    const int squares = images * window.output_height * window.output_width;
    const int all_tiles = (squares + TILE_PIXELS - 1) / TILE_PIXELS;
    const long panel = get_global_id(0), block = get_global_id(1), blocks = get_global_size(1);
    const int first_tile = all_tiles * block / blocks;
    const int tiles = all_tiles * (block + 1) / blocks - first_tile;
    const int first = first_tile * TILE_PIXELS, count = min(tiles * TILE_PIXELS, squares - first);
    weights += panel * POINTS * (inputs / 2) * TILE_VECTORS;
    scales += panel * TILE_VECTORS;

    Chunk chunks[POINTS * POINT_STEP];
    Totals totals[POINTS * POINT_STEP];
    for (int channel = 0; channel < inputs; channel += CHUNK) {
        // The last square is repeated to fill its tile.
        Corner corner = corner_of(first, window);
        ROLLED(n, tiles * TILE_PIXELS) {
            spread_square(chunks + n, input + channel, inputs, corner, window, padding);
            if (n + 1 < count)
                corner = next_corner(corner, window);
        }
        ROLLED(point, POINTS) {
            // The first tiles fetch the next point's weights, a share each.
            global const uints *next = weights + CHUNK_PAIRS * TILE_VECTORS;
            ROLLED(tile, tiles) {
                const int at = point * POINT_STEP + tile * TILE_PIXELS;
                const int share = min(tile, PANEL_LINES - 1) * CHUNK_PAIRS * LINE_BYTES;
                multiply_chunks(totals + at, channel == 0, chunks + at, weights,
                                (global const uchar *)next + share);
            }
            weights = next;
        }
    }

    const int first_channel = panel * PANEL, channels = min(PANEL, outputs - first_channel);
    Corner corner = corner_of(first, square);
    ROLLED(n, count) {
        ROLLED(v, channels / LANES) {
            const Scales own = scales[v];
            ints sums[2][2];
            collect_square(sums, totals + n, v, own.bias);
            UNROLLED(i, 2) UNROLLED(j, 2) {
                if (!is_inside(corner.y + i, corner.x + j, square))
                    continue;
                const int place = pixel_under(corner, i, j, square) * outputs + first_channel;
                finish_vector(sums[i][j], own, rule, residual, output, place + v * LANES, LANES);
            }
        }
        corner = next_corner(corner, square);
    }
}
