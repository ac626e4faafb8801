// The kernels that run on sm_80 and later. This header needs no CUDA.
// Arguments are already checked, and the tensors' device is current.
#pragma once

#include <span>

#include "formats/transfer.h"
#include "problems/attention/kernel.h"
#include "problems/attention/merge.h"

namespace latens::portable {

// They take key and value dimensions up to 576, in multiples of 16, or of 8 for 16-bit heads, and BF16 or
// FP16 queries.
std::span<const AttentionKernel> attention_kernels();

void append(const Transfer& transfer, Method method, Stream stream);
void read(const Transfer& transfer, Stream stream);
void merge(const Merge& merge, Stream stream);

}  // namespace latens::portable
