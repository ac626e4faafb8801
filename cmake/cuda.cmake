# Adds the GPU backends to latens_static, and sets `architectures` to those that are built.

set(LATENS_CUDA_ARCHITECTURES all CACHE STRING
    "all, native (this machine's GPUs), none, or a list such as 80;90. The first two need nvcc or mean none")
option(LATENS_STRICT_KERNELS "Fail on local memory or serialized wgmma in a tuned kernel" ON)
option(LATENS_TCGEN05_MODEL "For tests: run the sm100 kernels on Hopper, through tests/tcgen05" OFF)
option(LATENS_EMULATOR "For tests: run the portable and sm90 kernels on the CPU, through tests/emulator" OFF)
option(LATENS_LINEINFO "Keep source lines in device code, for profilers" OFF)

if(LATENS_EMULATOR)
  set(architectures 90)
  add_subdirectory(tests/emulator)
  return()
endif()

set(architectures "${LATENS_CUDA_ARCHITECTURES}")
if(architectures STREQUAL "none")
  set(architectures "")
elseif(architectures STREQUAL "all")
  set(architectures 80 90 100 120)
elseif(architectures STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE capabilities ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]\n" capabilities "${capabilities}")
  string(REGEX REPLACE "[.\n]" "" architectures "${capabilities}")
endif()

if(architectures AND LATENS_CUDA_ARCHITECTURES MATCHES "^(all|native)$")
  include(CheckLanguage)
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    unset(CMAKE_CUDA_COMPILER CACHE)  # so that the next run looks again
    set(architectures "")
  endif()
endif()

if(NOT architectures)
  message(STATUS "Latens: building for the CPU alone")
  return()
endif()

list(REMOVE_DUPLICATES architectures)
list(SORT architectures COMPARE NATURAL)
if(NOT architectures MATCHES "^(([89][0-9]|1[0-9][0-9])(;|$))+$")
  message(FATAL_ERROR "LATENS_CUDA_ARCHITECTURES takes all, native, none or numbers from 80, got ${architectures}")
endif()
message(STATUS "Latens: building for the CPU and CUDA architectures ${architectures}")

enable_language(CUDA)
if(CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  message(FATAL_ERROR "Latens needs CUDA 12.8 or later, found ${CMAKE_CUDA_COMPILER_VERSION}. "
                      "LATENS_CUDA_ARCHITECTURES=none builds for the CPU alone.")
endif()
find_package(CUDAToolkit REQUIRED)
# CMake 3.25.1, which is Debian 12's, does not know this flag.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)

function(latens_add_kernels target sources cuda_architectures)
  add_library(${target} OBJECT ${sources})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${cuda_architectures}")
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr $<$<BOOL:${LATENS_LINEINFO}>:-lineinfo>)
  target_link_libraries(latens_static PRIVATE ${target})
endfunction()

file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS src/cuda/*.cu)
file(GLOB_RECURSE sm90_sources CONFIGURE_DEPENDS src/cuda/sm90/*.cu)
file(GLOB_RECURSE sm100_sources CONFIGURE_DEPENDS src/cuda/sm100/*.cu)
list(REMOVE_ITEM portable_sources ${sm90_sources} ${sm100_sources})

# The newest architecture's PTX serves later GPUs. PTX from before sm_90 would be unsafe there: it lacks
# the wait that an overlapped launch needs.
list(TRANSFORM architectures APPEND -real OUTPUT_VARIABLE portable_architectures)
list(GET architectures -1 newest)
if(newest GREATER_EQUAL 90)
  list(APPEND portable_architectures ${newest}-virtual)
endif()
latens_add_kernels(latens_portable "${portable_sources}" "${portable_architectures}")
set_target_properties(latens_static PROPERTIES CUDA_ARCHITECTURES OFF)  # CMake 3.25 wants a value
target_compile_definitions(latens_static PUBLIC LATENS_HAS_CUDA)
target_link_libraries(latens_static PRIVATE CUDA::cudart_static)

# Kernels for one architecture alone. Any further arguments are a program through which to run nvcc.
function(latens_tune target architecture)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(${target} PRIVATE -gencode=arch=compute_${architecture}a,code=sm_${architecture}a)
  set(launcher ${CMAKE_CUDA_COMPILER_LAUNCHER})
  if(ARGN)
    set(launcher ${ARGN})
  endif()
  if(LATENS_STRICT_KERNELS)
    target_compile_options(${target} PRIVATE -Xptxas=--warn-on-local-memory-usage)
    list(PREPEND launcher sh "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/strict_kernels.sh")
  endif()
  set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER ${launcher})
endfunction()

if(LATENS_TCGEN05_MODEL)
  add_subdirectory(tests/tcgen05)
  return()
endif()

if(90 IN_LIST architectures)
  latens_add_kernels(latens_sm90 "${sm90_sources}" OFF)
  latens_tune(latens_sm90 90)
  target_compile_definitions(latens_static PUBLIC LATENS_HAS_SM90)
endif()

# With an older toolkit, which these kernels have never met, Blackwell runs the portable ones.
if(100 IN_LIST architectures AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 13.0)
  latens_add_kernels(latens_sm100 "${sm100_sources}" OFF)
  latens_tune(latens_sm100 100)
  target_compile_definitions(latens_static PUBLIC LATENS_HAS_SM100)
endif()
