# The installed library. It holds the CUDA runtime, so its users need no toolkit.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(latens SHARED $<TARGET_OBJECTS:latens_static>)
add_library(latens::latens ALIAS latens)
target_link_libraries(latens PRIVATE latens_static)
target_compile_features(latens INTERFACE cxx_std_20)
target_include_directories(latens INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                            $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
set_target_properties(latens PROPERTIES LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION}
                                        SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/latens)
write_basic_package_version_file(latensConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS latens EXPORT latens)
install(DIRECTORY include/latens TYPE INCLUDE)
install(EXPORT latens NAMESPACE latens:: FILE latensConfig.cmake DESTINATION ${package_dir})
install(FILES ${PROJECT_BINARY_DIR}/latensConfigVersion.cmake DESTINATION ${package_dir})
