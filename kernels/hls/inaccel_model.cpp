// A software model of one kernel of InAccel's Gradients.xclbin, written from a description of
// its interface. It lets the host code for that interface run without a card, and is not meant
// for synthesis.

#include <algorithm>
#include <cassert>
#include <cmath>
#include <cstddef>

constexpr int WIDTH = 16;
constexpr int ROWS_AT_ONCE = 8;

static float dot(const float *left, const float *right, std::size_t length) {
    float lanes[WIDTH] = {};
    for (std::size_t start = 0; start < length; start += WIDTH) {
        for (int i = 0; i < WIDTH; i++) {
            lanes[i] += left[start + i] * right[start + i];
        }
    }
    float sum = 0;
    for (float lane : lanes) {
        sum += lane;
    }
    return sum;
}

extern "C" void Gradients(const int *labels, const float *data, const float *weights,
                          float *gradients, int classes, int features, int rows) {
    assert(classes <= 64 && features <= 2047);
    const std::size_t stride = (features + 1 + WIDTH - 1) / WIDTH * WIDTH;
    std::fill_n(gradients, classes * stride, 0.0f);
    // Like the hardware, this ignores the rows that do not fill a group.
    for (int row = 0; row < rows - rows % ROWS_AT_ONCE; row++) {
        const float *values = data + row * stride;
        for (int k = 0; k < classes; k++) {
            const float score = dot(weights + k * stride, values, stride);
            const float residual = 1 / (1 + std::exp(-score)) - (labels[row] == k);
            for (std::size_t i = 0; i < stride; i++) {
                gradients[k * stride + i] += residual * values[i];
            }
        }
    }
}
