// CUDA's language and the kernels' inline PTX, on a CPU.
//
// A warp's lanes run one after another, twice. The first pass gathers what each lane gives to each mma; in the
// second, each lane gets its share of the product. That is exact, because only C depends on an earlier result.
#pragma once
#include <cstdint>
#include <initializer_list>
#include <vector>

#define __global__
#define __device__

struct Index { unsigned x; };
extern Index threadIdx, blockIdx, blockDim, gridDim;

// One asm statement, parsed from the kernel's own text. Text that it does not know aborts the process.
class Ptx {
public:
    explicit Ptx(const char *text);
    void operator()(std::initializer_list<const void *> operands) const;

private:
    int form;
    std::vector<int> order;  // the operands' numbers, as the text names them
};
