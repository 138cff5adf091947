# One executable, since each would pay again for LibTorch's headers and start-up. The kernels' tests need no
# LibTorch, and are built by src/kernels.
wrapq_require(GTest "libgtest-dev libgmock-dev" CONFIG)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(FILTER sources EXCLUDE REGEX "^kernels/")
if(NOT WRAPQ_ONNX)
  list(FILTER sources EXCLUDE REGEX "^(docs|onnx)/")
endif()

add_executable(wrapq_tests ${sources})
target_include_directories(wrapq_tests PRIVATE .)
target_link_libraries(wrapq_tests PRIVATE wrapq GTest::gmock_main nlohmann_json::nlohmann_json)
target_compile_options(wrapq_tests PRIVATE -O0)
target_precompile_headers(wrapq_tests PRIVATE <gmock/gmock.h> <torch/torch.h>)
add_test(NAME wrapq_tests COMMAND wrapq_tests)

# The docs' C++ examples, as PAGE-NUMBER.inc, which docs/examples_test.cpp includes.
target_include_directories(wrapq_tests PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/examples)
target_compile_definitions(wrapq_tests PRIVATE WRAPQ_STORED="${CMAKE_CURRENT_SOURCE_DIR}/stored")
foreach(page cpp export extending observers targets)
  set(file ${PROJECT_SOURCE_DIR}/docs/${page}.md)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file})
  file(READ ${file} rest)
  set(number 0)
  while(rest MATCHES "```cpp\n([^`]*(`[^`]+)*)```(.*)")
    math(EXPR number "${number} + 1")
    set(rest "${CMAKE_MATCH_3}")
    file(CONFIGURE OUTPUT examples/${page}-${number}.inc CONTENT "${CMAKE_MATCH_1}" @ONLY)
  endwhile()
endforeach()
