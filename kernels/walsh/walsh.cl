// Stages of the Walsh transform. Each stage turns pairs (a, b) into (a + b, a - b).
//
// A work-item holds 2^STAGES vectors of LANES floats in registers, so one pass over memory does
// several stages. Rows need no index of their own: no pair reaches across the end of a row.
//
//   LANES           1, 2, 4, 8 or 16, and at most the row's length
//   STAGES          0 to 4 stages between vectors
//   WITHIN_VECTORS  1 in the first pass, which also does the stages inside each vector

#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)
#define HELD (1 << STAGES)

#if LANES == 1
typedef float Vector;
#define LOAD(index, floats) (floats)[index]
#else
typedef JOIN(float, LANES) Vector;
#define LOAD JOIN(vload, LANES)
#endif

// Pairing neighbours and sending sums to the front and differences to the back, log2(LANES) times,
// ends in natural order.
static Vector transform_lanes(Vector values) {
#if WITHIN_VECTORS && LANES > 1
#pragma unroll
    for (int done = 1; done < LANES; done *= 2) {
        values = (Vector)(values.even + values.odd, values.even - values.odd);
    }
#endif
    return values;
}

// The first of this pass's stages pairs vectors that lie 2^stride_bits apart. `source` may be
// `data` itself, or a caller's array of any alignment.
__kernel void walsh_pass(__global Vector *data, ulong items, __global const float *source,
                         int stride_bits) {
    const size_t item = get_global_id(0);
    if (item >= items) {
        return;
    }
    const size_t stride = (size_t)1 << stride_bits;
    const size_t below = item & (stride - 1);
    const size_t first = ((item - below) << STAGES) + below;

    Vector held[HELD];
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        held[i] = transform_lanes(LOAD(first + i * stride, source));
    }
#pragma unroll
    for (int stage = 0; stage < STAGES; stage++) {
#pragma unroll
        for (int i = 0; i < HELD; i++) {
            const int partner = i | (1 << stage);
            if (partner != i) {
                const Vector a = held[i], b = held[partner];
                held[i] = a + b;
                held[partner] = a - b;
            }
        }
    }
#pragma unroll
    for (int i = 0; i < HELD; i++) {
        data[first + i * stride] = held[i];
    }
}

// Multiplies every row by `factors` x `scale`. A row has `row_vectors` vectors, a power of two.
__kernel void multiply_rows(__global Vector *data, ulong items, __global const Vector *factors,
                            ulong row_vectors, float scale) {
    const size_t item = get_global_id(0);
    if (item < items) {
        data[item] *= factors[item & (row_vectors - 1)] * scale;
    }
}
