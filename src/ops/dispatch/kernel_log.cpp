#include "ops/dispatch/kernel_log.h"

#include <cstdlib>
#include <iostream>
#include <mutex>
#include <unordered_set>

namespace latens {

bool logs_kernels() {
  const char* setting = std::getenv("LATENS_LOG_KERNELS");
  return setting != nullptr && std::string_view(setting) == "1";
}

void log_once(const std::string& line) {
  static std::mutex mutex;
  static std::unordered_set<std::string> said;
  const std::scoped_lock lock(mutex);
  if (said.insert(line).second) std::cerr << line;
}

}  // namespace latens
