# Defines wrapq_onnx_proto: ONNX's messages for Protobuf's lite runtime, from WRAPQ_ONNX_DIR or else the onnx wheel.

set(WRAPQ_ONNX_DIR "" CACHE PATH "A folder that holds onnx-ml.proto")
if(NOT WRAPQ_ONNX_DIR)
  wrapq_find_python_package(onnx WRAPQ_ONNX_DIR)
endif()
find_package(Protobuf REQUIRED)

set(generated ${PROJECT_BINARY_DIR}/onnx-proto)
file(MAKE_DIRECTORY ${generated}/onnx)
# LibTorch's include folder holds another version's google/protobuf, and is searched before the system's.
file(CREATE_LINK ${Protobuf_INCLUDE_DIR}/google ${generated}/google SYMBOLIC)
# A copy, so that reinstalling the same wheel rebuilds nothing.
configure_file(${WRAPQ_ONNX_DIR}/onnx-ml.proto ${generated}/onnx/onnx-ml.proto COPYONLY)
add_custom_command(
  OUTPUT ${generated}/onnx/onnx-ml.pb.cc ${generated}/onnx/onnx-ml.pb.h
  COMMAND protobuf::protoc --proto_path=${generated} --cpp_out=lite:${generated} onnx/onnx-ml.proto
  DEPENDS ${generated}/onnx/onnx-ml.proto
  COMMENT "Generating ONNX's messages")

add_library(wrapq_onnx_proto STATIC ${generated}/onnx/onnx-ml.pb.cc)
target_include_directories(wrapq_onnx_proto SYSTEM PUBLIC ${generated})
target_link_libraries(wrapq_onnx_proto PUBLIC protobuf::libprotobuf-lite)
