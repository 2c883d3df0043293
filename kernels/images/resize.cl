// From planes of samples to the upright, resized and cropped RGB picture: along the rows and then
// down the columns, rounding to bytes after each, as Pillow does. `resampling.py` has the taps.
// Where Pillow takes the columns first, the picture is read transposed, and transposed back.

typedef struct {
    __global const uchar *luma, *blue, *red;
    int chroma_stride, last_x, last_y;
    int halves_x, halves_y, is_grey;
} Planes;

// libjpeg's triangle filter: 3/4 of the nearer sample and 1/4 of the other, on each halved axis.
int2 chroma_at(const Planes *planes, int x, int y) {
    int near_x = x >> planes->halves_x, near_y = y >> planes->halves_y;
    int far_x = clamp(near_x + planes->halves_x * (2 * (x & 1) - 1), 0, planes->last_x);
    int far_y = clamp(near_y + planes->halves_y * (2 * (y & 1) - 1), 0, planes->last_y);
    #define BOTH(x, y) (int2)(planes->blue[y * planes->chroma_stride + x], \
                              planes->red[y * planes->chroma_stride + x])
    int2 sum = 9 * BOTH(near_x, near_y) + 3 * (BOTH(far_x, near_y) + BOTH(near_x, far_y)) +
               BOTH(far_x, far_y);
    // Its rounding alternates, so that it has no bias.
    int rounding = planes->halves_x && planes->halves_y ? 8 - (x & 1)
                                                        : 4 + 4 * ((planes->halves_x ? x : y) & 1);
    return (sum + rounding) >> 4;
}

int3 colour_at(const Planes *planes, int x, int y) {
    int luma = planes->luma[y * (planes->chroma_stride << planes->halves_x) + x];
    if (planes->is_grey) return (int3)(luma);
    int2 chroma = chroma_at(planes, x, y) - 128;
    int3 change = (int3)(91881 * chroma.y, -22554 * chroma.x - 46802 * chroma.y, 116130 * chroma.x);
    return clamp(luma + ((change + 32768) >> 16), (int3)(0), (int3)(255));
}

uchar3 rounded(int3 sum) {
    return convert_uchar3_sat((sum + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS);
}

__kernel void resize_rows(__global uint *memory, __global const Place *places) {
    Place place = places[get_group_id(1)];
    __global const Jpeg *jpeg = (__global const Jpeg *)(memory + place.file);
    __global const int *taps = (__global const int *)jpeg + jpeg->column_taps_at;
    __global const uchar *luma = (__global uchar *)(memory + place.workspace + jpeg->planes_at);
    __global uchar4 *rows = (__global uchar4 *)(memory + place.workspace + jpeg->rows_at);
    int width = jpeg->resized_width, is_grey = jpeg->components == 1;
    int halves_x = jpeg->luma_across - 1, halves_y = jpeg->luma_down - 1;
    int last_x = jpeg->width - 1, last_y = jpeg->height - 1;
    int is_transposed = jpeg->is_transposed;
    int mirrors_x = jpeg->mirrors_x, mirrors_y = jpeg->mirrors_y;
    Planes planes = {
        luma, luma + plane_start(jpeg, is_grey ? 0 : 1), luma + plane_start(jpeg, is_grey ? 0 : 2),
        8 * jpeg->mcus_across, last_x >> halves_x, last_y >> halves_y, halves_x, halves_y, is_grey};
    for (int i = get_global_id(0); i < jpeg->rows * width; i += get_global_size(0)) {
        int row = jpeg->first_row + i / width, column = i % width;
        int first = taps[column], count = taps[width + column];
        int3 sum = 0;
        for (int tap = 0; tap < count; tap++) {
            int x = is_transposed ? row : first + tap, y = is_transposed ? first + tap : row;
            sum += taps[(2 + tap) * width + column] *
                   colour_at(&planes, mirrors_x ? last_x - x : x, mirrors_y ? last_y - y : y);
        }
        rows[i] = (uchar4)(rounded(sum), (uchar)0);
    }
}

__kernel void resize_columns(__global uint *memory, __global const Place *places,
                             __global uchar *pictures) {
    Place place = places[get_group_id(1)];
    __global const Jpeg *jpeg = (__global const Jpeg *)(memory + place.file);
    __global const int *taps = (__global const int *)jpeg + jpeg->row_taps_at;
    __global const uchar4 *rows = (__global uchar4 *)(memory + place.workspace + jpeg->rows_at);
    int width = jpeg->resized_width, height = jpeg->resized_height;
    for (int i = get_global_id(0); i < height * width; i += get_global_size(0)) {
        int row = i / width, column = i % width;
        int first = taps[row] - jpeg->first_row, count = taps[height + row];
        int3 sum = 0;
        for (int tap = 0; tap < count; tap++)
            sum += taps[(2 + tap) * height + row] *
                   convert_int4(rows[(first + tap) * width + column]).xyz;
        int pixel = jpeg->is_transposed_back ? column * height + row : i;
        vstore3(rounded(sum), (size_t)place.picture * height * width + pixel, pictures);
    }
}

// Some pixels of each picture, for the host to look at.
__kernel void pick_pixels(__global const uchar *pictures, int first_picture, int picture_pixels,
                          __global const int *chosen, int count, __global uchar *picked) {
    size_t picture = get_group_id(1), start = (first_picture + picture) * picture_pixels;
    for (int i = get_global_id(0); i < count; i += get_global_size(0))
        vstore3(vload3(start + chosen[i], pictures), picture * count + i, picked);
}
