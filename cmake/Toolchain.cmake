# Compiler settings shared by the whole project and by src/kernels when it is configured alone.
include_guard(GLOBAL)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
elseif(NOT CMAKE_BUILD_TYPE)
  # A parent project's choice is its own, but wrapq is of little use unoptimized.
  add_compile_options(-O1)
endif()
# A rented GPU machine comes with the compiler that its nvcc takes, so `make gpu` lowers this.
set(WRAPQ_LEAST_GCC 16 CACHE STRING "The oldest GCC to accept")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS WRAPQ_LEAST_GCC)
  message(FATAL_ERROR "wrapq needs GCC ${WRAPQ_LEAST_GCC}, and ${CMAKE_CXX_COMPILER} is "
    "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer one.")
endif()
set(CMAKE_CXX_STANDARD 23)
# There are no modules, and a scan for them would preprocess every file twice.
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The hot loops are in src/kernels, which asks for -O3. Elsewhere -O1 is as fast and compiles sooner.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers>")

set(WRAPQ_OPENMP -fopenmp)
if(WRAPQ_FUZZ)
  # Clang's OpenMP is not LibTorch's, so wrapq's own loops run on one thread. Since 18 it mangles some
  # templates otherwise than LibTorch's GCC.
  set(WRAPQ_OPENMP "")
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -fclang-abi-compat=17 -gline-tables-only)
  add_link_options(-fsanitize=address,undefined)
endif()

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without this sloppiness ccache passes over every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CMAKE_COMMAND} -E env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()
