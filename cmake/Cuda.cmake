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
  enable_language(CUDA)
  # Debian 12's CMake does not know this flag.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  find_package(CUDAToolkit REQUIRED)
endif()
