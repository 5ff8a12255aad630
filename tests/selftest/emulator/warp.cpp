// The instructions, written from the PTX ISA's formulas. It shares no code with the kernels or with nvfp4.py.
#include "warp.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

#include "gpu.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {

struct Registers { uint32_t a[4], b[2], sa, sb; };
struct Mma { Registers lanes[32]; float product[16][8]; };

std::vector<Mma> mmas;  // of the warp that is running
size_t next_mma;
bool gathering;
unsigned sm, lane, clock_reads;
uint64_t cycles;
long native_launches;
struct { bool swap_nibbles, wrong_scale_lane, swap_cvt, flip; } faults;
Mma first_mma;  // of the latest launch

[[noreturn]] void die(const std::string &why) {
    fprintf(stderr, "emulator: %s\n", why.c_str());
    abort();
}

const float E2M1[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0.f, -.5, -1, -1.5, -2, -3, -4, -6};
const uint16_t E2M1_AS_HALF[8] = {0, 0x3800, 0x3C00, 0x3E00, 0x4000, 0x4200, 0x4400, 0x4600};
const auto UE4M3 = [] {
    std::array<float, 256> values;
    for (int code = 0; code < 256; code++) {
        int exponent = code >> 3, mantissa = code & 7;
        values[code] = code >= 0x7F ? NAN : ldexpf(!!exponent + mantissa / 8.f, std::max(exponent, 1) - 7);
    }
    return values;
}();

uint32_t to_e2m1(float value) {
    if (std::isnan(value)) return 7;
    float x = fabsf(value);
    uint32_t code = (x > .25f) + (x >= .75f) + (x > 1.25f) + (x >= 1.75f) + (x > 2.5f) + (x >= 3.5f) + (x > 5);
    return code | std::signbit(value) << 3;
}

void multiply(Mma &mma) {
    float a[16][64], b[64][8];
    for (int id = 0; id < 32; id++) {
        int group = id / 4, in_group = id % 4;
        const Registers &own = mma.lanes[id];
        for (int i = 0; i < 32; i++) {
            int row = i < 8 || (16 <= i && i < 24) ? group : group + 8;
            int k = in_group * 8 + i % 8 + (i >= 16 ? 32 : 0);
            // With selectors of 0, a quad's first two lanes supply A's scales, and its first supplies B's.
            int supplier = row % 8 * 4 + (faults.wrong_scale_lane ? 1 - row / 8 : row / 8);
            float scale = UE4M3[mma.lanes[supplier].sa >> k / 16 * 8 & 255];
            a[row][k] = E2M1[own.a[i / 8] >> (i % 8 ^ faults.swap_nibbles) * 4 & 15] * scale;
        }
        for (int i = 0; i < 16; i++) {
            int k = in_group * 8 + i % 8 + (i >= 8 ? 32 : 0);
            b[k][group] = E2M1[own.b[i / 8] >> i % 8 * 4 & 15] * UE4M3[mma.lanes[group * 4].sb >> k / 16 * 8 & 255];
        }
    }
    for (int row = 0; row < 16; row++) {
        float sums[8] = {};
        for (int k = 0; k < 64; k++)
            for (int column = 0; column < 8; column++) sums[column] += a[row][k] * b[k][column];
        memcpy(mma.product[row], sums, sizeof sums);
    }
}

// The operands are D, A, B, C and the two scales.
void mma(void **operand) {
    Registers own;
    auto word = [&](int at) { return *(uint32_t *)operand[at]; };
    own = {{word(4), word(5), word(6), word(7)}, {word(8), word(9)}, word(14), word(15)};
    if (gathering && lane == 0) mmas.emplace_back();
    if (next_mma == mmas.size()) die("the lanes of a warp do not reach mma together");
    Mma &now = mmas[next_mma++];
    if (gathering) {
        now.lanes[lane] = own;
        return;
    }
    if (memcmp(&own, &now.lanes[lane], sizeof own)) die("an input of mma depends on an earlier result");
    float d[4];
    for (int i = 0; i < 4; i++) d[i] = now.product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2] + *(float *)operand[10 + i];
    if (faults.flip && lane == 1 && next_mma == mmas.size()) {  // the least bit of the tile's element [0][3]
        uint32_t bits;
        memcpy(&bits, &d[1], 4), bits ^= 1, memcpy(&d[1], &bits, 4);
        faults.flip = false;
    }
    for (int i = 0; i < 4; i++) *(float *)operand[i] = d[i];
}

const struct { const char *text; void (*run)(void **); } FORMS[] = {
    {"mma.sync.aligned.kind::mxf4nvf4.block_scale.scale_vec::4X.m16n8k64.row.col.f32.e2m1.e2m1.f32.ue4m3 "
     "{%,%,%,%}, {%,%,%,%}, {%,%}, {%,%,%,%}, %, {0,0}, %, {0,0};",
     mma},
    {"mov.u32 %, %%smid;", [](void **operand) { *(uint32_t *)operand[0] = sm; }},
    {"mov.u64 %, %%clock64;",
     [](void **operand) { *(uint64_t *)operand[0] = (uint64_t(sm) << 40) + clock_reads++ * cycles; }},
    {"{ .reg .b8 q; cvt.u8.u32 q, %; cvt.rn.f16x2.e2m1x2 %, q; }",
     [](void **operand) {
         auto half = [](uint32_t code) { return uint32_t(E2M1_AS_HALF[code & 7]) | (code & 8) << 12; };
         uint32_t byte = *(uint32_t *)operand[0];
         *(uint32_t *)operand[1] = half(byte) | half(byte >> 4) << 16;
     }},
    {"{ .reg .b8 q; cvt.rn.satfinite.e2m1x2.f32 q, %, %; cvt.u32.u8 %, q; }",
     [](void **operand) {
         float first = *(float *)operand[faults.swap_cvt], second = *(float *)operand[!faults.swap_cvt];
         *(uint32_t *)operand[2] = to_e2m1(first) << 4 | to_e2m1(second);
     }},
};

void run_lanes(unsigned first_thread, const std::function<void()> &thread) {
    for (lane = 0; lane < 32; lane++) {
        threadIdx.x = first_thread + lane, next_mma = clock_reads = 0;
        thread();
        if (next_mma != mmas.size()) die("the lanes of a warp do not reach mma together");
    }
}

}  // namespace

Ptx::Ptx(const char *text) {
    std::string shape;
    for (char *at = (char *)text; *at;) {
        shape += *at;
        if (*at++ == '%' && isdigit(*at)) order.push_back(strtol(at, &at, 10));
    }
    for (form = 0; form < int(std::size(FORMS)); form++)
        if (shape == FORMS[form].text) return;
    die("unknown PTX: " + shape);
}

void Ptx::operator()(std::initializer_list<const void *> operands) const {
    void *named[16];
    for (size_t i = 0; i < order.size(); i++) named[i] = (void *)operands.begin()[order[i]];
    FORMS[form].run(named);
}

void run_grid(const Launch &launch, const std::function<void()> &thread) {
    gridDim.x = launch.blocks, blockDim.x = launch.threads, cycles = launch.cycles;
    faults = {setting("SWAP_NIBBLES") != 0, setting("WRONG_SCALE_LANE") != 0, setting("SWAP_CVT") != 0, false};
    bool flip_due = launch.native && ++native_launches == setting("FLIP_IN_LAUNCH");
    unsigned working_sms = setting("SMS", 2) - setting("IDLE_SMS");
    for (blockIdx.x = 0; blockIdx.x < launch.blocks; blockIdx.x++) {
        sm = blockIdx.x % working_sms * 7;  // ids may have gaps
        faults.flip = flip_due && blockIdx.x == 1;
        for (unsigned first_thread = 0; first_thread < launch.threads; first_thread += 32) {
            mmas.clear(), gathering = true;
            run_lanes(first_thread, thread);
            if (mmas.empty()) continue;
            for (Mma &each : mmas) multiply(each);
            if (blockIdx.x == 0 && first_thread == 0) first_mma = mmas[0];
            gathering = false;
            run_lanes(first_thread, thread);
        }
    }
}

extern "C" void fake_registers(int of_lane, uint32_t *out) { memcpy(out, &first_mma.lanes[of_lane], sizeof(Registers)); }
extern "C" void fake_count_launches_anew() { native_launches = 0; }
