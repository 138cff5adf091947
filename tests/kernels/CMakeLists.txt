find_package(GTest CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(wrapq_kernel_tests ${sources})
target_link_libraries(wrapq_kernel_tests PRIVATE wrapq_format wrapq_kernels GTest::gtest_main)
add_test(NAME wrapq_kernel_tests COMMAND wrapq_kernel_tests)
