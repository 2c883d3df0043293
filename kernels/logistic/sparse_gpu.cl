// Scores and residuals of sparse rows, for GPUs. problem.py states what is computed, and
// sparse_gpu_atomics.cl goes on to the gradient.
//
// Rows are cut into pieces of a few hundred values at most, so that a long row keeps many teams
// busy and an empty one none. A team is 2 ** team_bits neighbouring work-items. OUTPUT_LANES of
// them lie across the outputs, and such sets take a piece's values in turn. So with one output a
// team reads neighbouring values, and with many it reads neighbouring coefficients.
//
// Constants, from sparse_plan.py:
//   GROUP_ITEMS   the size of every work-group
//   OUTPUT_LANES  a power of two, and no more than a team

#define ITEM ((int)get_local_id(0))
#define GROUP_KERNEL __kernel __attribute__((reqd_work_group_size(GROUP_ITEMS, 1, 1)))
#define TEAM (1 << team_bits)
#define TEAM_LANE (ITEM & (TEAM - 1))
// Work-items that read a team apart would otherwise meet in one bank of local memory.
#define SPREAD(item) ((item) + (item) / 32)

// The second dimension of the launch counts sets of OUTPUT_LANES outputs.
GROUP_KERNEL void piece_scores(__global const int *restrict piece_starts, int pieces,
                               __global const int *restrict columns,
                               __global const float *restrict values, int value_mask, int team_bits,
                               __global const Record *restrict table,
                               __global float *restrict scores) {
    __local float partial[SPREAD(GROUP_ITEMS)];
    const int teams = GROUP_ITEMS >> team_bits, first_piece = get_group_id(0) * teams;
    const int output = get_group_id(1) * OUTPUT_LANES + ITEM % OUTPUT_LANES;

    const int piece = first_piece + (ITEM >> team_bits);
    float sum = 0.0f;
    if (piece < pieces && output < OUTPUTS) {
        const int end = piece_starts[piece + 1], step = TEAM / OUTPUT_LANES;
#pragma unroll 4
        for (int at = piece_starts[piece] + TEAM_LANE / OUTPUT_LANES; at < end; at += step)
            sum += VALUE(at) * table[columns[at]].coefficients[output];
    }
    partial[SPREAD(ITEM)] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);

    // The first work-items total one output of one team each, so that the other warps can leave.
    const int team = ITEM / OUTPUT_LANES;
    if (team < teams && first_piece + team < pieces && output < OUTPUTS) {
        float total = 0.0f;
        for (int lane = ITEM % OUTPUT_LANES; lane < TEAM; lane += OUTPUT_LANES)
            total += partial[SPREAD(team * TEAM + lane)];
        scores[(size_t)(first_piece + team) * OUTPUTS + output] = total;
    }
}

// Replaces a model's logits of one row by its residuals, and returns its loss. None is weighted.
#if SOFTMAX
INLINE float to_residuals(__global float *logits, int label) {
    float largest = logits[0];
    for (int k = 1; k < MODEL_OUTPUTS; k++)
        largest = logits[k] > largest ? logits[k] : largest;
    float of_label = 0.0f, others = 0.0f;
    for (int k = 0; k < MODEL_OUTPUTS; k++) {
        of_label = k == label ? logits[k] - largest : of_label;
        others += k == label ? 0.0f : exp(logits[k] - largest);
    }
    const float share = 1.0f / (exp(of_label) + others);
    for (int k = 0; k < MODEL_OUTPUTS; k++)
        logits[k] = share * (k == label ? -others : exp(logits[k] - largest));
    return softmax_loss(of_label, others);
}
#else
INLINE float to_residuals(__global float *logits, int label) {
    float loss = 0.0f;
    for (int k = 0; k < MODEL_OUTPUTS; k++) {
        const float2 outcome = sigmoid_outcome(logits[k], k + FIRST_CLASS == label);
        logits[k] = outcome.x;
        loss += outcome.y;
    }
    return loss;
}
#endif

INLINE float sum_of_rows(__global const float *column, int rows, size_t stride) {
    float sum = 0.0f;
    for (int row = 0; row < rows; row++)
        sum += column[row * stride];
    return sum;
}

// A work-group takes GROUP_ITEMS rows. `lines` is [rows][OUTPUTS]: it comes with the logits of any
// dense part, and leaves with weighted residuals. `losses` is working memory, [rows][LOSSES].
GROUP_KERNEL void residuals(__global const int *first_pieces, __global const float *scores,
                            __global const int *labels, __global const float *weights,
                            int row_count, __global const float *dense_parameters, float scale,
                            int is_curvature, __global float *lines, __global float *losses,
                            __global long *sums) {
    const size_t first_row = get_group_id(0) * GROUP_ITEMS;
    const int rows = min(GROUP_ITEMS, row_count - (int)first_row);
    lines += first_row * OUTPUTS;
    losses += first_row * LOSSES;

    for (int at = ITEM; at < rows * OUTPUTS; at += GROUP_ITEMS) {
        const size_t row = first_row + at / OUTPUTS;
        const int output = at % OUTPUTS;
        float logit = PADDED_FEATURES ? lines[at] : 0.0f;
        for (size_t piece = first_pieces[row]; piece < first_pieces[row + 1]; piece++)
            logit += scores[piece * OUTPUTS + output];
        lines[at] = logit + dense_parameters[INTERCEPTS + output];
    }
    barrier(CLK_GLOBAL_MEM_FENCE);

    for (int at = ITEM; at < rows * MODELS; at += GROUP_ITEMS) {
        const int row = at / MODELS, model = at % MODELS, label = labels[first_row + row];
        const float weight = weights[first_row + row];
        const float taken = IS_HELD_OUT(label, model) ? 0.0f : weight;
        __global float *line = lines + (size_t)at * MODEL_OUTPUTS;
        const float loss = to_residuals(line, CLASS_OF(label));
        for (int k = 0; k < MODEL_OUTPUTS; k++) {
            const float own = taken * (is_curvature ? CURVATURE_OF(line[k]) : line[k]);
            // The loss reports what is not finite, which no integer could hold.
            line[k] = isfinite(own) ? own : 0.0f;
        }
        losses[row * LOSSES + model] = taken * loss;
        if (FOLDS)
            losses[row * LOSSES + HELD_OUT_LOSS(model)] = (weight - taken) * CAPPED(loss);
    }
    barrier(CLK_GLOBAL_MEM_FENCE);

    for (int k = ITEM; k < OUTPUTS; k += GROUP_ITEMS)
        add_fixed_point(sums + INTERCEPTS + k, sum_of_rows(lines + k, rows, OUTPUTS), scale);
    for (int which = GROUP_ITEMS - 1 - ITEM; which < LOSSES; which += GROUP_ITEMS)
        add_loss(sums, which, sum_of_rows(losses + which, rows, LOSSES));
}
