# Decides WRAPQ_CUDA, and enables the language. Include it after LibTorch.cmake, if that is used.
include_guard(GLOBAL)

find_program(WRAPQ_NVCC nvcc HINTS ENV CUDA_HOME PATH_SUFFIXES bin)
set(cuda_found OFF)
if(WRAPQ_NVCC AND (NOT TARGET wrapq_libtorch OR EXISTS ${WRAPQ_TORCH_DIR}/lib/libc10_cuda.so))
  set(cuda_found ON)
endif()
option(WRAPQ_CUDA "Build the CUDA kernels, which needs nvcc and a LibTorch with CUDA" ${cuda_found})

if(WRAPQ_CUDA)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX} AND WRAPQ_NVCC)
    set(CMAKE_CUDA_COMPILER ${WRAPQ_NVCC})
  endif()
  # Code for Ampere, and PTX that the driver compiles for anything newer.
  if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80)
  endif()
  # nvcc 13 takes neither GCC 16 nor C++23, so the headers that kernels include stay C++20.
  if(CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16 AND NOT DEFINED ENV{CUDAHOSTCXX})
    find_program(CMAKE_CUDA_HOST_COMPILER NAMES g++-15 g++-14 g++-13 g++-12 REQUIRED)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  enable_language(CUDA)
  # The older compiler's libstdc++ must not be linked in place of the newer one's.
  list(FILTER CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES EXCLUDE REGEX "/gcc/")
  find_package(CUDAToolkit REQUIRED)
endif()
