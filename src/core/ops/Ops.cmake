# What the files that start threads need beyond the rest of src/core.

# at::parallel_for is inline OpenMP. It must reach LibTorch's own runtime, or there would be two thread pools.
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/launch.cpp ${CMAKE_CURRENT_LIST_DIR}/../scale_search.cpp
  ${CMAKE_CURRENT_LIST_DIR}/../threads.cpp PROPERTIES
  COMPILE_OPTIONS "${WRAPQ_OPENMP}" SKIP_PRECOMPILE_HEADERS ON)
file(GLOB torch_openmp ${WRAPQ_TORCH_DIR}/lib/libgomp*.so*)
target_link_libraries(wrapq PRIVATE "$<IF:$<BOOL:${torch_openmp}>,${torch_openmp},gomp>")

if(WRAPQ_CUDA)
  # For the current stream.
  target_link_libraries(wrapq PRIVATE ${WRAPQ_TORCH_DIR}/lib/libc10_cuda.so)
endif()
