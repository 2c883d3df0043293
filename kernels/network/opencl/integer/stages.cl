// How the product of product.cl is laid out on a GPU. A work-group takes a tile of pixels through
// a panel of weights, in stages of 64 terms that pass through local memory.
//
// WARP_PIXELS               pixels of one warp (32 work-items); a multiple of 16
// WARPS_DOWN, WARPS_ACROSS  warps along the tile's pixels, and along its channels
// STAGES                    stages that local memory holds; at least 2

#define WARP_CHANNELS 64
#define TILE_PIXELS (WARPS_DOWN * WARP_PIXELS)
#define PANEL (WARPS_ACROSS * WARP_CHANNELS)
#define ITEMS (32 * WARPS_DOWN * WARPS_ACROSS)
#define LANE ((int)get_local_id(0) % 32)

// A work-item has the sums of its warp's pixels LANE / 4 + 8 * p, for 16 adjacent channels.
#define ITEM_PIXELS (WARP_PIXELS / 8)
#define ITEM_CHANNELS 16

// A stage is a line of four 16-byte chunks for each pixel, and then one for each channel.
#define CHUNK 16
#define LINE_CHUNKS 4
#define STAGE_CHUNKS ((TILE_PIXELS + PANEL) * LINE_CHUNKS)

// Chunks are shuffled so that the same chunk of eight lines falls in eight different banks.
INLINE int slot(int line, int chunk) { return line * LINE_CHUNKS + (chunk ^ (line >> 1 & 3)); }

// The line of a work-item's channel. Tensor cores give an item two columns in every eight, so the
// host deals the channels out in that order.
INLINE int channel_line(int channel) { return channel / 2 * 8 + LANE % 4 * 2 + channel % 2; }
