set(root ${CMAKE_CURRENT_SOURCE_DIR}/../..)

# Format is public. libwrapq hides whatever comes from an archive, so it links this object directly.
add_library(wrapq_format OBJECT format.cpp)
target_include_directories(wrapq_format PUBLIC ${root}/include ${root}/src)

file(GLOB cpu_sources CONFIGURE_DEPENDS cpu/*.cpp)
add_library(wrapq_kernels STATIC ${cpu_sources})
target_link_libraries(wrapq_kernels PUBLIC wrapq_format)
# Selects vectorize only if they may not trap, and a fused multiply-add would round differently from ONNX.
target_compile_options(wrapq_kernels PRIVATE
  "$<$<COMPILE_LANGUAGE:CXX>:-O3;-fno-trapping-math;-ffp-contract=off>")
