// How rows reach the fused kernel on most GPUs: every work-item copies some chunks of each part.
// gradient_gpu_arrival_bulk.cl offers the same functions.

#define ARRIVES_IN_BULK 0

typedef ulong Arrival;  // not needed here

INLINE void prepare_arrival(__local Arrival *arrival) {}

INLINE void start_lines(__local Chunk *to, const int to_stride, __global const Chunk *from,
                        const int from_stride, const int lines, const int width,
                        __local Arrival *arrival) {
    start_tile_copy(to, to_stride, from, from_stride, lines, width, lines, width, 32 * WARPS);
}

INLINE void end_of_part(__local Arrival *arrival) {
    end_batch_of_copies();
}

// Waits for the `part`th part of the oldest tile, which is the `round`th to use its stage.
INLINE void await_part(const int part, __local Arrival *arrival, uint round) {
    if (part == 0)
        AWAIT_ALL_BATCHES_BUT(STAGES - 1);
    else
        AWAIT_ALL_BATCHES_BUT(STAGES - PARTS);
    barrier(CLK_LOCAL_MEM_FENCE);
}
