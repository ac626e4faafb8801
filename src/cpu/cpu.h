// The CPU backend. Arguments are already checked, and work is shared among OpenMP's threads.
#pragma once

#include <span>

#include "formats/transfer.h"
#include "problems/attention/kernel.h"
#include "problems/attention/merge.h"

namespace latens::cpu {

// The name of the best build that the processor has and LATENS_CPU_ISA allows.
const char* instruction_set();

// Unlike a GPU kernel's, their `run` also merges the splits.
std::span<const AttentionKernel> attention_kernels();

void append(const Transfer& transfer, Method method);
void read(const Transfer& transfer);
void merge(const Merge& merge);

}  // namespace latens::cpu
