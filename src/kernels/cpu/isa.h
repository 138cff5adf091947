// Chooses the instruction set at run time.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace wrapq::kernels::cpu {

enum class Isa : uint8_t { baseline, avx2, avx512 };

inline constexpr std::array kIsas{Isa::baseline, Isa::avx2, Isa::avx512};

std::string_view name_of(Isa isa);
bool is_supported(Isa isa);

/// The one that the environment variable WRAPQ_CPU_ISA names, else the best that this CPU has.
Isa active_isa();

/// For tests and benchmarks. Throws if this CPU lacks `isa`.
void force_isa(Isa isa);

// `flatten` inlines the whole loop, and so compiles it for the target. Compiling a file once per target
// would do that too, but the linker might then keep the AVX-512 copy of an inline function for everyone.
template <class Loop>
[[gnu::flatten]] auto run_on_baseline(Loop loop) {
  return loop();
}

#ifdef __x86_64__
template <class Loop>
[[gnu::flatten, gnu::target("avx2")]] auto run_on_avx2(Loop loop) {
  return loop();
}

template <class Loop>
[[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl")]] auto run_on_avx512(Loop loop) {
  return loop();
}
#endif

/// Runs `loop`, compiled for the active instruction set. It should capture by value.
template <class Loop>
auto vectorized(Loop loop) {
#ifdef __x86_64__
  const Isa isa = active_isa();
  if (isa == Isa::avx512) return run_on_avx512(loop);
  if (isa == Isa::avx2) return run_on_avx2(loop);
#endif
  return run_on_baseline(loop);
}

}  // namespace wrapq::kernels::cpu
