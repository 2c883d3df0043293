// Each work-item turns blocks that the crop needs into samples, with the integer arithmetic of
// libjpeg's accurate inverse DCT (Loeffler, Ligtenberg and Moschytz's factoring, in 13 bits).

// Within these, nothing overflows in any of libjpeg-turbo's versions, so that they all agree.
#define LARGEST_COEFFICIENT 4095
#define LARGEST_HALFWAY 8191
#define LARGEST_SAMPLE 511

__constant uchar ZIGZAG[64] = {ZIGZAG_ORDER};

// Eight transforms side by side, in place. Returns the largest magnitude in each.
uint8 inverse_dct(int8 *x, int shift) {
    int8 turned = 4433 * (x[2] + x[6]), half_unit = 1 << (shift - 1);
    int8 wide = turned + 6270 * x[2], narrow = turned - 15137 * x[6];
    int8 sum = 8192 * (x[0] + x[4]) + half_unit, difference = 8192 * (x[0] - x[4]) + half_unit;
    int8 even[4] = {sum + wide, difference + narrow, difference - narrow, sum - wide};

    int8 all = 9633 * (x[1] + x[3] + x[5] + x[7]);
    int8 of_1_7 = -7373 * (x[1] + x[7]), of_3_5 = -20995 * (x[3] + x[5]);
    int8 of_3_7 = all - 16069 * (x[3] + x[7]), of_1_5 = all - 3196 * (x[1] + x[5]);
    int8 odd[4] = {12299 * x[1] + of_1_7 + of_1_5, 25172 * x[3] + of_3_5 + of_3_7,
                   16819 * x[5] + of_3_5 + of_1_5, 2446 * x[7] + of_1_7 + of_3_7};
    uint8 largest = 0;
    #pragma unroll
    for (int i = 0; i < 4; i++) {
        x[i] = (even[i] + odd[i]) >> shift;
        x[7 - i] = (even[i] - odd[i]) >> shift;
        largest = max(largest, max(abs(x[i]), abs(x[7 - i])));
    }
    return largest;
}

#define COLUMN(x, s) (int8)(x[0].s, x[1].s, x[2].s, x[3].s, x[4].s, x[5].s, x[6].s, x[7].s)
#define TRANSPOSED(x) {COLUMN(x, s0), COLUMN(x, s1), COLUMN(x, s2), COLUMN(x, s3), \
                       COLUMN(x, s4), COLUMN(x, s5), COLUMN(x, s6), COLUMN(x, s7)}

// `own` has a coefficient in every GROUP_ITEMS places. False if a value is too large.
bool write_samples(__local const short *own, __global uchar8 *samples, int blocks_across) {
    int8 rows[8];
    #pragma unroll
    for (int y = 0; y < 8; y++) {
        #define AT(x) own[(8 * y + x) * GROUP_ITEMS]
        rows[y] = (int8)(AT(0), AT(1), AT(2), AT(3), AT(4), AT(5), AT(6), AT(7));
    }
    if (any(inverse_dct(rows, 11) > (uint8)(LARGEST_HALFWAY))) return false;
    int8 columns[8] = TRANSPOSED(rows);
    if (any(inverse_dct(columns, 18) > (uint8)(LARGEST_SAMPLE))) return false;
    int8 done[8] = TRANSPOSED(columns);
    #pragma unroll
    for (int y = 0; y < 8; y++) samples[y * blocks_across] = convert_uchar8_sat(done[y] + 128);
    return true;
}

// `find_blocks` has read the same codes, so they are valid and within the scan.
bool read_block(__global const Jpeg *jpeg, __local const Codes *codes, int component, int2 start,
                __local short *own) {
    for (int i = 1; i < 64; i++) own[i * GROUP_ITEMS] = 0;
    int value = start.y * jpeg->steps[component][0];
    uint largest = abs(value);
    own[0] = value;
    Bits bits = {(__global const uint *)jpeg + jpeg->scan_at, 0, 0, 0};
    seek(&bits, start.x);
    for (int i = 1; i < 64; i++) {
        Symbol symbol = read_symbol(jpeg, codes, 2 * component + 1, &bits);
        i += symbol.run;
        if (ends_block(symbol) || i > 63) break;
        value = symbol.value * jpeg->steps[component][i];
        largest = max(largest, abs(value));
        own[codes->zigzag[i] * GROUP_ITEMS] = value;
    }
    return largest <= LARGEST_COEFFICIENT;
}

__kernel __attribute__((reqd_work_group_size(GROUP_ITEMS, 1, 1)))
void decode_blocks(__global uint *memory, __global const Place *places, __global int *faults) {
    __local Codes codes;
    __local short coefficients[64 * GROUP_ITEMS];
    int image = get_group_id(1);
    __global const Jpeg *jpeg = (__global const Jpeg *)(memory + places[image].file);
    __global uint *workspace = memory + places[image].workspace;
    __global const int2 *starts = (__global const int2 *)workspace;
    __local short *own = coefficients + get_local_id(0);
    for (int i = get_local_id(0); i < 64; i += GROUP_ITEMS) codes.zigzag[i] = ZIGZAG[i];
    build_codes(jpeg, &codes);
    if (faults[2 * image]) return;

    // Plane by plane, so that neighbours have about as many codes, and write side by side.
    int luma = luma_blocks(jpeg), mcus = jpeg->needed_across * jpeg->needed_down;
    for (int i = get_global_id(0); i < mcus * mcu_blocks(jpeg); i += get_global_size(0)) {
        int component = max(0, i / mcus - luma + 1), first = component ? luma + component - 1 : 0;
        int across = component ? 1 : jpeg->luma_across, down = component ? 1 : jpeg->luma_down;
        int in_plane = i - first * mcus, row_blocks = across * jpeg->needed_across;
        int x = across * jpeg->left_mcu + in_plane % row_blocks;
        int y = down * jpeg->top_mcu + in_plane / row_blocks;
        int mcu = (y >> (down - 1)) * jpeg->mcus_across + (x >> (across - 1));
        int block = mcu * mcu_blocks(jpeg) + first + (y & (down - 1)) * across + (x & (across - 1));
        int blocks_across = across * jpeg->mcus_across;
        __global uchar8 *samples = (__global uchar8 *)(workspace + jpeg->planes_at) +
                                   plane_start(jpeg, component) / 8 + 8 * y * blocks_across + x;
        if (!read_block(jpeg, &codes, component, starts[block], own) ||
            !write_samples(own, samples, blocks_across))
            atomic_or(faults + 2 * image + 1, 1);
    }
}
