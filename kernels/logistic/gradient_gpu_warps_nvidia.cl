// Copies into local memory and exchanges between work-items, in PTX for compute capability 8.0
// and later. gradient_gpu_warps_portable.cl offers the same functions.

#define INLINE static inline __attribute__((always_inline))

INLINE uint local_address(__local const void *pointer) {
    return (uint)(size_t)pointer;
}

// Copies 16 bytes in the background, or writes zeros where there is nothing to read.
INLINE void start_copy(__local uint4 *to, __global const uint4 *from, bool present) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;"
                 :
                 : "r"(local_address(to)), "l"(from), "r"(present ? 16 : 0)
                 : "memory");
}

INLINE void end_batch_of_copies(void) {
    asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for this work-item's copies. A macro, because PTX needs a literal count.
#define AWAIT_ALL_BATCHES_BUT(latest) \
    asm volatile("cp.async.wait_group %0;" : : "n"(latest) : "memory")

// An ordinary `+` may be put off until after the next barrier, which doubles the registers in use.
INLINE void add_now(float4 *total, float4 amount) {
    const float4 sum = *total + amount;
    float x = sum.x, y = sum.y, z = sum.z, w = sum.w;
    asm volatile("" : "+f"(x), "+f"(y), "+f"(z), "+f"(w));
    *total = (float4)(x, y, z, w);
}

INLINE float from_partner(float value, int mask, __local float *exchange) {
    float theirs;
    asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(theirs) : "f"(value), "r"(mask));
    return theirs;
}
