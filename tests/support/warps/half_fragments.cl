// The PTX of the float16 attention, in terms of instructions.cl.

#undef start_copy
#define start_copy(to, from) (*(to) = *(from))
#define end_stage_of_copies()
#define await_oldest_stage()
#define narrow_pair(values) f16_pair((values).x, (values).y)
#define widen_pair from_f16_pair
#define load_fragments(chunk) load_four_matrices(chunk, 0)
#define load_transposed_fragments(chunk) load_four_transposed_matrices(chunk, 0)
#define multiply_fragments mma_f16
#define from_lane(value, bits) from_partner(value, bits, 0)
#define quick_power __builtin_exp2f
