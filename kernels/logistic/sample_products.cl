// The preconditioner's arithmetic: products with the sample, and the inverses of its Gram matrices.
//
// The shapes alone fix the order of every sum. A Gram matrix A is padded to whole tiles and fills
// the upper triangle. Eliminating on [A | I] turns it into Cholesky's U, and I into the root
// R = inverse(U'), which fits in the lower triangle. Then inverse(A) = R' R, which no rounding can
// make indefinite.
//
// A work-group has ITEMS = 256 items, and TILE is 64. LANES of them read neighbouring values.

#define TEAMS (ITEMS / LANES)
#define DEPTH 16
#define LOADS (DEPTH * TILE / ITEMS)
// Adding thousands of like terms to one float would err by more than the ridge.
#define RUN 128

// results[k] = matrices[k] vectors[k]. With a `step` of 0, one matrix serves every vector.
__kernel void times_rows(__global const float *matrices, int step, int stride, int rows,
                         int columns, int is_lower, __global const float *vectors,
                         __global float *results) {
    __local float parts[TEAMS][LANES + 1];
    const int lane = get_local_id(0) % LANES, team = get_local_id(0) / LANES;
    const int row = get_group_id(0) * TEAMS + team;
    const size_t k = get_group_id(1);
    const int end = row >= rows ? 0 : is_lower ? row + 1 : columns;
    __global const float *line = matrices + k * step + (size_t)min(row, rows - 1) * stride;
    float sum = 0;
#pragma unroll 8
    for (int j = lane; j < end; j += LANES) sum = fma(line[j], vectors[k * columns + j], sum);
    parts[team][lane] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    const int own = get_group_id(0) * TEAMS + lane;
    if (team == 0 && lane < TEAMS && own < rows) {
        float total = 0;
        for (int part = 0; part < LANES; part++) total += parts[lane][part];
        results[k * rows + own] = total;
    }
}

// results[k] = vectors[k] matrices[k], or with the matrix's entries squared.
__kernel void times_columns(__global const float *matrices, int step, int stride, int rows,
                            int columns, int is_lower, int is_squared,
                            __global const float *vectors, __global float *results) {
    __local float parts[TEAMS][LANES];
    const int lane = get_local_id(0) % LANES, team = get_local_id(0) / LANES;
    const int first = get_group_id(0) * LANES, column = first + lane;
    const size_t k = get_group_id(1);
    __global const float *line = matrices + k * step + min(column, columns - 1);
    float sum = 0;
    // Within a tile of a root's diagonal, the upper triangle is zeros.
#pragma unroll 8
    for (int i = (is_lower ? first : 0) + team; i < rows; i += TEAMS) {
        const float value = line[(size_t)i * stride];
        sum = fma(value, vectors[k * rows + i] * (is_squared ? value : 1), sum);
    }
    parts[team][lane] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (team == 0 && column < columns) {
        for (int part = 1; part < TEAMS; part++) sum += parts[part][lane];
        results[k * columns + column] = sum;
    }
}

// TILE columns of a matrix. Those past `columns` are zeros.
typedef struct {
    __global const float *start;
    int down, across, columns;
} Strip;

float entry(Strip strip, int row, int column, int rows) {
    if (row >= rows || column >= strip.columns) return 0;
    return strip.start[(size_t)row * strip.down + column * strip.across];
}

// An item has four rows and four columns of a tile, from these on.
#define OWN_ROW ((int)get_local_id(0) / 16 * 4)
#define OWN_COLUMN ((int)get_local_id(0) % 16 * 4)

// left' diag(weights) right, where null weights are ones. `room` holds DEPTH rows of each.
float16 tile_product(Strip left, Strip right, __global const float *weights, int rows,
                     __local float4 *room) {
    const int column = get_local_id(0) % TILE, first = get_local_id(0) / TILE * LOADS;
    __local float *staged = (__local float *)room;
    float16 total = 0, run = 0;
    float lefts[LOADS], rights[LOADS];
    // The next rows are on their way while these are multiplied.
    for (int start = 0; start < rows + DEPTH; start += DEPTH) {
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            const int row = start + first + i;
            lefts[i] = entry(left, row, column, rows) * (weights && row < rows ? weights[row] : 1);
            rights[i] = entry(right, row, column, rows);
        }
        if (start) {
#pragma unroll
            for (int i = 0; i < DEPTH; i++) {
                const float4 a = room[(i * TILE + OWN_ROW) / 4];
                const float4 b = room[((DEPTH + i) * TILE + OWN_COLUMN) / 4];
                run = fma((float16)(a.xxxx, a.yyyy, a.zzzz, a.wwww), (float16)(b, b, b, b), run);
            }
        }
        if (start % RUN == 0) total += run, run = 0;
        barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll
        for (int i = 0; i < LOADS; i++) {
            staged[(first + i) * TILE + column] = lefts[i];
            staged[(DEPTH + first + i) * TILE + column] = rights[i];
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    return total + run;
}

// Of the matrix that dimension 2 names.
__global float *tile_at(__global float *matrices, int size, int down, int across) {
    return matrices + (get_group_id(2) * size + down * TILE) * size + across * TILE;
}

float16 own_part(__global const float *tile, int size) {
    __global const float4 *at = (__global const float4 *)(tile + OWN_ROW * size + OWN_COLUMN);
    return (float16)(at[0], at[size / 4], at[size / 2], at[size / 4 * 3]);
}

void store_own_part(__global float *tile, int size, float16 part) {
    __global float4 *at = (__global float4 *)(tile + OWN_ROW * size + OWN_COLUMN);
    at[0] = part.s0123, at[size / 4] = part.s4567;
    at[size / 2] = part.s89ab, at[size / 4 * 3] = part.scdef;
}

// diag(units) (values' diag(weights) values + cross) diag(units) + diag(diagonals), above tiles of
// zeros. `cross` may be null.
__kernel void gram(__global const float *values, int rows, int width, __global const float *weights,
                   __global const float *cross, __global const float *units,
                   __global const float *diagonals, __global float *matrices, int size) {
    __local float4 room[DEPTH * TILE / 2];
    const int across = get_group_id(0), down = get_group_id(1);
    const size_t k = get_group_id(2);
    const Strip left = {values + down * TILE, width, 1, width - down * TILE};
    const Strip right = {values + across * TILE, width, 1, width - across * TILE};
    float16 part = tile_product(left, right, weights + k * rows, across < down ? 0 : rows, room);
    if (cross && across >= down) part += own_part(cross + (down * size + across) * TILE, size);
    const int row = down * TILE + OWN_ROW, column = across * TILE + OWN_COLUMN;
    const float4 a = vload4(0, units + k * size + row), b = vload4(0, units + k * size + column);
    part = part * (float16)(a.xxxx, a.yyyy, a.zzzz, a.wwww) * (float16)(b, b, b, b);
    if (row == column) part.s05af += vload4(0, diagonals + k * size + row);
    store_own_part(tile_at(matrices, size, down, across), size, part);
}

// The elimination of a row of tiles, `panel`, takes three launches. First its tile of the diagonal
// becomes its own root, by the same method on single values.
__kernel void root_of_corner(__global float *matrices, int size, int panel, __global int *failed) {
    __local float corner[TILE][TILE];
    __global float *tile = tile_at(matrices, size, panel, panel);
    const int column = get_local_id(0) % TILE, first = get_local_id(0) / TILE;
    for (int row = first; row < TILE; row += ITEMS / TILE)
        corner[row][column] = column < row ? 0 : tile[row * size + column];
    for (int pivot = 0; pivot < TILE; pivot++) {
        barrier(CLK_LOCAL_MEM_FENCE);
        const float share = (column == pivot ? 1 : corner[pivot][column]) / corner[pivot][pivot];
#pragma unroll
        for (int i = 0; i < TILE; i += ITEMS / TILE) {
            const int row = first + i;
            if (row > pivot && (column >= row || column <= pivot))
                corner[row][column] = fma(-corner[pivot][row], share, corner[row][column]);
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int row = first; row < TILE; row += ITEMS / TILE) {
        const float pivot = corner[row][row];
        if (column == row && !(pivot > 0)) atomic_or(failed + get_group_id(2), 1);
        const float value = column < row ? corner[row][column] : column == row;
        tile[row * size + column] = value / sqrt(pivot);
    }
}

// That root multiplies the panel's other tiles.
__kernel void scale_panel(__global float *matrices, int size, int panel) {
    __local float4 room[DEPTH * TILE / 2];
    const int across = get_group_id(0) + (get_group_id(0) >= panel);
    __global float *tile = tile_at(matrices, size, panel, across);
    const Strip left = {tile_at(matrices, size, panel, panel), 1, size, TILE};
    const Strip right = {tile, size, 1, TILE};
    const float16 part = tile_product(left, right, 0, TILE, room);
    barrier(CLK_GLOBAL_MEM_FENCE);
    store_own_part(tile, size, part);
}

// And the panel is taken from the rows below it.
__kernel void eliminate(__global float *matrices, int size, int panel) {
    __local float4 room[DEPTH * TILE / 2];
    const int across = get_group_id(0), down = panel + 1 + get_group_id(1);
    const bool stays_zero = panel < across && across < down;
    const Strip left = {tile_at(matrices, size, panel, down), size, 1, TILE};
    const Strip right = {tile_at(matrices, size, panel, across), size, 1, TILE};
    const float16 part = tile_product(left, right, 0, stays_zero ? 0 : TILE, room);
    __global float *tile = tile_at(matrices, size, down, across);
    if (!stays_zero) store_own_part(tile, size, own_part(tile, size) - part);
}

// From the root of a matrix with a diagonal of ones to that of the matrix itself.
__kernel void scale_columns(__global float *matrices, int size, __global const float *units) {
    const int across = get_group_id(0), down = get_group_id(1);
    const float4 b = vload4(0, units + get_group_id(2) * size + across * TILE + OWN_COLUMN);
    __global float *tile = tile_at(matrices, size, down, across);
    if (across <= down) store_own_part(tile, size, own_part(tile, size) * (float16)(b, b, b, b));
}
