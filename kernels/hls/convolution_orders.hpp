// What each task of the convolution pipeline is told about a tile. convolution_orders.py has the
// same records. They arrive a field at a time, which keeps their streams narrow.
#pragma once

#include "convolution.hpp"

using Orders = Stream<int32_t>;

// A rectangle of a map, as runs of adjacent words. Each run is a burst.
struct Region {
    int first, runs, run_pitch, run_words;
};

// Along one axis, tap t of position p is at start + p * stride + t * dilation. What lies outside
// 0 .. length - 1 is outside the map.
struct Axis {
    int positions, stride, start, taps, dilation, length;
};

// Windows that slide over a buffer of [images][rows.length][columns.length] words.
struct Walk {
    int images;
    Axis rows, columns;
};

// The 32-bit values of a tile to bytes; see `Requantization` in graph.py.
struct Narrowing {
    int32_t residual_multiplier, offset, shift, low, high;
};

// The members of a braced list are evaluated in order.
inline Region next_region(Orders &orders) {
#pragma HLS inline
    return {orders.read(), orders.read(), orders.read(), orders.read()};
}

inline Axis next_axis(Orders &orders) {
#pragma HLS inline
    return {orders.read(), orders.read(), orders.read(),
            orders.read(), orders.read(), orders.read()};
}

inline Walk next_walk(Orders &orders) {
#pragma HLS inline
    return {orders.read(), next_axis(orders), next_axis(orders)};
}

inline Narrowing next_narrowing(Orders &orders) {
#pragma HLS inline
    return {orders.read(), orders.read(), orders.read(), orders.read(), orders.read()};
}

// Counts, and says whether it has come round. Chained, these stand in for nested loops, so that a
// pipeline fills once and not once for each row.
inline bool wraps(int &counter, int limit) {
#pragma HLS inline
    const bool is_last = counter + 1 == limit;
    counter = is_last ? 0 : counter + 1;
    return is_last;
}

// A place in a walk: one tap of one window.
struct Cursor {
    int image = 0, row = 0, column = 0, tap_row = 0, tap_column = 0;

    bool next_position(const Walk &walk) {
#pragma HLS inline
        return wraps(column, walk.columns.positions) && wraps(row, walk.rows.positions) &&
               wraps(image, walk.images);
    }

    bool next_tap(const Walk &walk) {
#pragma HLS inline
        return wraps(tap_column, walk.columns.taps) && wraps(tap_row, walk.rows.taps);
    }

    // In the walk's buffer; negative outside the map.
    int address(const Walk &walk) const {
#pragma HLS inline
        const Axis &down = walk.rows, &across = walk.columns;
        const int y = down.start + row * down.stride + tap_row * down.dilation;
        const int x = across.start + column * across.stride + tap_column * across.dilation;
        const bool is_inside = 0 <= y && y < down.length && 0 <= x && x < across.length;
        return is_inside ? (image * down.length + y) * across.length + x : -1;
    }
};

inline int positions_of(const Walk &walk) {
#pragma HLS inline
    return walk.images * walk.rows.positions * walk.columns.positions;
}

inline int taps_of(const Walk &walk) {
#pragma HLS inline
    return walk.rows.taps * walk.columns.taps;
}

inline int words_of(const Walk &walk) {
#pragma HLS inline
    return walk.images * walk.rows.length * walk.columns.length;
}
