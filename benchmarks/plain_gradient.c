// The softmax gradient as one would first write it: one thread, three nested loops.

#include <math.h>
#include <stddef.h>
#include <stdlib.h>

// `parameters` and `gradient` are [classes][features + 1]. Returns the summed loss.
double plain_gradient(const float *values, const int *labels, int rows, int features, int classes,
                      const float *parameters, float *gradient) {
    const size_t width = features + 1;
    float *scores = malloc(classes * sizeof(float));
    double loss = 0;
    for (size_t i = 0; i < classes * width; i++)
        gradient[i] = 0;

    for (int row = 0; row < rows; row++) {
        const float *x = values + (size_t)row * features;
        float largest = -INFINITY, total = 0;
        for (int k = 0; k < classes; k++) {
            float score = parameters[k * width + features];
            for (int j = 0; j < features; j++)
                score += parameters[k * width + j] * x[j];
            scores[k] = score;
            largest = fmaxf(largest, score);
        }
        for (int k = 0; k < classes; k++)
            total += expf(scores[k] - largest);
        loss += logf(total) + largest - scores[labels[row]];

        for (int k = 0; k < classes; k++) {
            const float residual = expf(scores[k] - largest) / total - (k == labels[row]);
            for (int j = 0; j < features; j++)
                gradient[k * width + j] += residual * x[j];
            gradient[k * width + features] += residual;
        }
    }
    free(scores);
    return loss;
}
