// A guess at the next pass's parameters: the momentum solver's ordinary step, from a pass's sums.
//
// `speculation.py` says why a wrong guess is harmless. A right one must round to the host's very
// float32s, so these are the host's float64 operations. One work-group of ITEMS does all, and an
// item owns whole columns. The vectors stay here from one guess to the next.

#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF

#define OWN_COLUMNS for (int j = get_local_id(0); j < width; j += ITEMS)
#define OUTPUTS _Pragma("unroll 8") for (int k = 0, at = j; k < outputs; k++, at += width)

// The fields of a `MomentumStep`, one after another, and then room for the gradient.
#define FIELDS(memory)                                                                             \
    const int size = outputs * width;                                                              \
    __global double *restrict trial = memory, *restrict origin = memory + size,                    \
                     *restrict origin_gradient = memory + 2 * size,                                \
                     *restrict origin_scaled = memory + 3 * size,                                  \
                     *restrict velocity = memory + 4 * size, *restrict l2 = memory + 5 * size,     \
                     *restrict shares = l2 + width, *restrict factors = shares + width,            \
                     *restrict scalars = factors + outputs, *restrict gradient = scalars + SCALARS
enum { ENERGY, STEP, LONGEST, LARGEST_STEP, MEAN_SHARE, SCALARS };

// Sums of the first three lanes, and the largest of the last.
double4 over_group(double4 own, __local double4 *room) {
    const int item = get_local_id(0);
    barrier(CLK_LOCAL_MEM_FENCE);
    room[item] = own;
    for (int apart = ITEMS / 2; apart; apart /= 2) {
        barrier(CLK_LOCAL_MEM_FENCE);
        if (item < apart) {
            const double4 a = room[item], b = room[item + apart];
            room[item] = (double4)(a.xyz + b.xyz, fmax(a.w, b.w));
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    return room[0];
}

// `centred` is what the preconditioner is applied to.
__kernel void guess_gradient(__global double *memory, int outputs, int width,
                             __global const long *restrict sums, double sum_unit,
                             __global float *restrict centred) {
    FIELDS(memory);
    OWN_COLUMNS {
        const double unit = sum_unit * shares[j], ridge = l2[j], share = scalars[MEAN_SHARE];
        double mean = 0;
        OUTPUTS mean += share * (gradient[at] = sums[at] * unit + ridge * trial[at]);
        OUTPUTS centred[at] = gradient[at] - mean;
    }
}

// `solved` is what the preconditioner gave. `parameters` are laid out for the gradient kernel.
__kernel void guess_trial(__global double *memory, int outputs, int width,
                          __global const float *restrict solved,
                          __global float *restrict parameters, int padded_features,
                          int half_pairs) {
    __local double4 room[ITEMS];
    FIELDS(memory);
    const double old_energy = scalars[ENERGY], old_step = scalars[STEP];
    const double share = scalars[MEAN_SHARE];
    double4 own = 0;
    OWN_COLUMNS OUTPUTS {
        const double move = trial[at] - origin[at];
        own.xy += (double2)(origin_gradient[at], gradient[at]) * move;
    }
    const double4 slopes = over_group(own, room);
    const double bend = slopes.y - slopes.x;
    const double length = fmin(bend > 0 ? -slopes.x / bend : INFINITY, scalars[LONGEST]);

    own = 0;
    OWN_COLUMNS {
        double mean = 0;
        OUTPUTS mean += share * (solved[at] * factors[k]);
        OUTPUTS {
            const double start = origin[at], before = origin_gradient[at], old = origin_scaled[at];
            const double slope = (gradient[at] - before) * length + before;
            const double scaled = (solved[at] * factors[k] - mean - old) * length + old;
            own.xyz += slope * (double3)(scaled, old, velocity[at]);
            origin[at] = (trial[at] - start) * length + start;
            origin_gradient[at] = slope, origin_scaled[at] = scaled;
        }
    }
    const double4 dots = over_group(own, room);
    const double energy = dots.x, step = fmin(old_step * length, scalars[LARGEST_STEP]);
    double momentum = old_energy > 0 ? fmax(0.0, (energy - dots.y) / old_energy) : 0;
    if (!(momentum * dots.z < energy / 2)) momentum = 0;

    own = 0;
    __global float *intercepts = parameters + outputs * padded_features;
    OWN_COLUMNS OUTPUTS {
        const double speed = velocity[at] = momentum * velocity[at] - origin_scaled[at];
        const float value = trial[at] = origin[at] + step * speed;
        if (j == width - 1)
            intercepts[k] = value;
        else
            own.w = fmax(own.w, (double)fabs(parameters[k * padded_features + j] = value));
    }
    int exponent;
    frexp(over_group(own, room).w, &exponent);
    barrier(CLK_GLOBAL_MEM_FENCE);
    if (get_local_id(0) == 0) {
        scalars[ENERGY] = energy, scalars[STEP] = step;
        if (half_pairs)
            intercepts[outputs] = ldexp(1.0f, max(exponent, LEAST_EXPONENT) - HALF_EXPONENT);
    }
}
