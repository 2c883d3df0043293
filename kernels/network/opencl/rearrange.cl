// Layers that only move values, as a table made on the host directs. Every image shares the table.
// A work-item takes RUN adjacent places of the image given by its second index.

// Output i is input `sources[i]`, or `fill` where that is negative.
VECTOR_KERNEL void rearrange(int images, READS(input), global const int *restrict sources,
                             WRITES(output), int input_size, int output_size, float fill)
{
    SEEK(input); SEEK(output);
    const int image = get_global_id(1), first = get_global_id(0) * RUN;
    input += image * input_size;
    output += image * output_size;
    for (int place = first; place < min(first + RUN, output_size); ++place)
        store_one(sources[place] < 0 ? fill : load_one(input + sources[place]), output + place);
}

// How one of the network's channels is made from a pixel's bytes.
typedef struct {
    int source;
    float scale, offset;
} Channel;

// Channel c of pixel p goes to `places[p * channel_count + c]`.
VECTOR_KERNEL void scale_pixels(int images, global const uchar *restrict input,
                                global const Channel *restrict channels,
                                global const int *restrict places, WRITES(output), int pixels,
                                int channel_count)
{
#pragma OPENCL FP_CONTRACT OFF  // Round twice, as NumPy does: bytes and floats then agree exactly.
    SEEK(output);
    const int image = get_global_id(1), first = get_global_id(0) * RUN;
    input += image * pixels * channel_count;
    output += image * pixels * channel_count;
    for (int c = 0; c < channel_count; ++c) {
        const Channel channel = channels[c];
        for (int pixel = first; pixel < min(first + RUN, pixels); ++pixel) {
            const float value = input[pixel * channel_count + channel.source];
            const float scaled = value * channel.scale + channel.offset;
            store_one(scaled, output + places[pixel * channel_count + c]);
        }
    }
}
