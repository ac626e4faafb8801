# Gives latens_static the portable and sm90 kernels as host code. docs/testing.md tells what that can show.

find_package(CUDAToolkit REQUIRED)
set(rewritten ${CMAKE_CURRENT_BINARY_DIR}/rewritten)

# Copies `file` with `pattern` replaced, to where includes look first.
function(rewrite file pattern replacement copy)
  file(READ ${file} text)
  string(REGEX REPLACE "${pattern}" "${replacement}" text "${text}")
  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${file})
  file(WRITE ${rewritten}/next "${text}")
  configure_file(${rewritten}/next ${rewritten}/${name} COPYONLY)  # which keeps an unchanged file's time
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  set(${copy} ${rewritten}/${name} PARENT_SCOPE)
endfunction()

file(GLOB_RECURSE files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/cuda/*.cu ${PROJECT_SOURCE_DIR}/src/cuda/*.cuh)
list(FILTER files EXCLUDE REGEX "/sm100/|/(device|loop).cu$")
foreach(file IN LISTS files)
  file(STRINGS ${file} declarations REGEX "extern __shared__")
  if(file MATCHES "/ptx/")
    rewrite(${file} ".+" "#include <ptx.h>" file)
  elseif(declarations)
    rewrite(${file} "extern __shared__ (__align__[^ ]+ )?([^ ]+) ([a-z]+)\\[\\]"
            "auto* \\3 = emulator::dynamic_shared<\\2>()" file)
  endif()
  if(file MATCHES "\\.cu$")
    list(APPEND kernels ${file})
  endif()
endforeach()
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)

add_library(latens_emulated OBJECT ${kernels} copies.cpp device.cpp scheduler.cpp tensor_cores.cpp)
target_include_directories(latens_emulated BEFORE PRIVATE include ${rewritten}/src)
target_include_directories(latens_emulated SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_options(latens_emulated PRIVATE -include intrinsics.h -O1 -w -march=native -fno-strict-aliasing
                                               -ffp-contract=off)
set_source_files_properties(tensor_cores.cpp PROPERTIES COMPILE_OPTIONS -O3)
target_compile_definitions(latens_static PUBLIC LATENS_HAS_CUDA LATENS_HAS_SM90 LATENS_EMULATOR)
target_link_libraries(latens_static PRIVATE latens_emulated CUDA::cudart_static)
