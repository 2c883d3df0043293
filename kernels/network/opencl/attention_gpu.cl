// attention.cl on a GPU. A work-item holds one query and its sums in registers, and its work-group
// takes the keys and values of one head through local memory, where all read the same address.
//
// ITEMS       of a work-group
// STAGE_KEYS  in local memory at a time; a multiple of STEP_KEYS

#define STEP_KEYS 8
#define QUADS ((WIDTH + 3) / 4)
#define FOR_QUADS(q) UNROLLED(q, QUADS)

// A last step is filled with the last token.
#define load_stage(stage, tokens, count, step) \
    for (int at = get_local_id(0); at < STAGE_KEYS * QUADS; at += ITEMS) { \
        const int token = min(at / QUADS, count - 1), c = at % QUADS * 4; \
        stage[at] = load_some(tokens + (token * step + c), WIDTH % 4 ? WIDTH - c : 4); \
    }

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void attention(int images, READS(queries), READS(keys), READS(values), WRITES(output),
               Attention attention)
{
    local float4 staged_keys[STAGE_KEYS * QUADS], staged_values[STAGE_KEYS * QUADS];

    SEEK(queries); SEEK(keys); SEEK(values); SEEK(output);
    const int head = get_global_id(1), image = get_global_id(2);
    const bool has_query = get_global_id(0) < attention.queries;
    const int token = image * attention.queries + (has_query ? get_global_id(0) : 0);
    queries += head_start(attention.query, token, head);
    keys += head_start(attention.key, image * attention.keys, head);
    values += head_start(attention.value, image * attention.keys, head);

    float4 query[QUADS], sums[QUADS];
    FOR_QUADS(q) {
        query[q] = load_some(queries + 4 * q, WIDTH - 4 * q) * attention.scale;
        sums[q] = 0.0f;
    }
    float peak = -FLT_MAX, total = 0.0f;

    for (int first = 0; first < attention.keys; first += STAGE_KEYS) {
        const int count = min(STAGE_KEYS, attention.keys - first);
        barrier(CLK_LOCAL_MEM_FENCE);
        load_stage(staged_keys, keys + first * attention.key.step, count, attention.key.step);
        load_stage(staged_values, values + first * attention.value.step, count,
                   attention.value.step);
        barrier(CLK_LOCAL_MEM_FENCE);

        ROLLED(step, has_query ? (count + STEP_KEYS - 1) / STEP_KEYS : 0) {
            const int start = step * STEP_KEYS;
            float weights[STEP_KEYS];
            UNROLLED(k, STEP_KEYS) weights[k] = 0.0f;
            FOR_QUADS(q) UNROLLED(k, STEP_KEYS) {
                const float4 key = staged_keys[(start + k) * QUADS + q];
                weights[k] += query[q].x * key.x;
                weights[k] += query[q].y * key.y;
                weights[k] += query[q].z * key.z;
                weights[k] += query[q].w * key.w;
            }

            const float earlier_peak = peak;
            UNROLLED(k, STEP_KEYS) peak = fmax(peak, weights[k]);
            const float decay = exp2(earlier_peak - peak);
            float added = 0.0f;
            UNROLLED(k, STEP_KEYS)
                added += weights[k] = start + k < count ? exp2(weights[k] - peak) : 0.0f;
            total = total * decay + added;

            FOR_QUADS(q) {
                sums[q] *= decay;
                UNROLLED(k, STEP_KEYS)
                    sums[q] += weights[k] * staged_values[(start + k) * QUADS + q];
            }
        }
    }

    output += (token * attention.heads + head) * WIDTH;
    if (has_query)
        FOR_QUADS(q) store_some(sums[q] * (1.0f / total), output + 4 * q, WIDTH - 4 * q);
}
