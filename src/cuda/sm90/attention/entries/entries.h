// The Hopper kernel for DeepSeek-V4's window and compressed entries together. This header needs no CUDA.
#pragma once

#include <latens/attention.h>

#include "problems/attention/entries.h"

namespace latens::sm90 {

inline constexpr const char* kEntriesKernel = "sm90_entries";

[[nodiscard]] bool takes(const EntryAttention& problem);

// It is 0 unless tokens are so few that their keys are split.
[[nodiscard]] std::size_t workspace_size(const EntryAttention& problem);

void attend(const EntryAttention& problem, Workspace workspace, Stream stream);

}  // namespace latens::sm90
