// How long rows reach the fused kernel on compute capability 9.0: the copy engine moves whole
// lines, so that warps do not queue to issue copies. gradient_gpu_arrival_batches.cl offers the
// same functions.

#define ARRIVES_IN_BULK 1

// A PTX mbarrier. It flips once every warp has ended a part and the part's bytes have landed.
typedef ulong Arrival;

INLINE void prepare_arrival(__local Arrival *arrival) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1; fence.proxy.async;"
                 :
                 : "r"(local_address(arrival)), "r"(WARPS)
                 : "memory");
}

INLINE void start_bulk_copy(__local Chunk *to, __global const Chunk *from, const int chunks,
                            __local Arrival *arrival) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%3], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1], %2, [%3];"
                 :
                 : "r"(local_address(to)), "l"(from), "r"(16 * chunks), "r"(local_address(arrival))
                 : "memory");
}

INLINE void start_lines(__local Chunk *to, const int to_stride, __global const Chunk *from,
                        const int from_stride, const int lines, const int width,
                        __local Arrival *arrival) {
    if (to_stride == width && from_stride == width) {
        // The last warp has the least other work.
        if (ITEM == 32 * (WARPS - 1))
            start_bulk_copy(to, from, lines * width, arrival);
    } else if (LANE == 0) {
#pragma unroll
        for (int first = 0; first < lines; first += WARPS)
            start_bulk_copy(to + (first + WARP) * to_stride, from + (first + WARP) * from_stride,
                            width, arrival);
    }
}

INLINE void end_of_part(__local Arrival *arrival) {
    if (LANE == 0)
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];"
                     :
                     : "r"(local_address(arrival))
                     : "memory");
}

INLINE void await_part(const int part, __local Arrival *arrival, uint round) {
    uint landed;
    do {
        asm volatile("{ .reg .pred done;"
                     "mbarrier.try_wait.parity.shared.b64 done, [%1], %2;"
                     "selp.u32 %0, 1, 0, done; }"
                     : "=r"(landed)
                     : "r"(local_address(arrival)), "r"(round % 2)
                     : "memory");
    } while (!landed);
    // The matrix instructions that follow need the whole warp.
    asm volatile("bar.warp.sync -1;" ::: "memory");
}
