if(NOT WRAPQ_ONNX)
  message(FATAL_ERROR "The examples export their models, so WRAPQ_EXAMPLES needs WRAPQ_ONNX")
endif()

foreach(example decoder_layer text_model)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE wrapq::wrapq)
endforeach()
