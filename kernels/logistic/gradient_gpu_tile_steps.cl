// The steps of gradient_gpu_fused.cl, for models that fit on a GPU's chip.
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
//   PARTS       1, or 2 to cut tiles down the middle when two whole ones do not fit
//   STAGES      parts in local memory at once; at least PARTS
//   *_STRIDE    chunks from one line of a local array to the next

#define ITEMS (32 * WARPS)
#define ROW_STEPS (TILE_ROWS / STEP)
#define OUTPUT_STEPS ((OUTPUTS + STEP_OUTPUTS - 1) / STEP_OUTPUTS)
#define PART_STEPS ((FEATURE_STEPS + PARTS - 1) / PARTS)
#define TURNS ((PART_STEPS + WARPS - 1) / WARPS)
#define CHAINED_TURNS 4
#define SHARES (WARPS < PART_STEPS ? WARPS : PART_STEPS)
#define ROW_ITEMS (ITEMS / TILE_ROWS)
#define EVEN_SPLIT ((OUTPUTS + ROW_ITEMS - 1) / ROW_ITEMS)
// 1, 2 or a multiple of 4, to be read as vectors.
#define ITEM_OUTPUTS (EVEN_SPLIT <= 2 ? EVEN_SPLIT : (EVEN_SPLIT + 3) / 4 * 4)
#define OWN_ROW (ITEM / ROW_ITEMS)
#define FIRST_OWN_OUTPUT (ITEM % ROW_ITEMS * ITEM_OUTPUTS)

typedef struct {
    Chunk values[TILE_ROWS * VALUE_STRIDE];
    // Only in a tile's last part.
    int labels[TILE_ROWS];
    float weights[TILE_ROWS];
    Arrival arrival;
} Stage;

typedef float LogitShare[TILE_ROWS][SHARE_STRIDE * CHUNK_FLOATS];

// `blocks` holds each block's first row and row count, both multiples of TILE_ROWS. Rows that pad
// a block have weight 0.
typedef struct {
    __global const Chunk *values;
    __global const int *labels;
    __global const float *weights;
    __global const int2 *blocks;
    int block_count;
} Source;

// A place in this work-group's sequence of tiles, which runs on from block to block.
typedef struct {
    int block, row, end;
} Cursor;

INLINE Cursor start_of_block(int block, Source source) {
    const int2 rows = block < source.block_count ? source.blocks[block] : (int2)0;
    const Cursor cursor = {block, rows.x, rows.x + rows.y};
    return cursor;
}

INLINE int steps_of(const int part) {
    return part == PARTS - 1 ? FEATURE_STEPS - part * PART_STEPS : PART_STEPS;
}

// Starts copying a part of the tile at `cursor`, if there is one. Returns where to go on.
INLINE Cursor fetch_part(__local Stage *stage, const int part, Cursor cursor, Source source) {
    if (cursor.block < source.block_count) {
        const int width = steps_of(part) * STEP_VALUE_CHUNKS;
        __global const Chunk *values =
            source.values + (size_t)cursor.row * ROW_CHUNKS + part * PART_STEPS * STEP_VALUE_CHUNKS;
        start_lines(stage->values, VALUE_STRIDE, values, ROW_CHUNKS, TILE_ROWS, width,
                    &stage->arrival);
    }
    if (cursor.block < source.block_count && part == PARTS - 1) {
        const int width = TILE_ROWS / CHUNK_FLOATS;
        start_lines((__local Chunk *)stage->labels, width,
                    (__global const Chunk *)(source.labels + cursor.row), width, 1, width,
                    &stage->arrival);
        start_lines((__local Chunk *)stage->weights, width,
                    (__global const Chunk *)(source.weights + cursor.row), width, 1, width,
                    &stage->arrival);
        cursor.row += TILE_ROWS;
        if (cursor.row == cursor.end)
            cursor = start_of_block(cursor.block + get_num_groups(0), source);
    }
    end_of_part(&stage->arrival);
    return cursor;
}

// Whether this warp has a `turn`th step in a part. The compiler can tell for all but the last,
// which is therefore taken first, while other warps have work to hide its waits.
INLINE bool has_turn(const int part, const int turn) {
    const int steps_left = steps_of(part) - turn * WARPS;
    return steps_left >= WARPS || (steps_left > 0 && WARP < steps_left);
}

INLINE void load_all_outputs(__local const Chunk *lines, int step, const int stride,
                             Factors *factors) {
#pragma unroll
    for (int o = 0; o < OUTPUT_STEPS; o++)
        factors[o] = load_factors(lines, o * STEP_OUTPUTS * stride + step * STEP_FACTOR_CHUNKS,
                                  stride, OUTPUTS - o * STEP_OUTPUTS);
}

INLINE void chain_all_outputs(Values values, const Factors *factors, float4 *chain) {
#pragma unroll
    for (int term = 0; term < TERMS; term++)
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++)
            chain[o] = plus_term(term, values, factors[o], chain[o]);
}

INLINE int corner_of(const int row_step, const int turn) {
    return row_step * STEP * VALUE_STRIDE + turn * WARPS * STEP_VALUE_CHUNKS;
}

INLINE void chain_logits(const int turn, __local const Chunk *values,
                         __local const Chunk *coefficients, float4 chain[ROW_STEPS][OUTPUT_STEPS]) {
    Factors factors[OUTPUT_STEPS];
    load_all_outputs(coefficients, turn * WARPS, COEFFICIENT_STRIDE, factors);
#pragma unroll
    for (int r = 0; r < ROW_STEPS; r++)
        chain_all_outputs(load_values(values, corner_of(r, turn), VALUE_STRIDE), factors, chain[r]);
}

INLINE void add_part_logits(const int part, __local const Chunk *values,
                            __local const Chunk *coefficients,
                            float4 logits[ROW_STEPS][OUTPUT_STEPS]) {
    values += WARP * STEP_VALUE_CHUNKS;
    coefficients += (part * PART_STEPS + WARP) * STEP_FACTOR_CHUNKS;
#pragma unroll
    for (int last = TURNS - 1; last >= 0; last -= CHAINED_TURNS) {
        const bool is_first = part == 0 && last == TURNS - 1;
        float4 chain[ROW_STEPS][OUTPUT_STEPS] = {{0.0f}};
#pragma unroll
        for (int turn = last; turn > last - CHAINED_TURNS; turn--)
            if (turn >= 0 && has_turn(part, turn))
                chain_logits(turn, values, coefficients, chain);
#pragma unroll
        for (int r = 0; r < ROW_STEPS; r++)
#pragma unroll
            for (int o = 0; o < OUTPUT_STEPS; o++)
                logits[r][o] = is_first ? chain[r][o] : logits[r][o] + chain[r][o];
    }
}

INLINE void share_logits(float4 logits[ROW_STEPS][OUTPUT_STEPS], __local LogitShare *shares) {
#pragma unroll
    for (int r = 0; r < ROW_STEPS; r++)
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++) {
            const int row = r * STEP + QUAD, output = o * STEP_OUTPUTS + 2 * QUAD_ITEM;
            const float4 share = finished(logits[r][o], OUTPUTS - o * STEP_OUTPUTS);
            *(__local float2 *)&shares[WARP][row][output] = share.xy;
            *(__local float2 *)&shares[WARP][row + 8][output] = share.zw;
        }
}

// Up to four of a work-item's outputs, in one read.
INLINE float4 read_share(__local const float *first) {
    if (ITEM_OUTPUTS == 1)
        return *first;
    if (ITEM_OUTPUTS == 2)
        return (*(__local const float2 *)first).xyxy;
    return *(__local const float4 *)first;
}

// Outputs past the last get a logit that gives them no probability.
INLINE void gather_logits(__local const LogitShare *shares, float unit,
                          const float *intercepts, float *logits) {
#pragma unroll
    for (int first = 0; first < ITEM_OUTPUTS; first += 4) {
        const int output = FIRST_OWN_OUTPUT + first < OUTPUTS ? FIRST_OWN_OUTPUT + first : 0;
        float4 sum = read_share(&shares[0][OWN_ROW][output]);
#pragma unroll
        for (int share = 1; share < SHARES; share++)
            sum += read_share(&shares[share][OWN_ROW][output]);
        const float sums[4] = {sum.x, sum.y, sum.z, sum.w};
#pragma unroll
        for (int k = first; k < first + 4; k++)
            if (k < ITEM_OUTPUTS)
                logits[k] =
                    FIRST_OWN_OUTPUT + k < OUTPUTS ? sums[k % 4] * unit + intercepts[k] : -INFINITY;
    }
}

// Replaces this work-item's logits by residuals, before the row's weight, and returns what
// `loss_of` needs. `label` counts from the work-item's first output.
#if SOFTMAX
INLINE float2 to_residuals(float *logits, int label, __local float *exchange) {
    float largest = logits[0];
#pragma unroll
    for (int k = 1; k < ITEM_OUTPUTS; k++)
        largest = fmax(largest, logits[k]);
#pragma unroll
    for (int mask = 1; mask < ROW_ITEMS; mask *= 2)
        largest = fmax(largest, from_partner(largest, mask, exchange));

    float of_label = 0.0f, own = 0.0f, others = 0.0f;
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++) {
        const float shifted = logits[k] - largest, odds = exp(shifted);
        of_label = k == label ? shifted : of_label;
        own = k == label ? odds : own;
        logits[k] = k == label ? 0.0f : odds;
        others += logits[k];
    }
#pragma unroll
    for (int mask = 1; mask < ROW_ITEMS; mask *= 2) {
        own += from_partner(own, mask, exchange);
        others += from_partner(others, mask, exchange);
    }

    const float share = 1.0f / (own + others);
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++)
        logits[k] = share * (k == label ? -others : logits[k]);
    return (float2)(of_label, label >= 0 && label < ITEM_OUTPUTS ? others : 0.0f);
}

// The work-item's part of its row's loss: all of it for the one that has the label.
INLINE float loss_of(float2 outcome) {
    return softmax_loss(outcome.x, outcome.y);
}
#else
INLINE float2 to_residuals(float *logits, int label, __local float *exchange) {
    float loss = 0.0f;
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++) {
        const float2 outcome = sigmoid_outcome(logits[k], k == label);
        logits[k] = outcome.x;
        loss += outcome.y;
    }
    return loss;
}

INLINE float loss_of(float2 outcome) {
    return outcome.x;
}
#endif

// From the shares of a tile's logits to its weighted residuals. Returns what `loss_of` needs, and
// the row's weight.
INLINE float3 store_residuals(__local const Stage *last_part, __local const LogitShare *shares,
                              float logit_unit, const float *intercepts, float *intercept_gradient,
                              __local Chunk *residual_lines, __local float *exchange) {
    float own[ITEM_OUTPUTS];
    gather_logits(shares, logit_unit, intercepts, own);
    const int label = last_part->labels[OWN_ROW] - FIRST_CLASS - FIRST_OWN_OUTPUT;
    const float weight = last_part->weights[OWN_ROW];
    const float2 outcome = to_residuals(own, label, exchange);
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++) {
        const int output = FIRST_OWN_OUTPUT + k;
        own[k] *= weight;
        if (output < OUTPUTS)
            store_residual(residual_lines + output * RESIDUAL_STRIDE, OWN_ROW, own[k]);
        intercept_gradient[k] += own[k];
    }
    return (float3)(outcome, weight);
}

INLINE void load_residuals(__local const Chunk *residual_lines,
                           Factors residuals[ROW_STEPS][OUTPUT_STEPS]) {
#pragma unroll
    for (int r = 0; r < ROW_STEPS; r++)
        load_all_outputs(residual_lines, r, RESIDUAL_STRIDE, residuals[r]);
}

INLINE void add_part_gradient(const int part, __local const Chunk *values,
                              Factors residuals[ROW_STEPS][OUTPUT_STEPS],
                              __private float4 (*gradient)[OUTPUT_STEPS]) {
    values += WARP * STEP_VALUE_CHUNKS;
#pragma unroll
    for (int turn = TURNS - 1; turn >= 0; turn--) {
        if (!has_turn(part, turn))
            continue;
        float4 chain[OUTPUT_STEPS] = {0.0f};
#pragma unroll
        for (int r = 0; r < ROW_STEPS; r++) {
            const Values columns = load_transposed_values(values, corner_of(r, turn), VALUE_STRIDE);
            chain_all_outputs(columns, residuals[r], chain);
        }
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++)
            add_now(&gradient[turn][o], chain[o]);
    }
}

// Adds up what the work-items hold of a block's loss and intercepts' gradient.
INLINE void add_loss_and_intercepts(__global long *sums, float loss, const float *own_gradient,
                                    float scale, __local LogitShare *shares,
                                    __local float *exchange) {
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++)
        if (FIRST_OWN_OUTPUT + k < OUTPUTS)
            shares[0][OWN_ROW][FIRST_OWN_OUTPUT + k] = own_gradient[k];
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2)
        loss += from_partner(loss, mask, exchange);
    if (LANE == 0)
        add_loss(sums, loss);
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int output = ITEM; output < OUTPUTS; output += ITEMS) {
        float sum = 0.0f;
        for (int row = 0; row < TILE_ROWS; row++)
            sum += shares[0][row][output];
        add_fixed_point(sums + INTERCEPTS + output, sum, scale);
    }
}

INLINE void add_block_gradient(__global long *sums, float4 gradient[PARTS][TURNS][OUTPUT_STEPS],
                               float scale) {
#pragma unroll
    for (int part = 0; part < PARTS; part++)
#pragma unroll
        for (int turn = 0; turn < TURNS; turn++)
#pragma unroll
            for (int o = 0; o < OUTPUT_STEPS; o++)
                if (has_turn(part, turn))
                    add_gradient(sums + (part * PART_STEPS + turn * WARPS) * STEP, WARP * STEP,
                                 o * STEP_OUTPUTS,
                                 finished(gradient[part][turn][o], OUTPUTS - o * STEP_OUTPUTS),
                                 scale);
}

// Sets the first tiles on their way, and takes in the parameters. Returns where to go on fetching.
INLINE Cursor start_group(__local Stage *stages, __local Chunk *coefficients, float *intercepts,
                          Source source, __global const float *parameters) {
    if (ITEM < STAGES)
        prepare_arrival(&stages[ITEM].arrival);
    barrier(CLK_LOCAL_MEM_FENCE);
    Cursor ahead = start_of_block(get_group_id(0), source);
#pragma unroll
    for (int i = 0; i < STAGES; i++)
        ahead = fetch_part(stages + i, i % PARTS, ahead, source);
#pragma unroll 8
    for (uint i = ITEM; i < INTERCEPTS; i += ITEMS)
        store_coefficient(coefficients + i / PADDED_FEATURES * COEFFICIENT_STRIDE,
                          i % PADDED_FEATURES, parameters[i]);
#pragma unroll
    for (int k = 0; k < ITEM_OUTPUTS; k++)
        intercepts[k] = parameters[INTERCEPTS + min(FIRST_OWN_OUTPUT + k, OUTPUTS - 1)];
    return ahead;
}
