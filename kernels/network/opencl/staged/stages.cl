// How a product of bytes or halves is laid out on a GPU. A work-group takes a tile of pixels
// through a panel of weights, in stages that pass through local memory.
//
// SUM                          int or float
// WARP_PIXELS, WARP_CHANNELS   of one warp (32 work-items); multiples of 16 and of 64
// WARPS_DOWN, WARPS_ACROSS     warps along the tile's pixels, and along its channels
// LINE_CHUNKS                  4 or 8
// STAGES                       stages that local memory holds; at least 2

#define TILE_PIXELS (WARPS_DOWN * WARP_PIXELS)
#define PANEL (WARPS_ACROSS * WARP_CHANNELS)
#define ITEMS (32 * WARPS_DOWN * WARPS_ACROSS)
#define LANE ((int)get_local_id(0) % 32)
#define FIRST_WARP_PIXEL ((int)get_local_id(0) / 32 / WARPS_ACROSS * WARP_PIXELS)
#define FIRST_WARP_CHANNEL ((int)get_local_id(0) / 32 % WARPS_ACROSS * WARP_CHANNELS)

// A work-item has the sums of its warp's pixels LANE / 4 + 8 * p. Four items take turns at the
// warp's channels, a chunk's worth each.
#define ITEM_PIXELS (WARP_PIXELS / 8)
#define ITEM_CHANNELS (WARP_CHANNELS / 4)

// A stage is a line of 16-byte chunks for each pixel, and then one for each channel.
#define CHUNK 16
#define STAGE_CHUNKS ((TILE_PIXELS + PANEL) * LINE_CHUNKS)

// Chunks are shuffled so that the same chunk of eight lines falls in eight different banks.
INLINE int slot(int line, int chunk)
{
    return line * LINE_CHUNKS + (chunk ^ (line * LINE_CHUNKS >> 3 & (LINE_CHUNKS - 1)));
}

// The line of a work-item's channel. Tensor cores give an item two columns in every eight, so the
// host deals the channels out in that order.
INLINE int channel_line(int channel) { return channel / 2 * 8 + LANE % 4 * 2 + channel % 2; }
