// Vectors of channels, which every network kernel works on.
//
// LANES, HALF_LANES  floats in a vector (4, 8 or 16), and half that
// ON_GPU             1 where a vector must be aligned to be moved by one instruction
// CAN_PREFETCH       1 where the compiler has __builtin_prefetch

#pragma OPENCL FP_CONTRACT ON

#define JOIN_EXPANDED(left, right) left##right
#define JOIN(left, right) JOIN_EXPANDED(left, right)
#define vload_lanes JOIN(vload, LANES)
#define vstore_lanes JOIN(vstore, LANES)
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
// For rare paths, where unrolling would only slow the compiler down.
#define ROLLED(index, count) _Pragma("unroll 1") for (int index = 0; index < (count); ++index)

typedef JOIN(float, LANES) floats;
typedef JOIN(float, HALF_LANES) half_floats;

// On a CPU a work-item is a task for one core, and is vectorised as written.
#if ON_GPU
#define VECTOR_KERNEL kernel
#else
#define VECTOR_KERNEL \
    kernel __attribute__((reqd_work_group_size(1, 1, 1))) __attribute__((vec_type_hint(floats)))
#endif

// A tensor arrives as the pool and a place in it. Sub-buffers would be neater, but drivers differ
// on overlapping ones. What a kernel writes never overlaps what it reads.
#define READS(tensor) global const TYPE_OF(tensor) *restrict tensor, int tensor##_start
#define WRITES(tensor) global TYPE_OF(tensor) *restrict tensor, int tensor##_start
#if HAS_HALVES
// half/storage.py defines each tensor's type. A place still counts floats.
typedef struct {
    ushort bits;
} Half;
#define TYPE_OF(tensor) tensor##_type
#define SEEK(tensor) tensor += tensor##_start * (sizeof(float) / sizeof *tensor)
#else
#define TYPE_OF(tensor) float
#define SEEK(tensor) tensor += tensor##_start
#endif

#define load_if(is_wanted, from) \
    ((is_wanted) ? (ON_GPU ? load_aligned(from) : load_some(from, LANES)) : (floats)0.0f)
#define load_one(from) (*(from))
#define store_one(value, to) (*(to) = (value))

INLINE floats load_aligned(global const float *from) { return *(global const floats *)from; }

INLINE void store_aligned(floats value, global float *to) { *(global floats *)to = value; }

#if !ON_GPU
// At any address. PoCL's own vload and vstore move a wide vector in several pieces.
typedef floats unaligned_floats __attribute__((aligned(4)));
typedef half_floats unaligned_half_floats __attribute__((aligned(4)));

INLINE floats load_floats(global const float *from)
{
    return *(global const unaligned_floats *)from;
}

INLINE void store_floats(floats value, global float *to) { *(global unaligned_floats *)to = value; }
#endif

// The first `count` lanes, or all if there are fewer. The others are 0.
INLINE floats load_some(global const float *from, int count)
{
#if ON_GPU
    if (count >= LANES && (size_t)from % sizeof(floats) == 0)
        return load_aligned(from);
    return (floats)(from[0], count > 1 ? from[1] : 0.0f, count > 2 ? from[2] : 0.0f,
                    count > 3 ? from[3] : 0.0f);
#else
    if (count >= LANES)
        return load_floats(from);
    if (count == LANES / 2)
        return (floats)(*(global const unaligned_half_floats *)from, (half_floats)0.0f);
    float lanes[LANES] = {0.0f};
    ROLLED(lane, count)
        lanes[lane] = from[lane];
    return vload_lanes(0, lanes);
#endif
}

INLINE void store_some(floats value, global float *to, int count)
{
#if ON_GPU
    if (count >= LANES && (size_t)to % sizeof(floats) == 0) {
        store_aligned(value, to);
        return;
    }
    to[0] = value.s0;
    if (count > 1) to[1] = value.s1;
    if (count > 2) to[2] = value.s2;
    if (count > 3) to[3] = value.s3;
#else
    if (count >= LANES) {
        store_floats(value, to);
        return;
    }
    if (count == LANES / 2) {
        *(global unaligned_half_floats *)to = value.lo;
        return;
    }
    float lanes[LANES];
    vstore_lanes(value, 0, lanes);
    ROLLED(lane, count)
        to[lane] = lanes[lane];
#endif
}

// Asks for a cache line, which need not exist, to be brought to a CPU core's second cache.
INLINE void fetch_ahead(global const float *address)
{
#if CAN_PREFETCH
    __builtin_prefetch((const void *)(size_t)address, 0, 2);
#endif
}

// Unlike fmax and fmin, these keep a NaN, so that a broken image is seen to be broken.
INLINE floats larger(floats a, floats b) { return ((b > a) | (b != b)) ? b : a; }

INLINE floats smaller(floats a, floats b) { return ((b < a) | (b != b)) ? b : a; }

// A NaN fails both comparisons, and so stays.
INLINE floats clip(floats x, float low, float high)
{
    x = x < low ? (floats)low : x;
    return x > high ? (floats)high : x;
}

// 2 ** x to a relative 2e-7, for a NaN or x from -127 to 128. A CPU's own function is a call, which
// would empty the registers.
INLINE floats two_to_the_moderate(floats x)
{
#if ON_GPU
    return exp2(x);
#else
    // This sum has no bits for a fraction, and its last ones are the result's exponent.
    const float rounder = 0x1.8p23f + 127.0f;
    const floats whole = x + rounder, fraction = x - (whole - rounder);
    floats power = 1.326475e-3f * fraction + 9.67152064e-3f;
    power = power * fraction + 5.55073376e-2f;
    power = power * fraction + 2.4022242e-1f;
    power = power * fraction + 6.93146978e-1f;
    power = power * fraction + 1.0f;
    return power * JOIN(as_float, LANES)(JOIN(as_uint, LANES)(whole) << 23);
#endif
}

INLINE floats two_to_the(floats x)
{
    return two_to_the_moderate(ON_GPU ? x : clip(x, -127.0f, 128.0f));
}

// A tensor is rows of adjacent values: for a feature map, a row is the channels of one pixel.
// `sharers` work-items take turns at the vectors of a row: one on a CPU, all on a GPU.
typedef struct {
    int per_image, length, sharers;
} Rows;

INLINE int own_row(Rows rows) { return (int)get_global_id(0) / rows.sharers; }

#define FOR_OWN_VECTORS(at, rows) \
    for (int at = (int)get_global_id(0) % rows.sharers * LANES; at < rows.length; \
         at += rows.sharers * LANES)
