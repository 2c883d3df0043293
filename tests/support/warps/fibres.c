// Runs a kernel's work-items as fibres. One warp runs for as long as it can before the next gets a
// turn, so that a missing barrier shows.

#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_ITEMS = 1024, STACK_BYTES = 1 << 18, MOST_WORDS = 8 };

// Integers and pointers travel apart from floats, so this calls any kernel with one float or none.
typedef void Kernel(long, long, long, long, long, long, long, long, long, long, float);

static ucontext_t scheduler, fibres[MOST_ITEMS];
static Kernel *kernel;
static const long *words;
static float number;
static int item, items, group, groups, moved, ended[MOST_ITEMS];
static long barriers[MOST_ITEMS], exchanges[MOST_ITEMS], at_barrier, at_exchange[MOST_ITEMS / 32];
static unsigned offered[2][MOST_ITEMS][MOST_WORDS];

int own_item(void) { return item; }
int own_group(void) { return group; }
int group_items(void) { return items; }
int group_count(void) { return groups; }

typedef union {
    _Float16 value;
    unsigned short bits;
} Half;

float from_f16(unsigned short bits) { return (Half){.bits = bits}.value; }
unsigned to_f16(float value) { return (Half){.value = value}.bits; }

void wait_for(const long *count, long wanted) {
    while (*count < wanted)
        swapcontext(&fibres[item], &scheduler);
    moved = 1;
}

void meet_group(void) {
    at_barrier++;
    wait_for(&at_barrier, ++barriers[item] * items);
}

// Returns the words that each lane of the warp offered, MOST_WORDS apart.
const unsigned *meet_warp(const unsigned *own) {
    const int side = exchanges[item] % 2;
    memcpy(offered[side][item], own, sizeof offered[0][0]);
    at_exchange[item / 32]++;
    wait_for(&at_exchange[item / 32], ++exchanges[item] * 32);
    return offered[side][item / 32 * 32];
}

static void work(void) {
    const long *w = words;
    kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], number);
    ended[item] = moved = 1;
}

static int run_warp(int first) {
    int has_moved = 0;
    do {
        moved = 0;
        for (item = first; item < first + 32 && item < items; item++)
            if (!ended[item])
                swapcontext(&scheduler, &fibres[item]);
        has_moved |= moved;
    } while (moved);
    return has_moved;
}

// Returns how many work-items never ended.
int launch(Kernel *function, int count, int size, const long *arguments, float argument) {
    kernel = function, groups = count, items = size, words = arguments, number = argument;
    char *stacks = malloc((size_t)items * STACK_BYTES);
    int stuck = 0;
    for (group = 0; group < groups && !stuck; group++) {
        at_barrier = 0;
        for (int i = 0; i < items; i++) {
            ended[i] = barriers[i] = exchanges[i] = at_exchange[i / 32] = 0;
            getcontext(&fibres[i]);
            fibres[i].uc_stack = (stack_t){stacks + (size_t)i * STACK_BYTES, 0, STACK_BYTES};
            fibres[i].uc_link = &scheduler;
            makecontext(&fibres[i], work, 0);
        }
        for (int idle = 0; idle < 2; idle++)
            for (int first = 0; first < items; first += 32)
                idle = run_warp(first) ? -1 : idle;
        for (int i = 0; i < items; i++)
            stuck += !ended[i];
    }
    free(stacks);
    return stuck;
}
