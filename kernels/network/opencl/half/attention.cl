// attention.cl on tensor cores, for tensors of halves whose heads fill pairs of chunks. A warp
// takes 16 queries, and its work-group takes the keys and values of a head through local memory.
// Scores and sums are float32. A work-item has those of queries LANE / 4 and LANE / 4 + 8.
//
// ITEMS   of a work-group; whole warps
// STAGES  2

#define LANE ((int)get_local_id(0) % 32)
#define STAGE_KEYS 32
#define HEAD_CHUNKS (WIDTH / 8)
// An odd length puts the same chunk of eight lines in eight different banks.
#define LINE_CHUNKS (HEAD_CHUNKS + 1)

// A last stage is filled with the last token.
INLINE void start_tokens(local uint4 *stage, global const uint4 *tokens, int first, int count,
                         int step)
{
    for (int at = get_local_id(0); at < STAGE_KEYS * HEAD_CHUNKS; at += ITEMS) {
        const int token = at / HEAD_CHUNKS, chunk = at % HEAD_CHUNKS;
        start_copy(stage + token * LINE_CHUNKS + chunk,
                   tokens + (min(first + token, count - 1) * (step / 8) + chunk));
    }
}

INLINE float4 quick_powers(float4 x)
{
    return (float4)(quick_power(x.x), quick_power(x.y), quick_power(x.z), quick_power(x.w));
}

// Over the four work-items that share two queries.
INLINE float2 over_four(float2 own, bool is_maximum)
{
    UNROLLED(bit, 2) {
        const float2 other = (float2)(from_lane(own.x, 1 << bit), from_lane(own.y, 1 << bit));
        own = is_maximum ? (float2)(fmax(own.x, other.x), fmax(own.y, other.y)) : own + other;
    }
    return own;
}

kernel __attribute__((reqd_work_group_size(ITEMS, 1, 1)))
void half_attention(int images, READS(queries), READS(keys), READS(values), WRITES(output),
                    global const Attention *restrict settings)
{
    local uint4 staged_keys[STAGES][STAGE_KEYS * LINE_CHUNKS];
    local uint4 staged_values[STAGES][STAGE_KEYS * LINE_CHUNKS];

    SEEK(queries); SEEK(keys); SEEK(values); SEEK(output);
    const Attention attention = *settings;
    const int groups = (attention.queries - 1) / (ITEMS / 2) + 1, group = get_group_id(0);
    const int head = group / groups % attention.heads, image = group / groups / attention.heads;
    const int first_query = group % groups * (ITEMS / 2) + (int)get_local_id(0) / 32 * 16;
    keys += head_start(attention.key, image * attention.keys, head);
    values += head_start(attention.value, image * attention.keys, head);
#define START_STAGE(side, first) \
    start_tokens(staged_keys[side], (global const uint4 *)keys, first, attention.keys, \
                 attention.key.step); \
    start_tokens(staged_values[side], (global const uint4 *)values, first, attention.keys, \
                 attention.value.step); \
    end_stage_of_copies()
    START_STAGE(0, 0);

    global const uint *rows[2];
    UNROLLED(r, 2) {
        const int token = min(first_query + LANE / 4 + 8 * r, attention.queries - 1);
        const int start = head_start(attention.query, image * attention.queries + token, head);
        rows[r] = (global const uint *)(queries + start) + LANE % 4;
    }
    uint4 query[WIDTH / 16];
    UNROLLED(k, WIDTH / 16)
        query[k] = (uint4)(rows[0][8 * k], rows[1][8 * k], rows[0][8 * k + 4], rows[1][8 * k + 4]);
    float4 sums[HEAD_CHUNKS];
    UNROLLED(c, HEAD_CHUNKS) sums[c] = 0.0f;
    float2 peak = -FLT_MAX, total = 0.0f;

    for (int first = 0, side = 0; first < attention.keys; first += STAGE_KEYS, side ^= 1) {
        await_oldest_stage();
        barrier(CLK_LOCAL_MEM_FENCE);
        if (first + STAGE_KEYS < attention.keys) {
            START_STAGE(side ^ 1, first + STAGE_KEYS);
        }
        if (first_query >= attention.queries)
            continue;

        float4 scores[STAGE_KEYS / 8];
        UNROLLED(n, STAGE_KEYS / 8) scores[n] = 0.0f;
        UNROLLED(k, WIDTH / 16) UNROLLED(n, STAGE_KEYS / 16) {
            const int key = 16 * n + LANE % 8 + LANE / 16 * 8, chunk = 2 * k + LANE / 8 % 2;
            const uint4 columns = load_fragments(staged_keys[side] + key * LINE_CHUNKS + chunk);
            scores[2 * n] = multiply_fragments(query[k], columns.lo, scores[2 * n]);
            scores[2 * n + 1] = multiply_fragments(query[k], columns.hi, scores[2 * n + 1]);
        }

        const float2 earlier_peak = peak;
        UNROLLED(n, STAGE_KEYS / 8) {
            const int4 key = first + 8 * n + LANE % 4 * 2 + (int4)(0, 1, 0, 1);
            scores[n] = key < attention.keys ? scores[n] * attention.scale : (float4)(-INFINITY);
            peak.x = fmax(peak.x, fmax(scores[n].x, scores[n].y));
            peak.y = fmax(peak.y, fmax(scores[n].z, scores[n].w));
        }
        peak = over_four(peak, true);
        const float2 decay = quick_powers((earlier_peak - peak).xyxy).lo;
        total *= decay;
        UNROLLED(c, HEAD_CHUNKS) sums[c] *= decay.xxyy;

        UNROLLED(n, STAGE_KEYS / 16) {
            const float4 left = quick_powers(scores[2 * n] - peak.xxyy);
            const float4 right = quick_powers(scores[2 * n + 1] - peak.xxyy);
            total += (left + right).even + (left + right).odd;
            const uint4 weights = narrow_eight((float8)(left, right));
            local const uint4 *line = staged_values[side] + (16 * n + LANE % 16) * LINE_CHUNKS;
            UNROLLED(k, WIDTH / 16) {
                const uint4 columns = load_transposed_fragments(line + 2 * k + LANE / 16);
                sums[2 * k] = multiply_fragments(weights, columns.lo, sums[2 * k]);
                sums[2 * k + 1] = multiply_fragments(weights, columns.hi, sums[2 * k + 1]);
            }
        }
    }

    const float2 factor = 1.0f / over_four(total, false);
    UNROLLED(r, 2) {
        const int own = first_query + LANE / 4 + 8 * r, token = image * attention.queries + own;
        global uint *row = (global uint *)(output + (token * attention.heads + head) * WIDTH);
        if (own < attention.queries)
            UNROLLED(c, HEAD_CHUNKS)
                row[4 * c + LANE % 4] =
                    narrow_pair(r ? sums[c].hi * factor.y : sums[c].lo * factor.x);
    }
}
