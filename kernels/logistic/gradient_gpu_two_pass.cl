// Loss and gradient in two reads of the rows, for models too large for a GPU's chip.
//
// Three kernels run over a span of `rows` rows from `first_row`, and meet in `scores`, which is
// [SEGMENTS][OUTPUTS][rows]:
//   logits      a tiled product. Long rows are cut into segments, so that few rows fill a GPU;
//   residuals   adds up the segments and leaves weighted residuals in the first; sums the loss;
//   gradient    a tiled product over each block of rows, added to the exact sums.
//
// Constants, from gpu_tiles.py:
//   WARP_STEPS        steps of rows (logits) or features (gradient) that a warp holds
//   TILE_ROWS         rows of a work-group in `logits` and `residuals`; shards are padded to it
//   TILE_FEATURES     features of a work-group in `gradient`
//   TILE_OUTPUTS      outputs of a work-group; a multiple of STEP_OUTPUTS
//   DEPTH_FEATURES    features in a stage of `logits`; a multiple of STEP
//   DEPTH_ROWS        rows in a stage of `gradient`; a multiple of STEP that divides TILE_ROWS
//   SEGMENT_FEATURES  a multiple of DEPTH_FEATURES
//   STAGES            stages in local memory at once
//   *_STRIDE          chunks from one line of a local array to the next

#define WARP_LINES (WARP_STEPS * STEP)
#define LOGIT_ITEMS (32 * TILE_ROWS / WARP_LINES)
#define GRADIENT_ITEMS (32 * TILE_FEATURES / WARP_LINES)
#define OUTPUT_STEPS (TILE_OUTPUTS / STEP_OUTPUTS)
#define OUTPUT_TILES ((OUTPUTS + TILE_OUTPUTS - 1) / TILE_OUTPUTS)
#define FEATURE_TILES ((PADDED_FEATURES + TILE_FEATURES - 1) / TILE_FEATURES)
#define SEGMENTS ((PADDED_FEATURES + SEGMENT_FEATURES - 1) / SEGMENT_FEATURES)

typedef struct {
    Chunk values[TILE_ROWS * VALUE_STRIDE];
    Chunk coefficients[TILE_OUTPUTS * COEFFICIENT_STRIDE];
} LogitStage;

typedef struct {
    Chunk values[DEPTH_ROWS * TRANSPOSED_STRIDE];
    Chunk residuals[TILE_OUTPUTS * RESIDUAL_STRIDE];
} GradientStage;

// What is left of `total` from `first`, or a whole tile if the compiler can tell it always is.
INLINE int left_of(const int total, int first, const int tile) {
    return total % tile == 0 ? tile : total - first;
}

INLINE void fetch_logit_stage(__local LogitStage *stage, __global const Chunk *rows,
                              __global const float *parameters, int first_output, int feature,
                              int end) {
    if (feature < end) {
        const int features = left_of(PADDED_FEATURES, feature, DEPTH_FEATURES);
        start_tile_copy(stage->values, VALUE_STRIDE, rows + feature / CHUNK_VALUES, ROW_CHUNKS,
                        TILE_ROWS, DEPTH_FEATURES / CHUNK_VALUES, TILE_ROWS,
                        features / CHUNK_VALUES, LOGIT_ITEMS);
        __global const float *corner = parameters + (size_t)first_output * PADDED_FEATURES + feature;
        start_tile_copy(stage->coefficients, COEFFICIENT_STRIDE, (__global const Chunk *)corner,
                        PADDED_FEATURES / CHUNK_FLOATS, TILE_OUTPUTS, DEPTH_FEATURES / CHUNK_FLOATS,
                        left_of(OUTPUTS, first_output, TILE_OUTPUTS), features / CHUNK_FLOATS,
                        LOGIT_ITEMS);
    }
    end_batch_of_copies();
}

INLINE void add_stage_logits(__local const LogitStage *stage,
                             float4 sum[WARP_STEPS][OUTPUT_STEPS]) {
    __local const Chunk *values = stage->values + WARP * WARP_LINES * VALUE_STRIDE;
    for (int step = 0; step < DEPTH_FEATURES / STEP; step++) {
        Values rows[WARP_STEPS];
#pragma unroll
        for (int r = 0; r < WARP_STEPS; r++)
            rows[r] = load_values(values + r * STEP * VALUE_STRIDE + step * STEP_VALUE_CHUNKS,
                                  VALUE_STRIDE);
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++) {
            const int corner = o * STEP_OUTPUTS * COEFFICIENT_STRIDE + step * STEP_FACTOR_CHUNKS;
            const Factors factors =
                load_coefficients(stage->coefficients + corner, COEFFICIENT_STRIDE, STEP_OUTPUTS);
#pragma unroll
            for (int r = 0; r < WARP_STEPS; r++)
                sum[r][o] += product(rows[r], factors);
        }
    }
}

// Groups that read the same rows are neighbours, so that the cache serves all but the first.
__kernel __attribute__((reqd_work_group_size(LOGIT_ITEMS, 1, 1)))
void logits(__global const Chunk *values, int first_row, int rows,
            __global const float *parameters, __global float *scores) {
    __local LogitStage stages[STAGES];
    const int group = get_group_id(0);
    const int first_output = group % OUTPUT_TILES * TILE_OUTPUTS;
    const int segment = group / OUTPUT_TILES % SEGMENTS;
    const int tile_row = group / OUTPUT_TILES / SEGMENTS * TILE_ROWS;
    const int start = segment * SEGMENT_FEATURES;
    const int end = min(start + SEGMENT_FEATURES, PADDED_FEATURES);
    __global const Chunk *tile = values + (size_t)(first_row + tile_row) * ROW_CHUNKS;

    for (int i = 0; i < STAGES; i++)
        fetch_logit_stage(stages + i, tile, parameters, first_output, start + i * DEPTH_FEATURES,
                          end);
    float4 sum[WARP_STEPS][OUTPUT_STEPS] = {{0.0f}};
    for (int feature = start, i = 0; feature < end; feature += DEPTH_FEATURES) {
        await_oldest_batch();
        barrier(CLK_LOCAL_MEM_FENCE);
        add_stage_logits(stages + i, sum);
        barrier(CLK_LOCAL_MEM_FENCE);
        fetch_logit_stage(stages + i, tile, parameters, first_output,
                          feature + STAGES * DEPTH_FEATURES, end);
        i = i + 1 == STAGES ? 0 : i + 1;
    }

#pragma unroll
    for (int r = 0; r < WARP_STEPS; r++)
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++) {
            const int row = tile_row + WARP * WARP_LINES + r * STEP + QUAD;
            const int output = first_output + o * STEP_OUTPUTS + 2 * QUAD_ITEM;
            __global float *at = scores + ((size_t)segment * OUTPUTS + output) * rows + row;
            if (output < OUTPUTS) {
                at[0] = sum[r][o].x;
                at[8] = sum[r][o].z;
            }
            if (output + 1 < OUTPUTS) {
                at[rows] = sum[r][o].y;
                at[rows + 8] = sum[r][o].w;
            }
        }
}

// Outputs are taken BATCH at a time, so that their reads overlap and long sums stay accurate.
#define BATCH 8

// Outputs past the last get a logit that gives them no probability.
INLINE void read_logits(__global const float *scores, size_t rows,
                        __global const float *intercepts, int first, float *batch) {
#pragma unroll
    for (int k = 0; k < BATCH; k++) {
        const int output = min(first + k, OUTPUTS - 1);
        float sum = scores[output * rows];
        for (int segment = 1; segment < SEGMENTS; segment++)
            sum += scores[((size_t)segment * OUTPUTS + output) * rows];
        batch[k] = first + k < OUTPUTS ? sum + intercepts[output] : -INFINITY;
    }
}

// Replaces one row's logits by its weighted residuals, and returns its loss.
#if SOFTMAX
INLINE float to_residuals(__global float *scores, size_t rows, __global const float *intercepts,
                          int label, float weight) {
    float batch[BATCH];
    float largest = -FLT_MAX, label_logit = 0.0f, others = 0.0f;
    for (int first = 0; first < OUTPUTS; first += BATCH) {
        read_logits(scores, rows, intercepts, first, batch);
        const float largest_before = largest;
#pragma unroll
        for (int k = 0; k < BATCH; k++)
            largest = fmax(largest, batch[k]);
        float sum = 0.0f;
#pragma unroll
        for (int k = 0; k < BATCH; k++) {
            label_logit = first + k == label ? batch[k] : label_logit;
            sum += first + k == label ? 0.0f : exp(batch[k] - largest);
        }
        others = others * exp(largest_before - largest) + sum;
    }

    const float share = weight / (exp(label_logit - largest) + others);
    for (int first = 0; first < OUTPUTS; first += BATCH) {
        read_logits(scores, rows, intercepts, first, batch);
#pragma unroll
        for (int k = 0; k < BATCH; k++)
            if (first + k < OUTPUTS)
                scores[(first + k) * rows] =
                    share * (first + k == label ? -others : exp(batch[k] - largest));
    }
    return weight * softmax_loss(label_logit - largest, others);
}
#else
INLINE float to_residuals(__global float *scores, size_t rows, __global const float *intercepts,
                          int label, float weight) {
    float loss = 0.0f;
    for (int first = 0; first < OUTPUTS; first += BATCH) {
        float batch[BATCH], sum = 0.0f;
        read_logits(scores, rows, intercepts, first, batch);
#pragma unroll
        for (int k = 0; k < BATCH; k++)
            if (first + k < OUTPUTS) {
                const float2 outcome = sigmoid_outcome(batch[k], first + k == label);
                scores[(first + k) * rows] = weight * outcome.x;
                sum += outcome.y;
            }
        loss += sum;
    }
    return weight * loss;
}
#endif

__kernel __attribute__((reqd_work_group_size(TILE_ROWS, 1, 1)))
void residuals(__global const int *labels, __global const float *weights, int first_row, int rows,
               __global const float *parameters, __global float *scores, __global long *sums) {
    __local float losses[TILE_ROWS];
    const int row = get_global_id(0);
    losses[ITEM] = to_residuals(scores + row, rows, parameters + INTERCEPTS,
                                labels[first_row + row] - FIRST_CLASS, weights[first_row + row]);
    for (int apart = TILE_ROWS / 2; apart > 0; apart /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (ITEM < apart)
            losses[ITEM] += losses[ITEM + apart];
    }
    if (ITEM == 0)
        add_loss(sums, losses[0]);
}

// `values` and `residuals` are the corners of this work-group's part of a block.
INLINE void fetch_gradient_stage(__local GradientStage *stage, __global const Chunk *values,
                                 int features, __global const float *residuals, int outputs,
                                 int residual_rows, int row, int end) {
    if (row < end) {
        start_tile_copy(stage->values, TRANSPOSED_STRIDE, values + (size_t)row * ROW_CHUNKS,
                        ROW_CHUNKS, DEPTH_ROWS, TILE_FEATURES / CHUNK_VALUES, DEPTH_ROWS,
                        features / CHUNK_VALUES, GRADIENT_ITEMS);
        start_tile_copy(stage->residuals, RESIDUAL_STRIDE,
                        (__global const Chunk *)(residuals + row), residual_rows / CHUNK_FLOATS,
                        TILE_OUTPUTS, DEPTH_ROWS / CHUNK_FLOATS, outputs, DEPTH_ROWS / CHUNK_FLOATS,
                        GRADIENT_ITEMS);
    }
    end_batch_of_copies();
}

INLINE void add_stage_gradient(__local const GradientStage *stage,
                               float4 sum[WARP_STEPS][OUTPUT_STEPS]) {
    __local const Chunk *values = stage->values + WARP * WARP_STEPS * STEP_VALUE_CHUNKS;
    for (int step = 0; step < DEPTH_ROWS / STEP; step++) {
        Values columns[WARP_STEPS];
#pragma unroll
        for (int f = 0; f < WARP_STEPS; f++)
            columns[f] = load_transposed_values(
                values + step * STEP * TRANSPOSED_STRIDE + f * STEP_VALUE_CHUNKS,
                TRANSPOSED_STRIDE);
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++) {
            const int corner = o * STEP_OUTPUTS * RESIDUAL_STRIDE + step * STEP_FACTOR_CHUNKS;
            const Factors factors = load_residuals(stage->residuals + corner, RESIDUAL_STRIDE);
#pragma unroll
            for (int f = 0; f < WARP_STEPS; f++)
                sum[f][o] += product(columns[f], factors);
        }
    }
}

// The sum of a stage's residuals for the output that has this work-item's number.
INLINE float own_residual_sum(__local const GradientStage *stage) {
    float4 sum = 0.0f;
#pragma unroll
    for (int chunk = 0; chunk < DEPTH_ROWS / CHUNK_FLOATS; chunk++)
        sum += as_float4(stage->residuals[ITEM * RESIDUAL_STRIDE + chunk]);
    return (sum.x + sum.y) + (sum.z + sum.w);
}

// `blocks` holds each block's first row and row count. TILE_OUTPUTS is at most GRADIENT_ITEMS.
__kernel __attribute__((reqd_work_group_size(GRADIENT_ITEMS, 1, 1)))
void gradient(__global const Chunk *values, __global const int2 *blocks, int first_block,
              int first_row, int rows, __global const float *scores, float scale,
              __global long *sums) {
    __local GradientStage stages[STAGES];
    const int group = get_group_id(0);
    const int first_output = group % OUTPUT_TILES * TILE_OUTPUTS;
    const int first_feature = group / OUTPUT_TILES % FEATURE_TILES * TILE_FEATURES;
    const int2 block = blocks[first_block + group / OUTPUT_TILES / FEATURE_TILES];
    const int features = left_of(PADDED_FEATURES, first_feature, TILE_FEATURES);
    const int outputs = left_of(OUTPUTS, first_output, TILE_OUTPUTS);
    const bool has_intercept = first_feature == 0 && ITEM < min(outputs, TILE_OUTPUTS);
    __global const Chunk *corner =
        values + (size_t)block.x * ROW_CHUNKS + first_feature / CHUNK_VALUES;
    __global const float *residuals = scores + (size_t)first_output * rows + block.x - first_row;

    for (int i = 0; i < STAGES; i++)
        fetch_gradient_stage(stages + i, corner, features, residuals, outputs, rows,
                             i * DEPTH_ROWS, block.y);
    float4 sum[WARP_STEPS][OUTPUT_STEPS] = {{0.0f}};
    float intercept_sum = 0.0f;
    for (int row = 0, i = 0; row < block.y; row += DEPTH_ROWS) {
        await_oldest_batch();
        barrier(CLK_LOCAL_MEM_FENCE);
        if (WARP * WARP_LINES < features)
            add_stage_gradient(stages + i, sum);
        if (has_intercept)
            intercept_sum += own_residual_sum(stages + i);
        barrier(CLK_LOCAL_MEM_FENCE);
        fetch_gradient_stage(stages + i, corner, features, residuals, outputs, rows,
                             row + STAGES * DEPTH_ROWS, block.y);
        i = i + 1 == STAGES ? 0 : i + 1;
    }

    if (has_intercept)
        add_fixed_point(sums + INTERCEPTS + first_output + ITEM, intercept_sum, scale);
#pragma unroll
    for (int f = 0; f < WARP_STEPS; f++) {
        const int feature = first_feature + WARP * WARP_LINES + f * STEP;
#pragma unroll
        for (int o = 0; o < OUTPUT_STEPS; o++)
            if (feature < PADDED_FEATURES)
                add_gradient(sums, feature, first_output + o * STEP_OUTPUTS, sum[f][o], scale);
    }
}
