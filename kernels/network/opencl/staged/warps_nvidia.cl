// Background copies and loads for tensor cores, in PTX for compute capability 8.0 and later.

INLINE uint local_address(local const void *pointer) { return (uint)(size_t)pointer; }

INLINE void start_copy(local uint4 *to, global const uint4 *from)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(local_address(to)), "l"(from)
                 : "memory");
}

INLINE void end_stage_of_copies(void) { asm volatile("cp.async.commit_group;" ::: "memory"); }

INLINE void await_oldest_stage(void)
{
    asm volatile("cp.async.wait_group %0;" : : "n"(STAGES - 2) : "memory");
}

// Every lane names a chunk. Word i of the result is word `lane % 4` of the chunk that lane
// 8 * i + lane / 4 named.
INLINE uint4 load_fragments(local const uint4 *chunk)
{
    uint x, y, z, w;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
                 : "r"(local_address(chunk))
                 : "memory");
    return (uint4)(x, y, z, w);
}
