// The copy of half/repacking.py. A row is a line of the map, and a work-item writes one chunk.
// A run is one group's channels at one pixel.

typedef struct {
    int height, width, groups;
    int inputs, padded_inputs;  // of a run
    int pad_left, is_gated;
} Repacking;

// The first value of a work-item's chunk, and later the next.
typedef struct {
    int run, channel;
} Place;

INLINE Place first_place(Rows rows, Repacking map)
{
    const uint first = (uint)get_global_id(0) % rows.sharers * 8;
    const int run = first / map.padded_inputs;
    const Place place = {run - map.pad_left * map.groups, first - run * map.padded_inputs};
    return place;
}

INLINE Place after(Place place, int count, Repacking map)
{
    place.channel = place.channel + count < map.padded_inputs ? place.channel + count : 0;
    place.run += place.channel == 0;
    return place;
}

INLINE bool exists(Place place, Repacking map)
{
    return (uint)place.run < map.width * map.groups && place.channel < map.inputs;
}

kernel void repack(int images, READS(input), READS(gate), WRITES(output), Rows rows, Repacking map)
{
    SEEK(input); SEEK(gate); SEEK(output);
    const int line = own_row(rows), channels = map.groups * map.inputs;
    if (line >= images * rows.per_image)
        return;
    input += line * map.width * channels;
    gate += line / map.height * channels;

    Place place = first_place(rows, map);
    float values[8] = {0.0f};
    if (map.padded_inputs % LANES) {
        UNROLLED(i, 8) {
            if (exists(place, map))
                values[i] = load_one(input + (place.run * map.inputs + place.channel));
            place = after(place, 1, map);
        }
    } else {
        UNROLLED(i, 2) {
            if (exists(place, map)) {
                const int at = place.run * map.inputs + place.channel;
                const floats factors = map.is_gated ? load_aligned(gate + place.channel) : 1.0f;
                vstore4(load_some(input + at, map.inputs - place.channel) * factors, i, values);
            }
            place = after(place, LANES, map);
        }
    }
    ((global uint4 *)output)[get_global_id(0)] = narrow_eight(eight_from(values));
}

// As scale_pixels of rearrange.cl, and then the above.
kernel void repack_pixels(int images, global const uchar *restrict pixels,
                          global const Channel *restrict channels, WRITES(output), Rows rows,
                          Repacking map)
{
#pragma OPENCL FP_CONTRACT OFF
    SEEK(output);
    const int line = own_row(rows);
    if (line >= images * rows.per_image)
        return;
    pixels += line * map.width * map.inputs;

    Place place = first_place(rows, map);
    float values[8];
    UNROLLED(i, 8) {
        const Channel channel = channels[min(place.channel, map.inputs - 1)];
        const int at = place.run * map.inputs + channel.source;
        const float value = exists(place, map) ? pixels[at] : 0;
        values[i] = exists(place, map) ? value * channel.scale + channel.offset : 0.0f;
        place = after(place, 1, map);
    }
    ((global uint4 *)output)[get_global_id(0)] = narrow_eight(eight_from(values));
}
