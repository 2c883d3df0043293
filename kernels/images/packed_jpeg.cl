// A file as `packed_jpeg.py` lays it out, and its Huffman codes.
//
// The host has checked the header. The scan may hold any bits at all.

#define COMPONENTS 3
#define TABLES (2 * COMPONENTS)  // for each component, DC and then AC
#define LONGEST_CODE 16
#define QUICK_BITS 9             // codes up to this length take one look-up

typedef struct {
    uchar counts[LONGEST_CODE];
    uchar symbols[256];
} HuffmanTable;

// The fields of `Header`, then the tables. Places are in words from the start of this.
typedef struct {
    int width, height, components;
    int luma_across, luma_down;
    int mcus_across, mcus_down;
    int restart_blocks, segments;
    int left_mcu, top_mcu, needed_across, needed_down;
    int is_transposed, mirrors_x, mirrors_y;
    int first_row, rows;                // that the first pass of resizing takes
    int resized_width, resized_height;  // within the crop
    int is_transposed_back;
    int ends_at, column_taps_at, row_taps_at, scan_at;
    int planes_at, rows_at;             // in the workspace, after the blocks' starts
    ushort steps[COMPONENTS][64];
    HuffmanTable tables[TABLES];
} Jpeg;

// Where an image's data lie, in words of `memory`, and which picture of the output it is.
typedef struct {
    uint file, workspace, picture;
} Place;

typedef struct {
    // The first 16 bits that are past all codes of each length, and what to add to a code to
    // find its symbol.
    int limits[TABLES][LONGEST_CODE], offsets[TABLES][LONGEST_CODE];
    ushort quick[TABLES][1 << QUICK_BITS];
    uchar zigzag[64];  // constant memory is slow where work-items read different places
} Codes;

typedef struct {
    __global const uint *words;
    uint position, high, low;
} Bits;

typedef struct {
    int run, size, value;
    bool is_valid;
} Symbol;

int luma_blocks(__global const Jpeg *jpeg) { return jpeg->luma_across * jpeg->luma_down; }

int mcu_blocks(__global const Jpeg *jpeg) { return luma_blocks(jpeg) + jpeg->components - 1; }

// In bytes from the first plane. Each is a whole number of MCUs.
int plane_start(__global const Jpeg *jpeg, int component) {
    int before = component ? luma_blocks(jpeg) + component - 1 : 0;
    return 64 * before * jpeg->mcus_across * jpeg->mcus_down;
}

// The length and symbol of the code that starts these 16 bits, or 0 if it is not of these lengths.
int find_code(__global const Jpeg *jpeg, __local const Codes *codes, int table, int bits,
              int shortest, int longest) {
    int length = shortest;
    for (int shorter = shortest; shorter <= longest; shorter++)
        length += bits >= codes->limits[table][shorter - 1];
    if (length > longest) return 0;
    int index = (bits >> (LONGEST_CODE - length)) + codes->offsets[table][length - 1];
    return length << 8 | jpeg->tables[table].symbols[index & 255];
}

// By the whole work-group.
void build_codes(__global const Jpeg *jpeg, __local Codes *codes) {
    int item = get_local_id(0), tables = 2 * jpeg->components;
    if (item < tables) {
        int code = 0, symbols = 0;
        for (int length = 1; length <= LONGEST_CODE; length++) {
            int count = jpeg->tables[item].counts[length - 1];
            codes->offsets[item][length - 1] = symbols - code;
            codes->limits[item][length - 1] = (code + count) << (LONGEST_CODE - length);
            symbols += count;
            code = 2 * (code + count);
        }
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int entry = item; entry < tables << QUICK_BITS; entry += get_local_size(0)) {
        int table = entry >> QUICK_BITS, start = entry & ((1 << QUICK_BITS) - 1);
        int bits = start << (LONGEST_CODE - QUICK_BITS);
        codes->quick[table][start] = find_code(jpeg, codes, table, bits, 1, QUICK_BITS);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
}

void seek(Bits *bits, uint position) {
    bits->position = position;
    bits->high = bits->words[position / 32];
    bits->low = bits->words[position / 32 + 1];
}

uint next_32(const Bits *bits) {
    return (uint)(upsample(bits->high, bits->low) << (bits->position % 32) >> 32);
}

// Takes from 1 to 31 bits.
Symbol read_symbol(__global const Jpeg *jpeg, __local const Codes *codes, int table, Bits *bits) {
    uint ahead = next_32(bits);
    int code = codes->quick[table][ahead >> (32 - QUICK_BITS)];
    if (!code) code = find_code(jpeg, codes, table, ahead >> 16, QUICK_BITS + 1, LONGEST_CODE);
    int length = max(code >> 8, 1), size = code & 15;
    int value = ahead << length >> 1 >> (31 - size);
    if (2 * value < 1 << size) value -= (1 << size) - 1;
    if (bits->position % 32 + length + size >= 32) {
        bits->high = bits->low;
        bits->low = bits->words[bits->position / 32 + 2];
    }
    bits->position += length + size;
    Symbol symbol = {code >> 4 & 15, size, value, code != 0};
    return symbol;
}

bool ends_block(Symbol ac) { return ac.size == 0 && ac.run != 15; }
