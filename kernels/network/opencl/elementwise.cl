// Layers in which each output follows from the values at its own place.
// The host defines a number for each operation of kernels/network/graph.

INLINE floats operate(floats a, floats b, int operation)
{
    switch (operation) {
    case SUBTRACT: return a - b;
    case MULTIPLY: return a * b;
    case DIVIDE:   return a / b;
    case POWER:    return pow(a, b);
    case MAXIMUM:  return larger(a, b);
    case MINIMUM:  return smaller(a, b);
    case PRELU:    return a < 0.0f ? a * b : a;
    default:       return a + b;
    }
}

typedef struct {
    int image_step;  // 0 for a constant
    int is_single;   // whether one value serves a whole row
} Operand;

#define load_operand(row, operand, at, remaining) \
    (operand.is_single ? (floats)load_one(row) : load_some(row + at, remaining))

// `starts` says where, in one image of each operand, the values for each row begin.
VECTOR_KERNEL void combine(int images, READS(left), READS(right),
                           global const int2 *restrict starts, WRITES(output), Rows rows,
                           Operand left_operand, Operand right_operand, int operation,
                           Activation activation)
{
    SEEK(left); SEEK(right); SEEK(output);
    const int row = own_row(rows), image = row / rows.per_image;
    if (image >= images)
        return;
    const int2 start = starts[row - image * rows.per_image];
    left += image * left_operand.image_step + start.s0;
    right += image * right_operand.image_step + start.s1;

    FOR_OWN_VECTORS(at, rows) {
        const int remaining = rows.length - at;
        const floats value = operate(load_operand(left, left_operand, at, remaining),
                                     load_operand(right, right_operand, at, remaining), operation);
        store_some(activate(value, activation), output + (row * rows.length + at), remaining);
    }
}

// Activates rows into a stretch of the output's rows, which may be longer: a part of a join.
VECTOR_KERNEL void place_rows(int images, READS(input), WRITES(output), Rows rows,
                              int output_length, int stretch_start, Activation activation)
{
    SEEK(input); SEEK(output);
    const int row = own_row(rows);
    if (row >= images * rows.per_image)
        return;
    input += row * rows.length;
    output += row * output_length + stretch_start;

    FOR_OWN_VECTORS(at, rows) {
        const int remaining = rows.length - at;
        store_some(activate(load_some(input + at, remaining), activation), output + at, remaining);
    }
}
