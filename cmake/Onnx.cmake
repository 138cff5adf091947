# Defines wrapq_onnx_proto, ONNX's messages for Protobuf's lite runtime, and wrapq_onnx_library, its shape
# inference, inliner and version converter. The sources come from WRAPQ_ONNX_DIR, or else the onnx wheel.

set(WRAPQ_ONNX_DIR "" CACHE PATH "The folder 'onnx' of ONNX's sources")
if(NOT WRAPQ_ONNX_DIR)
  wrapq_find_python_package(onnx WRAPQ_ONNX_DIR)
endif()
wrapq_require(Protobuf "libprotobuf-dev protobuf-compiler")
if(NOT TARGET protobuf::protoc)
  message(FATAL_ERROR "wrapq needs protoc. On Debian, run: sudo apt-get install protobuf-compiler")
endif()

set(generated ${PROJECT_BINARY_DIR}/onnx-proto)
file(MAKE_DIRECTORY ${generated}/onnx)
# LibTorch's include folder holds another version's google/protobuf, and is searched before the system's.
file(CREATE_LINK ${Protobuf_INCLUDE_DIR}/google ${generated}/google SYMBOLIC)

# Copies, so that reinstalling the same wheel rebuilds nothing.
file(GLOB_RECURSE onnx_files RELATIVE ${WRAPQ_ONNX_DIR}
  ${WRAPQ_ONNX_DIR}/*.h ${WRAPQ_ONNX_DIR}/*.cc ${WRAPQ_ONNX_DIR}/*.proto)
list(FILTER onnx_files EXCLUDE REGEX "^(backend|fuzz|test)/|cpp2py|[.]pb[.]")
foreach(file IN LISTS onnx_files)
  configure_file(${WRAPQ_ONNX_DIR}/${file} ${generated}/onnx/${file} COPYONLY)
endforeach()
# Nothing that wrapq uses reads ONNX's own version.
block()
  set(ONNX_VERSION_MAJOR 0)
  set(ONNX_VERSION_MINOR 0)
  set(ONNX_VERSION_PATCH 0)
  configure_file(${WRAPQ_ONNX_DIR}/common/version.h.in ${generated}/onnx/common/version.h @ONLY)
endblock()

add_library(wrapq_onnx_proto STATIC)
foreach(name onnx-ml onnx-data onnx-operators-ml)
  add_custom_command(
    OUTPUT ${generated}/onnx/${name}.pb.cc ${generated}/onnx/${name}.pb.h
    COMMAND protobuf::protoc --proto_path=${generated} --cpp_out=lite:${generated} onnx/${name}.proto
    DEPENDS ${generated}/onnx/${name}.proto
    COMMENT "Generating the messages of ${name}")
  target_sources(wrapq_onnx_proto PRIVATE ${generated}/onnx/${name}.pb.cc)
endforeach()
target_include_directories(wrapq_onnx_proto SYSTEM PUBLIC ${generated})
target_compile_definitions(wrapq_onnx_proto PUBLIC ONNX_ML=1 ONNX_NAMESPACE=onnx ONNX_USE_LITE_PROTO=1)
target_link_libraries(wrapq_onnx_proto PUBLIC protobuf::libprotobuf-lite)

list(FILTER onnx_files INCLUDE REGEX "[.]cc$")
list(TRANSFORM onnx_files PREPEND ${generated}/onnx/)
add_library(wrapq_onnx_library STATIC ${onnx_files})
target_link_libraries(wrapq_onnx_library PUBLIC wrapq_onnx_proto)
target_compile_options(wrapq_onnx_library PRIVATE -w)
target_precompile_headers(wrapq_onnx_library PRIVATE <onnx/defs/schema.h>)
set_target_properties(wrapq_onnx_proto wrapq_onnx_library PROPERTIES UNITY_BUILD OFF)
