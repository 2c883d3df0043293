// The copies of warps_nvidia.cl in plain OpenCL C, where they are over as soon as they start.

INLINE void start_copy(local uint4 *to, global const uint4 *from) { *to = *from; }

INLINE void end_stage_of_copies(void) {}

INLINE void await_oldest_stage(void) {}
