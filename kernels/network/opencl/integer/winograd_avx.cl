// Winograd's F(4 x 4, 3 x 3) in integers, for AVX2 or AVX-512: 36 products of shorts for a square
// of 16 outputs, in place of 144 of bytes. The points are those of the float32 winograd.cl.
//
// Nothing is rounded. Spread inputs are at most 100 * 255 in size, and spread weights 144 * 128.
// The results are 9 * 64 times the sums, modulo 2 ** 32. A multiplication undoes the 9, and
// winograd.py keeps the sums within the 26 bits that the 64 leaves.
//
// A work-item takes a span of output channels through a block of squares, a chunk of input channels
// at a time. A square stands where tile_cpu.cl has a pixel. Outputs are a multiple of LANES, and
// weights are [span][chunk][point][panel][chunk / 2][PANEL][2].
//
// SPAN           a multiple of PANEL and of PACKED
// BLOCK          the most squares that a work-item takes; a multiple of TILE_PIXELS
// LARGEST_CHUNK  a chunk is a multiple of 2 * LANES that divides the inputs

#define POINTS 36
#define CHUNK_VECTORS (LARGEST_CHUNK / (2 * LANES))
#define SPAN_VECTORS (SPAN / LANES)
// With a gap, or the points of a square would compete for the same cache sets.
#define POINT_STEP (BLOCK + 1)
#define INVERSE_OF_NINE 0x38e38e39u

typedef uchar byte_pairs __attribute__((ext_vector_type(2 * LANES), aligned(1)));

// The spread inputs at one point of one square, and the sums of their products.
typedef union {
    shorts vectors[CHUNK_VECTORS];
    uint pairs[LARGEST_CHUNK / 2];
} Chunk;
typedef uints Totals[SPAN_VECTORS];

INLINE void spread(shorts line[6])
{
    const shorts even_near = line[4] - (line[2] << 2), odd_near = line[3] - (line[1] << 2);
    const shorts even_far = line[4] - line[2], odd_far = line[3] - line[1];
    line[0] = ((line[0] - line[2]) << 2) + even_far;
    line[5] = (line[5] - line[3]) - (odd_far << 2);
    line[1] = even_near + odd_near;
    line[2] = even_near - odd_near;
    line[3] = even_far + (odd_far << 1);
    line[4] = even_far - (odd_far << 1);
}

// Leaves its four results at the start of the line. The last point's weights lack a factor of 4,
// for which a short has no room.
INLINE void collect(uints line[6])
{
    const uints even_near = line[1] + line[2], odd_near = line[1] - line[2];
    const uints even_far = line[3] + line[4], odd_far = line[3] - line[4];
    line[0] += even_near + even_far;
    line[1] = odd_near + 2 * odd_far;
    line[2] = even_near + 4 * even_far;
    line[3] = odd_near + 4 * (2 * odd_far + line[5]);
}

INLINE void spread_square(Chunk *points, global const uchar *input, long inputs, int vectors,
                          Corner corner, Window window, global const uchar *padding)
{
    shorts cells[CHUNK_VECTORS][6][6];
    global const uchar *first = input + pixel_under(corner, 0, 0, window) * inputs;
    ROLLED(i, 6) {
        global const byte_pairs *row[6];
        UNROLLED(j, 6) {
            const bool inside = is_inside(corner.y + i, corner.x + j, window);
            row[j] = (global const byte_pairs *)(inside ? first + j * inputs : padding);
        }
        ROLLED(v, vectors) {
            shorts line[6];
            UNROLLED(j, 6) line[j] = __builtin_convertvector(row[j][v], shorts);
            spread(line);
            UNROLLED(j, 6) cells[v][i][j] = line[j];
        }
        first += window.width * inputs;
    }
    ROLLED(v, vectors) UNROLLED(j, 6) {
        shorts column[6];
        UNROLLED(i, 6) column[i] = cells[v][i][j];
        spread(column);
        UNROLLED(i, 6) points[(6 * i + j) * POINT_STEP].vectors[v] = column[i];
    }
}

// One point of a tile of squares, for the panel that starts at vector `first`. Asks for one cache
// line of `upcoming` with each pair of inputs.
INLINE void multiply_chunks(Totals *totals, int first, bool are_first, const Chunk *chunks,
                            long pairs, global const uints *weights, global const uchar *upcoming)
{
    uints sums[TILE_PIXELS][TILE_VECTORS];
    FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) sums[p][v] = 0;
    _Pragma("unroll 1") for (long k = 0; k < pairs; ++k) {
        fetch_line(upcoming + k * LINE_BYTES);
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v)
            sums[p][v] = add_pairs(sums[p][v], chunks[p].pairs[k], weights[k * TILE_VECTORS + v]);
    }
    if (!are_first)
        FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) sums[p][v] += totals[p][first + v];
    FOR_TILE_PIXELS(p) FOR_TILE_VECTORS(v) totals[p][first + v] = sums[p][v];
}

// The sums of vector `v`, for each output of a square.
INLINE void collect_square(ints sums[4][4][SPAN_VECTORS], const Totals *points, int v, ints bias)
{
    uints cells[4][6];
    UNROLLED(j, 6) {
        uints column[6];
        UNROLLED(i, 6) column[i] = points[(6 * i + j) * POINT_STEP][v];
        collect(column);
        UNROLLED(i, 4) cells[i][j] = column[i];
    }
    UNROLLED(i, 4) {
        collect(cells[i]);
        UNROLLED(j, 4) {
            const ints bare = as_ints(cells[i][j] * INVERSE_OF_NINE) >> 6;
            sums[i][j][v] = as_ints(as_uints(bare) + as_uints(bias));
        }
    }
}

// For up to PACKED channels of one pixel.
INLINE void finish_pixel(const ints sums[4], int channels, global const Scales *scales,
                         const PackedScales *packed, Rescaling rule, global const uchar *residual,
                         global uchar *output, long place)
{
    if (rule.gives_floats || rule.wraps) {
        ROLLED(v, channels / LANES)
            finish_vector(sums[v], scales[v], rule, residual, output, place + v * LANES, LANES);
    } else if (rule.fits_shorts) {
        store_packed(requantize_shorts(sums, packed, rule, 4), output + place, channels);
    } else {
        const uints added = rule.has_residual ? load_packed(residual + place, channels) : 0;
        store_packed(requantize_ints(sums, added, packed, rule, 4), output + place, channels);
    }
}

// `window` is 6 x 6 over the input and `square` is 4 x 4 over the output. Both move by 4.
// `padding` is as long as a chunk.
VECTOR_KERNEL void byte_winograd(int images, READS_BYTES(input),
                                 global const uints *restrict weights,
                                 global const Scales *restrict scales, READS_BYTES(residual),
                                 WRITES_BYTES(output), Window window, Window square, int inputs,
                                 int outputs, int chunk, Rescaling rule,
                                 global const uchar *restrict padding)
{
    SEEK_BYTES(input); SEEK_BYTES(residual); SEEK_BYTES(output);
    const int squares = images * window.output_height * window.output_width;
    const int all_tiles = (squares + TILE_PIXELS - 1) / TILE_PIXELS;
    const long span = get_global_id(1), block = get_global_id(0), blocks = get_global_size(0);
    const int first_tile = all_tiles * block / blocks;
    const int tiles = all_tiles * (block + 1) / blocks - first_tile;
    const int first = first_tile * TILE_PIXELS, count = min(tiles * TILE_PIXELS, squares - first);
    const int first_channel = span * SPAN, channels = min(SPAN, outputs - first_channel);
    weights += span * POINTS * (inputs / 2) * SPAN_VECTORS;
    scales += span * SPAN_VECTORS;

    const int pairs = chunk / 2;
    Chunk chunks[POINTS * POINT_STEP];
    Totals totals[POINTS * POINT_STEP];
    for (int channel = 0; channel < inputs; channel += chunk) {
        // The last square is repeated to fill its tile.
        Corner corner = corner_of(first, window);
        ROLLED(n, tiles * TILE_PIXELS) {
            spread_square(chunks + n, input + channel, inputs, pairs / LANES, corner, window,
                          padding);
            if (n + 1 < count)
                corner = next_corner(corner, window);
        }
        ROLLED(point, POINTS) {
            ROLLED(panel, (channels + PANEL - 1) / PANEL) ROLLED(tile, tiles) {
                global const uints *own = weights + panel * pairs * TILE_VECTORS;
                // The first tiles fetch the next point's weights, a share each.
                global const uchar *next = (global const uchar *)(own + pairs * SPAN_VECTORS);
                const int share = min(tile, PANEL_LINES - 1) * pairs * LINE_BYTES;
                const int at = point * POINT_STEP + tile * TILE_PIXELS;
                multiply_chunks(totals + at, panel * TILE_VECTORS, channel == 0, chunks + at, pairs,
                                own, next + share);
            }
            weights += pairs * SPAN_VECTORS;
        }
    }

    ints sums[4][4][SPAN_VECTORS] = {0};
    Corner corner = corner_of(first, square);
    ROLLED(n, count) {
        ROLLED(v, channels / LANES) collect_square(sums, totals + n, v, scales[v].bias);
        const int height = min(4, square.height - corner.y);
        const int width = min(4, square.width - corner.x);
        for (int at = 0; at < channels; at += PACKED) {
            const PackedScales packed = pack_scales(scales + at / LANES, 4);
            ROLLED(i, height) ROLLED(j, width) {
                const long pixel = pixel_under(corner, i, j, square);
                finish_pixel(sums[i][j] + at / LANES, min(PACKED, channels - at),
                             scales + at / LANES, &packed, rule, residual, output,
                             pixel * outputs + first_channel + at);
            }
        }
        corner = next_corner(corner, square);
    }
}
