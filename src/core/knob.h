// TEMPORARY
#pragma once
#include <cstdlib>
#include <string>
namespace latens {
inline int knob(const std::string& name, int otherwise) { const char* v = std::getenv(name.c_str()); return v ? std::atoi(v) : otherwise; }
inline unsigned long long* g_trace = nullptr;
inline int g_trace_index = 0;
inline int g_role = 9;
inline int rknob(const char* name, int otherwise) { return knob(name + std::to_string(g_role), knob(name, otherwise)); }
inline unsigned long long* next_trace() { const char* v = std::getenv("TRACE"); g_trace = v ? (unsigned long long*)std::atoll(v) : nullptr; return g_trace ? g_trace + (g_trace_index++ % 512) * 160 * 8 : nullptr; }
#ifdef __CUDACC__
__device__ __forceinline__ void stamp(unsigned long long* t, int i, int thread = 0) {
  if (t != nullptr && threadIdx.x == thread && blockIdx.x < 160) { unsigned long long v; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(v) :: "memory");
    t[blockIdx.x * 8 + i] = v; if (i == 0) { unsigned s; asm volatile("mov.u32 %0, %%smid;" : "=r"(s)); t[blockIdx.x * 8 + 7] = s; } }
}
#endif
}
