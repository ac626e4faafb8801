find_package(OpenMP REQUIRED COMPONENTS CXX)

add_library(latens_cpu OBJECT cpu.cpp builds/baseline.cpp)
set_target_properties(latens_cpu PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(latens_cpu PUBLIC cxx_std_20)
target_include_directories(latens_cpu PRIVATE ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(latens_cpu PRIVATE OpenMP::OpenMP_CXX)

# -O3 in every build type: a standard function that is not inlined could be linked from a wider build into
# a narrower one. Contraction would make append's bytes differ between builds and from the GPU's. Without
# traps, the codecs' loops vectorize.
target_compile_options(latens_cpu PRIVATE -O3 -ffp-contract=off -fno-trapping-math)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  target_sources(latens_cpu PRIVATE builds/avx2.cpp builds/avx512.cpp)
  set(avx2 -mavx2 -mfma -mf16c)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512bf16)
  set_source_files_properties(builds/avx2.cpp PROPERTIES COMPILE_OPTIONS "${avx2}")
  set_source_files_properties(builds/avx512.cpp PROPERTIES COMPILE_OPTIONS "${avx512}")
endif()
