// Runs the convolution pipeline on stored launches, which must give exactly their answers.
//
//   c++ -O2 convolution.cpp convolution_bench.cpp -o bench && ./bench vectors/*
//
// A case is a folder: tiles.bin, constants.bin, input.bin and residual.bin for the kernel;
// expected.bin; and used.bin, which is 0 for the lanes beyond the last channel.

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>
#include <vector>

#include "convolution.hpp"

[[noreturn]] static void give_up(const std::string &path) {
    std::fprintf(stderr, "%s is missing or does not match its case.\n", path.c_str());
    std::exit(2);
}

// Buffers have their exact size, so that a sanitizer sees any access beyond them.
template <typename T>
static std::vector<T> read_all(const std::string &path) {
    std::ifstream file(path, std::ios::binary | std::ios::ate);
    const std::streamoff size = file.tellg();
    if (!file || size % sizeof(T) != 0) {
        give_up(path);
    }
    std::vector<T> items(size / sizeof(T));
    file.seekg(0).read(reinterpret_cast<char *>(items.data()), size);
    return items;
}

static bool passes(const std::string &folder) {
    const auto tiles = read_all<int32_t>(folder + "/tiles.bin");
    const auto constants = read_all<Bytes>(folder + "/constants.bin");
    const auto input = read_all<Bytes>(folder + "/input.bin");
    const auto residual = read_all<Bytes>(folder + "/residual.bin");
    const auto expected = read_all<Bytes>(folder + "/expected.bin");
    const auto used = read_all<Bytes>(folder + "/used.bin");
    if (expected.empty() || expected.size() != used.size()) {
        give_up(folder + "/expected.bin");
    }
    std::vector<Bytes> output(expected.size());
    const int tile_count = int(tiles.size() / TILE_FIELDS);

    KERNEL_NAME(tiles.data(), constants.data(), input.data(), residual.data(), output.data(), 0,
                tile_count);

    long compared = 0, wrong = 0;
    for (std::size_t word = 0; word < output.size(); word++) {
        for (int lane = 0; lane < LANES; lane++) {
            if (used[word].at[lane]) {
                compared++;
                wrong += output[word].at[lane] != expected[word].at[lane];
            }
        }
    }
    std::printf("%s  %s  %d tiles, %ld of %ld bytes wrong\n", wrong ? "FAIL" : "pass",
                folder.c_str(), tile_count, wrong, compared);
    return wrong == 0;
}

int main(int count, char **folders) {
    if (count < 2) {
        std::fprintf(stderr, "Name the cases to run: %s vectors/*\n", folders[0]);
        return 2;
    }
    int failures = 0;
    for (int i = 1; i < count; i++) {
        failures += !passes(folders[i]);
    }
    return failures ? 1 : 0;
}
