# The C++ package: libwrapq, its headers, and what find_package(wrapq) reads.
include(CMakePackageConfigHelpers)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/wrapq)
set_target_properties(wrapq PROPERTIES INSTALL_RPATH ${WRAPQ_TORCH_DIR}/lib)
install(TARGETS wrapq EXPORT wrapq-targets)
install(DIRECTORY include/wrapq TYPE INCLUDE)
install(EXPORT wrapq-targets NAMESPACE wrapq:: DESTINATION ${package_folder})
configure_package_config_file(cmake/wrapq-config.cmake.in wrapq-config.cmake INSTALL_DESTINATION ${package_folder})
write_basic_package_version_file(wrapq-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/LibTorch.cmake ${PROJECT_BINARY_DIR}/wrapq-config.cmake
  ${PROJECT_BINARY_DIR}/wrapq-config-version.cmake DESTINATION ${package_folder})
