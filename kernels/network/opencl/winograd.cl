// Winograd's F(4 x 4, 3 x 3): 36 multiplications for a tile of 16 outputs, in place of 144.
//
// `spread_tiles` turns each 6 x 6 tile of the input into 36 values for each channel. Each of the 36
// is then a group of a 1 x 1 convolution, and `collect_tiles` turns the results into 4 x 4 outputs.
// The interpolation points are 0, 1, -1, 2, -2 and infinity, as in weights.py.
//
// A row is one tile. Channels are a multiple of LANES.

INLINE void spread(floats line[6])
{
    const floats even_near = line[4] - 4.0f * line[2], odd_near = line[3] - 4.0f * line[1];
    const floats even_far = line[4] - line[2], odd_far = line[3] - line[1];
    line[0] = 4.0f * (line[0] - line[2]) + even_far;
    line[5] = (line[5] - line[3]) - 4.0f * odd_far;
    line[1] = even_near + odd_near;
    line[2] = even_near - odd_near;
    line[3] = even_far + 2.0f * odd_far;
    line[4] = even_far - 2.0f * odd_far;
}

// Leaves its four results at the start of the line.
INLINE void collect(floats line[6])
{
    const floats even_near = line[1] + line[2], odd_near = line[1] - line[2];
    const floats even_far = line[3] + line[4], odd_far = line[3] - line[4];
    line[0] = line[0] + even_near + even_far;
    line[1] = odd_near + 2.0f * odd_far;
    line[2] = even_near + 4.0f * even_far;
    line[3] = odd_near + 8.0f * odd_far + line[5];
}

// `window` is 6 x 6 and moves by 4 over the input. The output is [36][tiles][channels], with
// `point_step` floats from one of the 36 to the next.
VECTOR_KERNEL void spread_tiles(int images, READS(input), WRITES(output), Rows rows, Window window,
                                int point_step)
{
    SEEK(input); SEEK(output);
    const int tile = own_row(rows);
    if (tile >= images * rows.per_image)
        return;
    const Corner corner = corner_of(tile, window);
    const int start = (corner.image * window.height + corner.y) * window.width + corner.x;

    FOR_OWN_VECTORS(channel, rows) {
        floats cells[6][6];
        UNROLLED(i, 6) {
            UNROLLED(j, 6) {
                const int pixel = start + i * window.width + j;
                cells[i][j] = 0.0f;
                if (i >= 2 && j >= 2)  // For the next tile: the cells that no earlier one reads.
                    fetch_ahead(input + ((pixel + 4) * rows.length + channel));
                if (is_inside(corner.y + i, corner.x + j, window))
                    cells[i][j] = load_aligned(input + (pixel * rows.length + channel));
            }
            spread(cells[i]);
        }
        global float *to = output + (tile * rows.length + channel);
        UNROLLED(j, 6) {
            floats column[6];
            UNROLLED(i, 6) column[i] = cells[i][j];
            spread(column);
            UNROLLED(i, 6) {
                global float *point = to + (6 * i + j) * (long)point_step;
                store_aligned(column[i], point);
                fetch_ahead(point + rows.length);
            }
        }
    }
}

// `window` is 4 x 4 and moves by 4 over the output.
VECTOR_KERNEL void collect_tiles(int images, READS(input), global const float *restrict bias,
                                 READS(residual), WRITES(output), Rows rows, Window window,
                                 int point_step, int has_residual, Activation activation)
{
    SEEK(input); SEEK(residual); SEEK(output);
    const int tile = own_row(rows);
    if (tile >= images * rows.per_image)
        return;
    const Corner corner = corner_of(tile, window);
    const int start = (corner.image * window.height + corner.y) * window.width + corner.x;

    FOR_OWN_VECTORS(channel, rows) {
        global const float *from = input + (tile * rows.length + channel);
        floats cells[4][6];
        UNROLLED(j, 6) {
            floats column[6];
            UNROLLED(i, 6) column[i] = load_aligned(from + (6 * i + j) * (long)point_step);
            collect(column);
            UNROLLED(i, 4) cells[i][j] = column[i];
        }
        const floats offset = load_aligned(bias + channel);
        UNROLLED(i, 4) {
            collect(cells[i]);
            UNROLLED(j, 4) cells[i][j] += offset;
        }
        // Cells off the map read the tile's first, so that no load waits behind a branch.
        if (has_residual)
            UNROLLED(i, 4) UNROLLED(j, 4) {
                const bool inside = is_inside(corner.y + i, corner.x + j, window);
                const int pixel = start + (inside ? i * window.width + j : 0);
                cells[i][j] += load_aligned(residual + (pixel * rows.length + channel));
            }
        UNROLLED(i, 4) UNROLLED(j, 4) {
            const int place = (start + i * window.width + j) * rows.length + channel;
            if (is_inside(corner.y + i, corner.x + j, window))
                store_aligned(activate(cells[i][j], activation), output + place);
        }
    }
}
