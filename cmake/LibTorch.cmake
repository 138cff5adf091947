# Defines wrapq_libtorch, from WRAPQ_TORCH_DIR or else the torch wheel of Python_EXECUTABLE.
# find_package(Torch) is no use here: with a CUDA wheel it demands a matching toolkit and NCCL.

function(wrapq_find_python_package name result)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c
            "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE RESULT_VARIABLE failed ERROR_QUIET)
  if(failed)
    message(FATAL_ERROR "${Python_EXECUTABLE} has no ${name}. Run: pip install ${name}")
  endif()
  set(${result} ${folder} PARENT_SCOPE)
endfunction()

set(WRAPQ_TORCH_DIR "" CACHE PATH "A LibTorch folder, with include/ and lib/")
if(NOT WRAPQ_TORCH_DIR)
  wrapq_find_python_package(torch WRAPQ_TORCH_DIR)
endif()

file(STRINGS ${WRAPQ_TORCH_DIR}/include/torch/headeronly/version.h WRAPQ_TORCH_VERSION
  REGEX "^#define TORCH_VERSION_(MAJOR|MINOR) ")
list(TRANSFORM WRAPQ_TORCH_VERSION REPLACE "[^0-9]" "")
list(JOIN WRAPQ_TORCH_VERSION . WRAPQ_TORCH_VERSION)

add_library(wrapq_libtorch INTERFACE IMPORTED GLOBAL)
target_include_directories(wrapq_libtorch INTERFACE
  ${WRAPQ_TORCH_DIR}/include ${WRAPQ_TORCH_DIR}/include/torch/csrc/api/include)
# RecordFunction's layout depends on NDEBUG, and LibTorch was built with it.
target_compile_definitions(wrapq_libtorch INTERFACE FMT_HEADER_ONLY NDEBUG)
# libtorch exports nothing that we call, but loading it registers the CUDA backend.
target_link_libraries(wrapq_libtorch INTERFACE
  ${WRAPQ_TORCH_DIR}/lib/libtorch_cpu.so ${WRAPQ_TORCH_DIR}/lib/libc10.so
  "-Wl,--push-state,--no-as-needed,${WRAPQ_TORCH_DIR}/lib/libtorch.so,--pop-state")
