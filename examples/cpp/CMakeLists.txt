cmake_minimum_required(VERSION 3.25)
project(latens_example LANGUAGES CXX)

find_package(latens 0.1 REQUIRED)
add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE latens::latens)

# Latens itself needs no toolkit. The example does, to allocate GPU memory.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(decode PRIVATE WITH_CUDA)
  target_link_libraries(decode PRIVATE CUDA::cudart_static)
endif()
