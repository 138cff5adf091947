# The extension wrapq._C. It uses the pybind11 in torch's headers, so that libtorch_python's casters fit.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
if(NOT WRAPQ_ONNX)
  message(STATUS "Without WRAPQ_ONNX, the Python package cannot export")
endif()

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
Python_add_library(wrapq_python MODULE WITH_SOABI ${sources})
set_target_properties(wrapq_python PROPERTIES OUTPUT_NAME _C)
target_link_libraries(wrapq_python PRIVATE wrapq ${WRAPQ_TORCH_DIR}/lib/libtorch_python.so)
target_compile_definitions(wrapq_python PRIVATE WRAPQ_VERSION="${PROJECT_VERSION}")
# Bindings do no work of their own, and optimizing their templates would double the build.
target_compile_options(wrapq_python PRIVATE -O0)
# But a kernel on a small tensor takes less time than an unoptimized binding.
set_source_files_properties(bindings/quantizers.cpp PROPERTIES COMPILE_OPTIONS -O1 SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(wrapq_python PRIVATE
  <torch/csrc/utils/pybind.h> <torch/nn/module.h> <torch/nn/pimpl.h> <pybind11/functional.h>
  <pybind11/operators.h> <pybind11/stl/filesystem.h> <pybind11/typing.h>)

if(SKBUILD)
  # LibTorch needs no search path: the package imports torch first.
  set_target_properties(wrapq_python wrapq PROPERTIES INSTALL_RPATH "$ORIGIN")
  install(TARGETS wrapq_python wrapq LIBRARY DESTINATION wrapq)
else()
  # Beside the sources, where an editable install finds it.
  set_target_properties(wrapq_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/wrapq)
endif()
