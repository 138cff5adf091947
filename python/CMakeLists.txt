# The extension wrapq._C. It uses the pybind11 in torch's headers, so that libtorch_python's casters fit.
wrapq_require(Python python3-dev 3.10 COMPONENTS Interpreter Development.Module)
if(NOT WRAPQ_ONNX)
  message(STATUS "Without WRAPQ_ONNX, the Python package cannot export")
endif()

# A kernel on a small tensor takes less time than an unoptimized binding. An object library is linked first, so
# its copies of pybind11's inline functions are the ones that all bindings get.
add_library(wrapq_tensor_bindings OBJECT bindings/quantizers.cpp)
target_link_libraries(wrapq_tensor_bindings PUBLIC wrapq Python::Module ${WRAPQ_TORCH_DIR}/lib/libtorch_python.so)
target_compile_options(wrapq_tensor_bindings PRIVATE -O1)

file(GLOB sources CONFIGURE_DEPENDS bindings/*.cpp)
list(FILTER sources EXCLUDE REGEX /quantizers[.]cpp$)
Python_add_library(wrapq_python MODULE WITH_SOABI ${sources})
set_target_properties(wrapq_python PROPERTIES OUTPUT_NAME _C)
target_link_libraries(wrapq_python PRIVATE wrapq_tensor_bindings)
# The others do no work of their own, and optimizing their templates would double the build.
target_compile_options(wrapq_python PRIVATE -O0)
target_precompile_headers(wrapq_python PRIVATE
  <torch/csrc/utils/pybind.h> <torch/nn/module.h> <torch/nn/pimpl.h> <pybind11/functional.h>
  <pybind11/operators.h> <pybind11/stl/filesystem.h> <pybind11/typing.h>)

# The package reads this before it loads the extension, which another torch would not link with.
set(build_record $<TARGET_FILE_DIR:wrapq_python>/_build.json)
file(GENERATE OUTPUT ${build_record} CONTENT "{\"wrapq\": \"${PROJECT_VERSION}\", \"torch\": \"${WRAPQ_TORCH_VERSION}\"}\n")

if(SKBUILD)
  set_target_properties(wrapq_python wrapq PROPERTIES INSTALL_RPATH "$ORIGIN;$ORIGIN/../torch/lib")
  install(TARGETS wrapq_python wrapq LIBRARY DESTINATION wrapq)
  install(FILES ${build_record} DESTINATION wrapq)
else()
  # Beside the sources, where an editable install finds it.
  set_target_properties(wrapq_python PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}/wrapq)
endif()
