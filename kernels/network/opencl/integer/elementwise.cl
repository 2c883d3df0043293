// Layers in which each byte follows from those at one place of the inputs.

typedef struct {
    int image_step;
    int is_single;  // whether one byte serves a whole row
    int zero, multiplier;
} Operand;

INLINE ints load_operand(global const uchar *row, Operand operand, int at, int remaining)
{
    const bytes values = operand.is_single ? (bytes)row[0] : load_bytes(row + at, remaining);
    return convert_ints(values) - operand.zero;
}

// `starts` says where, in one image of each operand, the bytes for each row begin.
VECTOR_KERNEL void byte_combine(int images, READS_BYTES(left), READS_BYTES(right),
                                global const int2 *restrict starts, WRITES_BYTES(output),
                                Rows rows, Operand left_operand, Operand right_operand,
                                int product_multiplier, Narrowing narrowing)
{
    SEEK_BYTES(left); SEEK_BYTES(right); SEEK_BYTES(output);
    const int row = own_row(rows), image = row / rows.per_image;
    if (image >= images)
        return;
    const int2 start = starts[row - image * rows.per_image];
    left += image * left_operand.image_step + start.s0;
    right += image * right_operand.image_step + start.s1;

    FOR_OWN_VECTORS(at, rows) {
        const int remaining = rows.length - at;
        const ints a = load_operand(left, left_operand, at, remaining);
        const ints b = load_operand(right, right_operand, at, remaining);
        const ints value =
            a * left_operand.multiplier + b * right_operand.multiplier + a * b * product_multiplier;
        store_bytes(narrow(value, narrowing), output + (row * rows.length + at), remaining);
    }
}

// `table_step` is 256 where each place of a row has its own table, and 0 where all share one.
VECTOR_KERNEL void byte_lookup(int images, READS_BYTES(input), WRITES_BYTES(output), Rows rows,
                               global const uchar *restrict tables, int table_step)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int row = own_row(rows);
    if (row >= images * rows.per_image)
        return;
    input += row * rows.length;
    output += row * rows.length;
    FOR_OWN_VECTORS(first, rows) {
        for (int at = first; at < min(first + LANES, rows.length); ++at)
            output[at] = tables[at * table_step + input[at]];
    }
}

// Copies rows into a stretch of the output's rows, which are longer: a part of a join.
VECTOR_KERNEL void byte_place_rows(int images, READS_BYTES(input), WRITES_BYTES(output), Rows rows,
                                   int output_length, int stretch_start)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int row = own_row(rows);
    if (row >= images * rows.per_image)
        return;
    input += row * rows.length;
    output += row * output_length + stretch_start;
    FOR_OWN_VECTORS(at, rows)
        store_bytes(load_bytes(input + at, rows.length - at), output + at, rows.length - at);
}

// A row is one image. Output i is input `sources[i]`, or `fill` where that is negative.
VECTOR_KERNEL void byte_rearrange(int images, READS_BYTES(input), WRITES_BYTES(output), Rows rows,
                                  global const int *restrict sources, int input_size, int fill)
{
    SEEK_BYTES(input); SEEK_BYTES(output);
    const int image = own_row(rows);
    if (image >= images)
        return;
    input += image * input_size;
    output += image * rows.length;
    FOR_OWN_VECTORS(first, rows) {
        for (int at = first; at < min(first + LANES, rows.length); ++at)
            output[at] = sources[at] < 0 ? fill : input[sources[at]];
    }
}
