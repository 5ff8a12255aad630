// Kernels for any recent GPU. They use no tensor core and no FP4 instruction.

#include "warp.cuh"

__device__ inline float e2m1(u32 code) {
    u32 exponent = code >> 1 & 3, mantissa = code & 1;
    float size = exponent ? ((2 + mantissa) << exponent) * 0.25f : mantissa * 0.5f;
    return code & 8 ? -size : size;
}

__device__ inline float ue4m3(u32 code) {
    u32 exponent = code >> 3, mantissa = code & 7;
    return (exponent ? (8 + mantissa) << exponent : 2 * mantissa) * (1.0f / 1024);
}

// The same product as the native gemm, from the same arguments.
KERNEL gemm(float *out, u32 *sms, u32 warps, const u64 *a, const u8 *scales_a, const u64 *b,
            const u8 *scales_b, u32 m, u32 n, u32 k) {
    if (warp_index() >= warps) return;
    u32 began_on = sm_id(), blocks = k / 16;
    Tile tile = tile_of_warp(m, n);
    u32 column = tile.column + lane_index() % 8;
    for (u32 row = tile.row + lane_index() / 8; row < tile.row + 16 && row < m; row += 4) {
        float sum = 0;
        for (u32 block = 0; block < blocks; block++) {
            u32 in_a = row * blocks + block, in_b = column * blocks + block;
            float dot = 0;
            for (int bit = 0; bit < 64; bit += 4) dot += e2m1(a[in_a] >> bit & 15) * e2m1(b[in_b] >> bit & 15);
            sum += dot * ue4m3(scales_a[in_a]) * ue4m3(scales_b[in_b]);
        }
        out[(tile.copy * m + row) * n + column] = sum;
    }
    sign(sms, began_on);
}

// The native load's twin: a step adds 16 times 4, with factors that the compiler cannot know to be ones.
KERNEL load(float *out, u64 *spans, u32 rounds, u32 elements, u32 scales) {
    float element = e2m1(elements & 15), scale = 4 * ue4m3(scales & 127);
    under_load(out, spans, rounds, [&](float (&sums)[4]) {
#pragma unroll
        for (int i = 0; i < 4 * 16; i++) sums[i % 4] += element * scale;
    });
}

KERNEL fill(u32 *words, u32 count, u32 factor) {
    for (u32 i = thread_index(); i < count; i += gridDim.x * blockDim.x) words[i] = i * factor;
}

struct alignas(16) Quad {
    u32 x, y, z, w;
};

// Each thread has eight 16-byte loads in flight before it uses the first.
// count must be a multiple of eight times the block size.
KERNEL sum(u32 *sums, const Quad *__restrict__ quads, u32 count) {
    const int IN_FLIGHT = 8;
    u32 total = 0, stride = gridDim.x * blockDim.x * IN_FLIGHT;
    for (u32 at = blockIdx.x * blockDim.x * IN_FLIGHT + threadIdx.x; at < count; at += stride) {
        Quad loaded[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) loaded[i] = quads[at + i * blockDim.x];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) total += loaded[i].x + loaded[i].y + loaded[i].z + loaded[i].w;
    }
    sums[thread_index()] = total;
}
