// Loss and gradient in one read of the rows, for models that fit on a GPU's chip.
//
// A work-group keeps the coefficients in local memory and a block's gradient in registers, with
// the features dealt out among its warps. For each tile of rows, while later tiles arrive:
//   1. each warp finds its features' share of the logits;
//   2. ROW_ITEMS work-items to a row add up the shares and turn them into residuals;
//   3. each warp adds to its features' gradient.
// A block's float32 result then goes to the exact sums, so it does not matter which group took it.
//
// Constants, from gpu_tiles.py:
//   WARPS       in a work-group; a power of two
//   TILE_ROWS   16 or 32
//   STAGES      tiles in local memory at once
//   *_STRIDE    chunks from one line of a local array to the next

#define ITEMS (32 * WARPS)
#define ROW_STEPS (TILE_ROWS / STEP)
#define FEATURE_STEPS (PADDED_FEATURES / STEP)
#define OUTPUT_STEPS ((OUTPUTS + STEP_OUTPUTS - 1) / STEP_OUTPUTS)
#define WARP_STEPS ((FEATURE_STEPS + WARPS - 1) / WARPS)
#define SHARES (WARPS < FEATURE_STEPS ? WARPS : FEATURE_STEPS)
#define ROW_ITEMS (ITEMS / TILE_ROWS)
#define ITEM_OUTPUTS ((OUTPUTS + ROW_ITEMS - 1) / ROW_ITEMS)
#define OWN_ROW (ITEM / ROW_ITEMS)
#define FIRST_OWN_OUTPUT (ITEM % ROW_ITEMS * ITEM_OUTPUTS)

typedef struct {
    Chunk values[TILE_ROWS * VALUE_STRIDE];
    int labels[TILE_ROWS];
    float weights[TILE_ROWS];
} Tile;

typedef float LogitShare[TILE_ROWS][SHARE_STRIDE * CHUNK_FLOATS];
typedef float ResidualLine[RESIDUAL_STRIDE * CHUNK_FLOATS];

// A place in this work-group's sequence of tiles, which runs on from block to block.
typedef struct {
    int block, row, end;
} Cursor;

INLINE Cursor start_of_block(int block, __global const int2 *blocks, int block_count) {
    const int2 rows = block < block_count ? blocks[block] : (int2)0;
    const Cursor cursor = {block, rows.x, rows.x + rows.y};
    return cursor;
}

// Starts copying the tile at `cursor`, if there is one, and returns the place of the next.
INLINE Cursor fetch_tile(__local Tile *tile, Cursor cursor, __global const Chunk *values,
                         __global const int *labels, __global const float *weights,
                         __global const int2 *blocks, int block_count) {
    if (cursor.block < block_count) {
        start_tile_copy(tile->values, VALUE_STRIDE, values + (size_t)cursor.row * ROW_CHUNKS,
                        ROW_CHUNKS, TILE_ROWS, ROW_CHUNKS, TILE_ROWS, ROW_CHUNKS, ITEMS);
        if (ITEM < TILE_ROWS / CHUNK_FLOATS) {
            start_copy((__local Chunk *)tile->labels + ITEM,
                       (__global const Chunk *)(labels + cursor.row) + ITEM, true);
            start_copy((__local Chunk *)tile->weights + ITEM,
                       (__global const Chunk *)(weights + cursor.row) + ITEM, true);
        }
        cursor.row += TILE_ROWS;
        if (cursor.row == cursor.end)
            cursor = start_of_block(cursor.block + get_num_groups(0), blocks, block_count);
    }
    end_batch_of_copies();
    return cursor;
}

// Whether this warp has a `turn`th step of features. Only the last turn can fall short.
INLINE bool has_turn(const int turn) {
    return (turn + 1) * WARPS <= FEATURE_STEPS || turn * WARPS + WARP < FEATURE_STEPS;
}

INLINE void share_logits(__local const Chunk *values, __local const Chunk *coefficients,
                         __local LogitShare *shares) {
    float4 logits[ROW_STEPS][OUTPUT_STEPS] = {{0.0f}};
#pragma unroll
    for (int turn = 0; turn < WARP_STEPS; turn++) {
        if (!has_turn(turn))
            break;
        const int step = turn * WARPS + WARP;
        Values rows[ROW_STEPS];
#pragma unroll
        for (int r = 0; r < ROW_STEPS; r++)
            rows[r] = load_values(values + r * STEP * VALUE_STRIDE + step * STEP_VALUE_CHUNKS,
                                  VALUE_STRIDE);
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++) {
            const Factors factors = load_coefficients(
                coefficients + o * STEP_OUTPUTS * COEFFICIENT_STRIDE + step * STEP_FACTOR_CHUNKS,
                COEFFICIENT_STRIDE, OUTPUTS - o * STEP_OUTPUTS);
#pragma unroll
            for (int r = 0; r < ROW_STEPS; r++)
                logits[r][o] += product(rows[r], factors);
        }
    }
    if (!has_turn(0))
        return;
#pragma unroll
    for (int r = 0; r < ROW_STEPS; r++)
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++) {
            const int row = r * STEP + QUAD, output = o * STEP_OUTPUTS + 2 * QUAD_ITEM;
            *(__local float2 *)&shares[WARP][row][output] = logits[r][o].xy;
            *(__local float2 *)&shares[WARP][row + 8][output] = logits[r][o].zw;
        }
}

// Outputs past the last get a logit that gives them no probability.
INLINE void gather_logits(__local const LogitShare *shares, const float *intercepts,
                          float *logits) {
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++) {
        const int output = FIRST_OWN_OUTPUT + k;
        float sum = 0.0f;
#pragma unroll
        for (int share = 0; share < SHARES; share++)
            sum += shares[share][OWN_ROW][min(output, OUTPUTS - 1)];
        logits[k] = output < OUTPUTS ? sum + intercepts[k] : -INFINITY;
    }
}

// Replaces this work-item's logits by weighted residuals, and returns its part of the row's loss.
// `label` counts from the work-item's first output.
#if SOFTMAX
INLINE float to_residuals(float *logits, int label, float weight, __local float *exchange) {
    float largest = logits[0];
#pragma unroll
    for (int k = 1; k < ITEM_OUTPUTS; k++)
        largest = fmax(largest, logits[k]);
#pragma unroll
    for (int mask = 1; mask < ROW_ITEMS; mask *= 2)
        largest = fmax(largest, from_partner(largest, mask, exchange));

    float of_label = 0.0f, others = 0.0f;
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++) {
        const float shifted = logits[k] - largest;
        of_label = k == label ? shifted : of_label;
        logits[k] = k == label ? 0.0f : exp(shifted);
        others += logits[k];
    }
#pragma unroll
    for (int mask = 1; mask < ROW_ITEMS; mask *= 2) {
        of_label += from_partner(of_label, mask, exchange);
        others += from_partner(others, mask, exchange);
    }

    const float share = weight / (exp(of_label) + others);
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++)
        logits[k] = share * (k == label ? -others : logits[k]);
    return FIRST_OWN_OUTPUT == 0 ? weight * softmax_loss(of_label, others) : 0.0f;
}
#else
INLINE float to_residuals(float *logits, int label, float weight, __local float *exchange) {
    float loss = 0.0f;
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++) {
        const float2 outcome = sigmoid_outcome(logits[k], k == label);
        logits[k] = weight * outcome.x;
        loss += outcome.y;
    }
    return weight * loss;
}
#endif

INLINE void store_own_outputs(__local ResidualLine *residuals, const float *own) {
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++)
        if (FIRST_OWN_OUTPUT + k < OUTPUTS)
            residuals[FIRST_OWN_OUTPUT + k][OWN_ROW] = own[k];
}

INLINE void add_tile_gradient(__local const Chunk *values, __local const Chunk *residuals,
                              float4 gradient[WARP_STEPS][OUTPUT_STEPS]) {
#pragma unroll
    for (int r = 0; r < ROW_STEPS; r++) {
        Factors factors[OUTPUT_STEPS];
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++)
            factors[o] = load_residuals(
                residuals + o * STEP_OUTPUTS * RESIDUAL_STRIDE + r * STEP_FACTOR_CHUNKS,
                RESIDUAL_STRIDE);
#pragma unroll
        for (int turn = 0; turn < WARP_STEPS; turn++) {
            if (!has_turn(turn))
                break;
            const int step = turn * WARPS + WARP;
            const Values columns = load_transposed_values(
                values + r * STEP * VALUE_STRIDE + step * STEP_VALUE_CHUNKS, VALUE_STRIDE);
#pragma unroll
            for (int o = 0; o < OUTPUT_STEPS; o++)
                gradient[turn][o] += product(columns, factors[o]);
        }
    }
}

// Adds up what the work-items hold of a block's loss and intercepts' gradient.
INLINE void add_loss_and_intercepts(__global long *sums, float loss, const float *own_gradient,
                                    float scale, __local ResidualLine *lines,
                                    __local float *exchange) {
    store_own_outputs(lines, own_gradient);
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2)
        loss += from_partner(loss, mask, exchange);
    if (LANE == 0)
        add_loss(sums, loss);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int output = ITEM; output < OUTPUTS; output += ITEMS) {
        float sum = 0.0f;
        for (int row = 0; row < TILE_ROWS; row++)
            sum += lines[output][row];
        add_fixed_point(sums + INTERCEPTS + output, sum, scale);
    }
}

// `blocks` holds each block's first row and row count, both multiples of TILE_ROWS. Rows that pad
// a block have weight 0.
__kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void gradient(__global const Chunk *values, __global const int *labels,
              __global const float *weights, __global const int2 *blocks, int block_count,
              __global const float *parameters, float scale, __global long *sums) {
    __local Tile tiles[STAGES];
    __local Chunk coefficients[OUTPUTS * COEFFICIENT_STRIDE];
    __local Chunk share_chunks[SHARES * TILE_ROWS * SHARE_STRIDE];
    __local Chunk residual_chunks[OUTPUT_STEPS * STEP_OUTPUTS * RESIDUAL_STRIDE];
    __local float exchange[ITEMS];
    __local LogitShare *shares = (__local LogitShare *)share_chunks;
    __local ResidualLine *residuals = (__local ResidualLine *)residual_chunks;

    const int line_chunks = PADDED_FEATURES / CHUNK_FLOATS;
    for (int i = ITEM; i < OUTPUTS * line_chunks; i += ITEMS)
        start_copy(coefficients + i / line_chunks * COEFFICIENT_STRIDE + i % line_chunks,
                   (__global const Chunk *)parameters + i, true);
    float intercepts[ITEM_OUTPUTS];
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++)
        intercepts[k] = parameters[INTERCEPTS + min(FIRST_OWN_OUTPUT + k, OUTPUTS - 1)];

    Cursor ahead = start_of_block(get_group_id(0), blocks, block_count);
    for (int stage = 0; stage < STAGES; stage++)
        ahead = fetch_tile(tiles + stage, ahead, values, labels, weights, blocks, block_count);

    int stage = 0;
    for (int block = get_group_id(0); block < block_count; block += get_num_groups(0)) {
        float4 gradient[WARP_STEPS][OUTPUT_STEPS] = {{0.0f}};
        float intercept_gradient[ITEM_OUTPUTS] = {0.0f};
        float loss = 0.0f;

        for (int rows_left = blocks[block].y; rows_left > 0; rows_left -= TILE_ROWS) {
            __local Tile *tile = tiles + stage;
            await_oldest_batch();
            barrier(CLK_LOCAL_MEM_FENCE);
            share_logits(tile->values, coefficients, shares);
            barrier(CLK_LOCAL_MEM_FENCE);

            float own[ITEM_OUTPUTS];
            gather_logits(shares, intercepts, own);
            const int label = tile->labels[OWN_ROW] - FIRST_CLASS - FIRST_OWN_OUTPUT;
            loss += to_residuals(own, label, tile->weights[OWN_ROW], exchange);
            store_own_outputs(residuals, own);
#pragma unroll
            for (int k = 0; k < ITEM_OUTPUTS; k++)
                intercept_gradient[k] += own[k];
            barrier(CLK_LOCAL_MEM_FENCE);

            add_tile_gradient(tile->values, residual_chunks, gradient);
            barrier(CLK_LOCAL_MEM_FENCE);
            ahead = fetch_tile(tile, ahead, values, labels, weights, blocks, block_count);
            stage = stage + 1 == STAGES ? 0 : stage + 1;
        }

        add_loss_and_intercepts(sums, loss, intercept_gradient, scale, residuals, exchange);
#pragma unroll
        for (int turn = 0; turn < WARP_STEPS; turn++)
#pragma unroll
            for (int o = 0; o < OUTPUT_STEPS; o++)
                if (has_turn(turn))
                    add_gradient(sums, (turn * WARPS + WARP) * STEP, o * STEP_OUTPUTS,
                                 gradient[turn][o], scale);
    }
}
