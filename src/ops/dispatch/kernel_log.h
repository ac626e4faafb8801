// With LATENS_LOG_KERNELS=1, says on standard error which kernel each shape of call gets.
#pragma once

#include <sstream>
#include <string>

namespace latens {

bool logs_kernels();
void log_once(const std::string& line);

template <class... Parts>
void log_kernel(const char* kernel, const Parts&... call) {
  if (!logs_kernels()) return;
  std::ostringstream line;
  ((line << "latens: " << kernel << " runs ") << ... << call) << '\n';
  log_once(line.str());
}

}  // namespace latens
