// What the operations need of the CUDA runtime. This header needs no CUDA.
#pragma once

#include <latens/tensor.h>

#include <cstddef>
#include <string>

namespace latens::cuda {

// 0 where there is no GPU or no usable driver.
int device_count();
std::string device_name(int device);
// As in sm_90: ten times the major number, plus the minor.
int compute_capability(int device);

// Makes `device` current, and returns the device that was.
int exchange_device(int device);
void restore_device(int device) noexcept;

bool is_capturing(Stream stream);

// Copies `rows` rows of `row_bytes`, which lie `stride` bytes apart, to packed host memory. Waits for
// `stream`.
void copy_to_host(void* to, const void* from, std::size_t rows, std::size_t row_bytes, std::size_t stride,
                  Stream stream);

}  // namespace latens::cuda
