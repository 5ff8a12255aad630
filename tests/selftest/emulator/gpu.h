// What the emulated GPU's parts share.
#pragma once
#include <cstdint>
#include <functional>

// FAKE_GPU_<name> from the environment. gpu.py lists them.
double setting(const char *name, double otherwise = 0);

struct Launch {
    unsigned blocks, threads;
    bool native;
    uint64_t cycles;  // how long it is said to take
};
void run_grid(const Launch &launch, const std::function<void()> &thread);
