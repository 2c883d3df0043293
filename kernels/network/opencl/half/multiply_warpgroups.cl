// One stage of a product on Hopper, whose tensor cores read local memory by themselves, for four
// warps at a time. WARPS_DOWN is a multiple of 4, WARPS_ACROSS is 1 and the panel is 64 or 128.

#define BLOCKS (WARP_PIXELS / 16)
#define EIGHT_LINES (8 * LINE_CHUNKS)

// The compiler writes `.target sm_90`, which lacks these instructions. This must come before them.
INLINE void allow_warpgroups(void) { asm volatile(".target sm_90a" ::: "memory"); }

// Lines in bundles of eight, `step` chunks apart. `slot` is one of the hardware's own shuffles.
INLINE ulong matrix_at(local const uint4 *first, int step)
{
    const ulong shuffle = LINE_CHUNKS == 8 ? 1 : 2;
    return shuffle << 62 | (ulong)step << 32 | 1 << 16 | (local_address(first) / CHUNK & 0x3fff);
}

#define SUMS_4(c) "+f"(upper[c]), "+f"(upper[c + 1]), "+f"(lower[c]), "+f"(lower[c + 1])
#define SUMS_16(c) SUMS_4(c), SUMS_4(c + 2), SUMS_4(c + 4), SUMS_4(c + 6)
#define FIRST_32 \
    "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, " \
    "%20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NEXT_32 \
    "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, " \
    "%50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// 64 pixels by the panel, for 16 terms. Each warp gets two bundles of pixels.
INLINE void start_block(float *upper, float *lower, ulong pixels, ulong channels)
{
#if PANEL == 64
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" FIRST_32 "}, "
                 "%32, %33, 1, 1, 1, 0, 0;"
                 : SUMS_16(0), SUMS_16(8)
                 : "l"(pixels), "l"(channels));
#else
    asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_32 ", " NEXT_32 "}, "
                 "%64, %65, 1, 1, 1, 0, 0;"
                 : SUMS_16(0), SUMS_16(8), SUMS_16(16), SUMS_16(24)
                 : "l"(pixels), "l"(channels));
#endif
}

INLINE void show_stage_to_tensor_cores(void)
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A block is every BLOCKS-th bundle, so that a warp's pixels are adjacent.
INLINE void start_products(float sums[ITEM_PIXELS][ITEM_CHANNELS], local const uint4 *stage)
{
    const int first_pixel = (int)get_local_id(0) / 128 * 4 * WARP_PIXELS;
    const ulong pixels = matrix_at(stage + first_pixel * LINE_CHUNKS, BLOCKS * EIGHT_LINES);
    const ulong channels = matrix_at(stage + TILE_PIXELS * LINE_CHUNKS, EIGHT_LINES);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED(step, LINE_CHUNKS / 2) UNROLLED(m, BLOCKS)
        start_block(sums[m], sums[m + BLOCKS], pixels + (m * EIGHT_LINES + 2 * step),
                    channels + 2 * step);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

INLINE void await_products(float sums[ITEM_PIXELS][ITEM_CHANNELS])
{
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // The compiler must not read a sum before this.
    UNROLLED(p, ITEM_PIXELS) UNROLLED(c, ITEM_CHANNELS) asm volatile("" : "+f"(sums[p][c]));
}
