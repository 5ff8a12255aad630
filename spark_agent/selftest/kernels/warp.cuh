// What the kernels share. NVRTC has no standard headers, and none is needed.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL extern "C" __global__ void

__device__ inline u32 thread_index() { return blockIdx.x * blockDim.x + threadIdx.x; }
__device__ inline u32 warp_index() { return thread_index() / 32; }
__device__ inline u32 lane_index() { return threadIdx.x % 32; }

__device__ inline u32 sm_id() {
    u32 id;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(id) : : "memory");
    return id;
}

__device__ inline u64 sm_cycles() {
    u64 cycles;
    asm volatile("mov.u64 %0, %%clock64;" : "=l"(cycles) : : "memory");
    return cycles;
}

// A preempted warp can move to another SM, so each says where it began and where it ended.
__device__ inline void sign(u32 *sms, u32 began_on) {
    if (lane_index() == 0) {
        sms[2 * warp_index()] = began_on;
        sms[2 * warp_index() + 1] = sm_id();
    }
}

// The product is computed many times over, so that every SM has a share: a warp takes one 16x8 tile of one copy.
struct Tile {
    u32 copy, row, column;
};

__device__ inline Tile tile_of_warp(u32 m, u32 n) {
    u32 across = n / 8, tiles = (m + 15) / 16 * across, tile = warp_index() % tiles;
    return {warp_index() / tiles, tile / across * 16, tile % across * 8};
}

// Keeps the SMs busy and counts their cycles. A step must add 64 to each of its four sums.
// Every chain starts from another value and is stored, or the compiler would keep only one of them.
template <typename Step> __device__ inline void under_load(float *out, u64 *spans, u32 rounds, Step step) {
    const int CHAINS = 8;
    float sums[CHAINS][4];
    for (int i = 0; i < 4 * CHAINS; i++) sums[i / 4][i % 4] = i;
    u64 began = sm_cycles();
#pragma unroll 1
    for (u32 round = 0; round < rounds; round++) {
#pragma unroll
        for (int chain = 0; chain < CHAINS; chain++) step(sums[chain]);
    }
    for (int i = 0; i < 4 * CHAINS; i++) out[thread_index() * 4 * CHAINS + i] = sums[i / 4][i % 4];
    if (lane_index() == 0) {
        spans[3 * warp_index()] = sm_id();
        spans[3 * warp_index() + 1] = began;
        spans[3 * warp_index() + 2] = sm_cycles();
    }
}
