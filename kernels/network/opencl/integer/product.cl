// An 8-bit convolution as one matrix product for each group, as in the float32 product.cl.
// Sums are taken modulo 2 ** 32, so they are the same in any order.

typedef struct {
    int panels, depth;            // of one group
    int inputs, outputs;          // channels of one group
    int input_step, output_step;  // values from one pixel to the next
    int is_pointwise;             // whether output pixel n reads just input pixel n
    int padding;                  // the byte that surrounds the input
} Product;
