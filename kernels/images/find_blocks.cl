// Finds the bit at which each block's AC coefficients start, and its DC value.
//
// A work-group takes an image, and each work-item a piece of its scan. An item cannot know where
// a code starts in its piece, so it guesses: Huffman codes that are read from a wrong place soon
// fall into step. Then it starts again from where the item before it ended, until no start
// changes. The first item's start is known, so by then all are right.

#define SHORTEST_PIECE_BITS 2048u
// A scan that does not fall into step is given up after an item has read about this much.
#define MOST_BITS_READ (1u << 23)
// The first guess is this far from the piece's end, which is nearly always enough.
#define RUN_UP_BITS 16384u
#define LARGEST_DC 4095

typedef struct {
    uint position;
    int block;        // within its MCU
    int coefficient;  // 0 before the DC
} State;

typedef struct {
    State state;
    int4 sums;  // each component's DC since the last restart, and the blocks that have begun
    int has_restarted, is_damaged;
} Progress;

// The first segment between restart markers that ends after `position`.
int segment_at(__global const uint *ends, int segments, uint position) {
    int low = 0, high = segments;
    while (low < high) {
        int middle = (low + high) / 2;
        if (ends[middle] > position) high = middle;
        else low = middle + 1;
    }
    return low;
}

// Reads the codes that start before `stop`. `is_damaged` means something only from true `sums`.
Progress read_piece(__global const Jpeg *jpeg, __local const Codes *codes, State from, uint stop,
                    int4 sums, bool records, __global int2 *starts) {
    __global const uint *words = (__global const uint *)jpeg, *ends = words + jpeg->ends_at;
    int luma = luma_blocks(jpeg), per_mcu = mcu_blocks(jpeg);
    int blocks = per_mcu * jpeg->mcus_across * jpeg->mcus_down;
    int segment = segment_at(ends, jpeg->segments, from.position);
    int block = from.block, coefficient = from.coefficient, has_restarted = 0, is_damaged = 0;
    uint end = ends[segment];
    Bits bits = {words + jpeg->scan_at, 0, 0, 0};
    seek(&bits, from.position);
    while (bits.position < stop) {
        uint left = end - bits.position;
        // No code is all ones, which is what fills a segment's last byte.
        if (left < 8 && block == 0 && coefficient == 0 && ~next_32(&bits) >> (32 - left) == 0) {
            bits.position = end;
        } else {
            int component = max(0, block - luma + 1);
            Symbol symbol = read_symbol(jpeg, codes, 2 * component + (coefficient > 0), &bits);
            if (coefficient == 0) {
                int dc = component == 0 ? sums.x : component == 1 ? sums.y : sums.z;
                dc = (short)(dc + symbol.value);
                sums.x = component == 0 ? dc : sums.x;
                sums.y = component == 1 ? dc : sums.y;
                sums.z = component == 2 ? dc : sums.z;
                if (records && sums.w < blocks) starts[sums.w] = (int2)((int)bits.position, dc);
                is_damaged |= abs(dc) > LARGEST_DC;
                sums.w++;
                coefficient = 1;
            } else {
                coefficient = ends_block(symbol) ? 64 : coefficient + symbol.run + 1;
            }
            is_damaged |= !symbol.is_valid || coefficient > 64;
            if (coefficient >= 64) {
                coefficient = 0;
                block = block + 1 == per_mcu ? 0 : block + 1;
            }
        }
        if (bits.position >= end) {
            segment++;
            is_damaged |= bits.position > end || coefficient > 0;
            is_damaged |= sums.w != min(blocks, segment * jpeg->restart_blocks);
            seek(&bits, end);
            end = ends[segment];
            block = coefficient = 0;
            sums = (int4)(0, 0, 0, sums.w);
            has_restarted = 1;
        }
    }
    Progress progress = {{bits.position, block, coefficient}, sums, has_restarted, is_damaged};
    return progress;
}

__kernel __attribute__((reqd_work_group_size(PIECES, 1, 1)))
void find_blocks(__global uint *memory, __global const Place *places, __global int *faults) {
    __local Codes codes;
    __local uint positions[PIECES];
    __local int phases[PIECES], restarts[PIECES], last_change;
    __local int4 sums[PIECES];
    int item = get_local_id(0), image = get_group_id(1);
    __global const uint *words = memory + places[image].file;
    __global const Jpeg *jpeg = (__global const Jpeg *)words;
    __global int2 *starts = (__global int2 *)(memory + places[image].workspace);
    if (item == 0) last_change = 0;
    build_codes(jpeg, &codes);

    uint length = words[jpeg->ends_at + jpeg->segments - 1];
    uint piece = max(SHORTEST_PIECE_BITS, (length + PIECES - 1) / PIECES);
    uint stop = min(length, (item + 1) * piece);
    State from = {max(min(length, item * piece), sub_sat(stop, RUN_UP_BITS)), 0, 0};
    bool has_piece = item * piece < length, has_changed = true, is_settled = false;
    int rounds = clamp((int)(MOST_BITS_READ / piece), 4, PIECES + 1);
    for (int round = 1; round <= rounds && !is_settled; round++) {
        if (has_changed) {
            Progress progress = read_piece(jpeg, &codes, from, stop, (int4)(0), false, starts);
            positions[item] = progress.state.position;
            phases[item] = 64 * progress.state.block + progress.state.coefficient;
            sums[item] = progress.sums;
            restarts[item] = progress.has_restarted;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        int phase = item ? phases[item - 1] : 0;
        State next = {item ? positions[item - 1] : 0, phase / 64, phase % 64};
        has_changed = has_piece && (next.position != from.position ||
                      next.block != from.block || next.coefficient != from.coefficient);
        if (has_changed) {
            from = next;
            atomic_max(&last_change, round);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        is_settled = last_change < round;
    }

    bool is_damaged = !is_settled;
    if (is_settled && has_piece) {
        int4 total = 0;
        for (int before = 0; before < item; before++)
            total = sums[before] + (restarts[before] ? (int4)(0, 0, 0, total.w) : total);
        is_damaged = read_piece(jpeg, &codes, from, stop, total, true, starts).is_damaged;
    }
    if (is_damaged) atomic_or(faults + 2 * image, 1);
}
