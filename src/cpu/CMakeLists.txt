function(latens_add_cpu_code target sources)
  add_library(${target} OBJECT ${sources})
  target_link_libraries(${target} PRIVATE OpenMP::OpenMP_CXX)
  # -O3 in every build type: a standard function that is not inlined could be linked from a wider build into
  # a narrower one. Contraction would make append's bytes differ between builds and from the GPU's. Without
  # traps, the codecs' loops vectorize.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=off -fno-trapping-math ${ARGN})
  target_link_libraries(latens_static PRIVATE ${target})
endfunction()

file(GLOB drivers CONFIGURE_DEPENDS *.cpp)
file(GLOB builds CONFIGURE_DEPENDS builds/*.cpp)
latens_add_cpu_code(latens_cpu "${drivers}")
latens_add_cpu_code(latens_baseline "${builds}" -DLATENS_ISA=baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(avx2 -mavx2 -mfma -mf16c)
  latens_add_cpu_code(latens_avx2 "${builds}" -DLATENS_ISA=avx2 ${avx2})
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  latens_add_cpu_code(latens_avx512 "${builds}" -DLATENS_ISA=avx512 ${avx512})
  latens_add_cpu_code(latens_avx512_bf16 "${builds}" -DLATENS_ISA=avx512_bf16 ${avx512} -mavx512bf16 -mavx512vnni)
endif()
