// NVFP4 on the tensor cores of compute capability 12.x.

#include "warp.cuh"

// One warp: D(16x8) += (A(16x64) x its scales) (B(64x8) x its scales).
__device__ inline void mma(float (&d)[4], const u32 (&a)[4], const u32 (&b)[2], u32 scales_a, u32 scales_b) {
#ifndef INT4_TWIN
    asm volatile(
        "mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3}, %10, {0,0}, %11, {0,0};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(scales_a), "r"(scales_b));
#else
    // The INT4 instruction lays out A, B and D alike, so an older GPU can prove the loads and stores below.
    int c[4] = {(int)d[0], (int)d[1], (int)d[2], (int)d[3]};
    asm volatile(
        "mma.sync.aligned.m16n8k64.row.col.s32.s4.s4.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
    for (int i = 0; i < 4; i++) d[i] = c[i];
#endif
}

// out[copy] = A(m x k) B(n x k)^T, with n a multiple of 8 and k of 64.
// A word holds 8 elements, or the 4 scales of one step of 64.
KERNEL gemm(float *out, u32 *sms, u32 warps, const u32 *a, const u32 *scales_a, const u32 *b,
            const u32 *scales_b, u32 m, u32 n, u32 k) {
    if (warp_index() >= warps) return;
    u32 began_on = sm_id();
    Tile tile = tile_of_warp(m, n);
    u32 group = lane_index() >> 2, member = lane_index() & 3;
    u32 words = k / 8, steps = k / 64;
    u32 column = tile.column + group, scale_row = tile.row + group + 8 * (member & 1);
    float d[4] = {0, 0, 0, 0};
    for (u32 step = 0; step < steps; step++) {
        u32 from_a[4], from_b[2];
        for (int r = 0; r < 4; r++) {
            u32 row = tile.row + group + 8 * (r & 1);
            from_a[r] = row < m ? a[row * words + 8 * step + 4 * (r >> 1) + member] : 0;
        }
        for (int r = 0; r < 2; r++) from_b[r] = b[column * words + 8 * step + 4 * r + member];
        u32 scale_a = scale_row < m ? scales_a[scale_row * steps + step] : 0;
        mma(d, from_a, from_b, scale_a, scales_b[column * steps + step]);
    }
    for (int i = 0; i < 4; i++) {
        u32 row = tile.row + group + 8 * (i >> 1);
        if (row < m) out[(tile.copy * m + row) * n + tile.column + 2 * member + (i & 1)] = d[i];
    }
    sign(sms, began_on);
}

// Given ones for elements and for scales, each instruction adds 64.
KERNEL load(float *out, u64 *spans, u32 rounds, u32 elements, u32 scales) {
    const u32 a[4] = {elements, elements, elements, elements}, b[2] = {elements, elements};
    under_load(out, spans, rounds, [&](float (&sums)[4]) { mma(sums, a, b, scales, scales); });
}

#ifndef INT4_TWIN
// Two E2M1 codes to two halves.
KERNEL decode(u32 *out, u32 *sms, u32 warps, const u32 *bytes, u32 count) {
    if (warp_index() >= warps) return;
    u32 began_on = sm_id(), byte = bytes[thread_index() % count], halves;
    asm volatile("{ .reg .b8 q; cvt.u8.u32 q, %1; cvt.rn.f16x2.e2m1x2 %0, q; }" : "=r"(halves) : "r"(byte));
    out[thread_index()] = halves;
    sign(sms, began_on);
}

// Two floats to two E2M1 codes. The first source goes to the high nibble.
KERNEL encode(u32 *out, u32 *sms, u32 warps, const float *lows, const float *highs, u32 count) {
    if (warp_index() >= warps) return;
    u32 began_on = sm_id(), byte;
    float low = lows[thread_index() % count], high = highs[thread_index() % count];
    asm volatile("{ .reg .b8 q; cvt.rn.satfinite.e2m1x2.f32 q, %1, %2; cvt.u32.u8 %0, q; }"
                 : "=r"(byte)
                 : "f"(high), "f"(low));
    out[thread_index()] = byte;
    sign(sms, began_on);
}
#endif
