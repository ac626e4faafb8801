#pragma once

namespace tcgen05 {

// The threads that the model adds to each block, to stand in for the tensor core.
inline constexpr unsigned kEngineThreads = 64;

}  // namespace tcgen05
