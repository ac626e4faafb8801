# Gives latens_static the sm100 kernels, rewritten for Hopper, in place of the sm90 ones.

if(NOT architectures STREQUAL "90")
  message(FATAL_ERROR "LATENS_TCGEN05_MODEL needs LATENS_CUDA_ARCHITECTURES=90, got ${architectures}")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)

set(here ${CMAKE_CURRENT_SOURCE_DIR})
set(model ${CMAKE_CURRENT_BINARY_DIR}/model.ptx)
add_custom_command(OUTPUT ${model}
                   COMMAND ${CMAKE_CUDA_COMPILER} -std=c++20 -O3 -rdc=true -arch=compute_90a -ptx ${here}/model.cu -o ${model}
                   DEPENDS model.cu engine.cuh tensor_core.cuh state.cuh threads.h)

add_library(tcgen05_shim STATIC shim.cpp)
target_link_libraries(tcgen05_shim PUBLIC CUDA::cudart_static)
target_link_options(tcgen05_shim INTERFACE LINKER:--wrap=cudaDeviceGetAttribute,--wrap=cudaMallocAsync)

set(LATENS_STRICT_KERNELS OFF)  # the model takes registers that a B200 does not need
add_library(tcgen05_kernels OBJECT ${sm100_sources})
add_executable(planted planted.cu)
set_target_properties(planted PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${LATENS_PYTHON_OUTPUT_DIR}")
add_custom_target(tcgen05_model DEPENDS ${model})
set_source_files_properties(${sm100_sources} planted.cu PROPERTIES
                            OBJECT_DEPENDS "${model};${here}/compile.py;${here}/rewrite.py")
foreach(target tcgen05_kernels planted)
  add_dependencies(${target} tcgen05_model)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr)
  # The second keeps the linker from taking these objects' cuda::launch for the portable kernels' too.
  target_compile_definitions(${target} PRIVATE cudaLaunchKernelExC=launch_on_model Launch=LaunchOnModel)
  latens_tune(${target} 100 ${Python_EXECUTABLE} ${here}/compile.py ${model})
endforeach()

target_link_libraries(planted PRIVATE tcgen05_shim)
target_link_libraries(latens_static PRIVATE tcgen05_kernels PUBLIC tcgen05_shim)
target_compile_definitions(latens_static PUBLIC LATENS_HAS_SM100)
