# The kernels need no LibTorch, so this folder can be configured alone, with its tests and benchmarks.
cmake_minimum_required(VERSION 4.4)
set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  project(wrapq_kernels LANGUAGES CXX)
  option(WRAPQ_TESTS "Build the kernels' tests" ON)
  option(WRAPQ_BENCHMARKS "Build the kernels' benchmarks" ON)
  include(${root}/cmake/Toolchain.cmake)
  include(${root}/cmake/Cuda.cmake)
  enable_testing()
endif()

# Format is public. libwrapq hides whatever comes from an archive, so it links this object directly.
add_library(wrapq_format OBJECT format.cpp)
target_include_directories(wrapq_format PUBLIC ${root}/include ${root}/src)

file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
add_library(wrapq_kernels STATIC ${cpu_sources})
target_link_libraries(wrapq_kernels PUBLIC wrapq_format)
# Selects vectorize only if they may not trap, and a fused multiply-add would round differently from ONNX.
target_compile_options(wrapq_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O3;-fno-trapping-math;-ffp-contract=off>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--expt-relaxed-constexpr>")
# The flattened loops compile several times more slowly in one file.
set_target_properties(wrapq_kernels PROPERTIES UNITY_BUILD OFF)

if(WRAPQ_CUDA)
  file(GLOB cuda_sources CONFIGURE_DEPENDS cuda/*.cu)
  target_sources(wrapq_kernels PRIVATE ${cuda_sources})
  target_compile_definitions(wrapq_kernels PUBLIC WRAPQ_WITH_CUDA)
  target_link_libraries(wrapq_kernels PUBLIC CUDA::cudart_static)
endif()

if(WRAPQ_TESTS)
  add_subdirectory(${root}/tests/kernels tests)
endif()
if(WRAPQ_BENCHMARKS)
  add_subdirectory(${root}/benchmarks benchmarks)
endif()
