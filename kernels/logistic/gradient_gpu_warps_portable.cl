// Copies into local memory and exchanges between work-items, in plain OpenCL C.
// gradient_gpu_warps_nvidia.cl offers the same functions.

#define INLINE static inline __attribute__((always_inline))

// Copies 16 bytes, or writes zeros where there is nothing to read.
INLINE void start_copy(__local uint4 *to, __global const uint4 *from, bool present) {
    *to = present ? *from : (uint4)0;
}

// These copies are over as soon as they start.
INLINE void end_batch_of_copies(void) {}
#define AWAIT_ALL_BATCHES_BUT(latest) ((void)0)

INLINE void add_now(float4 *total, float4 amount) {
    *total += amount;
}

// The value of the work-item whose id differs from this one's by the bits `mask`, which is below
// 32. The whole work-group must call it. `exchange` has a float for each work-item.
INLINE float from_partner(float value, int mask, __local float *exchange) {
    exchange[get_local_id(0)] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    const float theirs = exchange[get_local_id(0) ^ mask];
    barrier(CLK_LOCAL_MEM_FENCE);
    return theirs;
}
