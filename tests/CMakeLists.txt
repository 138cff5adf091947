# One executable, since each would pay again for LibTorch's headers and start-up. The kernels' tests need no
# LibTorch, and are built by src/kernels.
find_package(GTest CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */*_test.cpp)
list(FILTER sources EXCLUDE REGEX "^kernels/")
if(NOT WRAPQ_ONNX)
  list(FILTER sources EXCLUDE REGEX "^onnx/")
endif()

add_executable(wrapq_tests ${sources})
target_include_directories(wrapq_tests PRIVATE .)
target_link_libraries(wrapq_tests PRIVATE wrapq GTest::gmock_main nlohmann_json::nlohmann_json)
target_compile_options(wrapq_tests PRIVATE -O0)
target_precompile_headers(wrapq_tests PRIVATE <gmock/gmock.h> <torch/torch.h>)
add_test(NAME wrapq_tests COMMAND wrapq_tests)
