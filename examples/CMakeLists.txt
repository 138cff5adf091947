if(NOT WRAPQ_ONNX)
  message(FATAL_ERROR "The examples export their models, so WRAPQ_EXAMPLES needs WRAPQ_ONNX")
endif()

foreach(example decoder_layer own_module text_model)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE wrapq::wrapq)
endforeach()

set(WRAPQ_ONNXRUNTIME_DIR "" CACHE PATH "Where ONNX Runtime's C++ package is, for the example that needs it")
if(WRAPQ_ONNXRUNTIME_DIR)
  find_path(onnxruntime_headers onnxruntime_cxx_api.h REQUIRED NO_CACHE
    HINTS ${WRAPQ_ONNXRUNTIME_DIR}/include PATH_SUFFIXES onnxruntime onnxruntime/core/session)
  find_library(onnxruntime_library onnxruntime REQUIRED NO_CACHE HINTS ${WRAPQ_ONNXRUNTIME_DIR}/lib)
  add_executable(onnx_file onnx_file.cpp)
  target_include_directories(onnx_file SYSTEM PRIVATE ${onnxruntime_headers})
  target_link_libraries(onnx_file PRIVATE wrapq::wrapq ${onnxruntime_library})
  # The package brings its own, newer C++ library, which is found at run time.
  target_link_options(onnx_file PRIVATE LINKER:--allow-shlib-undefined)
endif()
