# Tells src/ops/dispatch/info.cpp, and no other file, what is being built.

set(commit unknown)
if(EXISTS "${PROJECT_SOURCE_DIR}/.git")
  execute_process(COMMAND git rev-parse --short HEAD WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
                  OUTPUT_VARIABLE commit OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
if(EXISTS "${PROJECT_SOURCE_DIR}/.git/logs/HEAD")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS .git/logs/HEAD)
endif()

list(JOIN architectures "," architecture_list)
set_property(SOURCE src/ops/dispatch/info.cpp PROPERTY COMPILE_DEFINITIONS
             LATENS_VERSION="${PROJECT_VERSION}" LATENS_COMMIT="${commit}" LATENS_ARCHITECTURES=${architecture_list})
