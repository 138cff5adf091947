#include "kernels/cpu/isa.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace wrapq::kernels::cpu {
namespace {

Isa supported_isa_named(std::string_view name) {
  std::string choices;
  for (const Isa isa : kIsas) {
    if (!is_supported(isa)) continue;
    if (name == name_of(isa)) return isa;
    choices += (choices.empty() ? "" : ", ") + std::string(name_of(isa));
  }
  throw std::invalid_argument("WRAPQ_CPU_ISA: this CPU has no instruction set '" + std::string(name) +
                              "'. Unset the variable, or use one of: " + choices + ".");
}

Isa initial_isa() {
  const char* name = std::getenv("WRAPQ_CPU_ISA");
  if (name != nullptr && *name != '\0') return supported_isa_named(name);
  if (is_supported(Isa::avx512)) return Isa::avx512;
  return is_supported(Isa::avx2) ? Isa::avx2 : Isa::baseline;
}

std::atomic<Isa>& chosen_isa() {
  static std::atomic<Isa> isa = initial_isa();
  return isa;
}

}  // namespace

std::string_view name_of(Isa isa) {
  constexpr std::array<std::string_view, kIsas.size()> kNames{"baseline", "avx2", "avx512"};
  return kNames[static_cast<size_t>(isa)];
}

bool is_supported(Isa isa) {
#ifdef __x86_64__
  // Every CPU with AVX2 has F16C too.
  if (isa == Isa::avx2) return __builtin_cpu_supports("avx2");
  if (isa == Isa::avx512) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return isa == Isa::baseline;
}

Isa active_isa() { return chosen_isa().load(std::memory_order_relaxed); }

void force_isa(Isa isa) { chosen_isa() = supported_isa_named(name_of(isa)); }

}  // namespace wrapq::kernels::cpu
