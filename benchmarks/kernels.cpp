// The CPU kernels on one thread, on data that fits in cache, for each instruction set.
#include "kernels/cpu/kernels.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#include "kernels/cpu/isa.h"
#include "kernels/statistics.h"

namespace wrapq::kernels {
namespace {

constexpr int64_t kRows = 64;
constexpr int64_t kColumns = 1024;
constexpr int64_t kSize = kRows * kColumns;

constexpr Layout kWhole{1, kSize, 1, kSize};
constexpr Layout kByRow{kRows, kColumns, kRows, kColumns};
constexpr Layout kByColumn{kRows, kColumns, 1, 1};
constexpr Layout in_groups(int64_t size) { return {kRows, kColumns, kRows, size}; }

/// Aligned as LibTorch aligns its tensors.
template <class T>
struct alignas(64) Buffer : std::array<T, kSize> {};

Buffer<float> normal, rectified, scales, typed, output;
Buffer<int32_t> lows, highs;
Buffer<int64_t> counts;
Buffer<uint8_t> bytes;
static_assert(kSize >= kBins);

void fill_buffers() {
  std::mt19937 random(0);
  std::ranges::generate(normal, [&] { return std::normal_distribution<float>()(random); });
  std::ranges::transform(normal, rectified.begin(), [](float value) { return std::max(value, 0.0F); });
  scales.fill(0.03F);
}

/// `prepare` runs before the clock starts.
void add(
    const std::string& name, const std::function<void()>& work,
    const std::function<void()>& prepare = [] {}) {
  for (const cpu::Isa isa : cpu::kIsas) {
    if (!is_supported(isa)) continue;
    const std::string title = name + "/" + std::string(name_of(isa));
    benchmark::RegisterBenchmark(title.c_str(), [=](benchmark::State& state) {
      force_isa(isa);
      prepare();
      for ([[maybe_unused]] auto iteration : state) {
        work();
        benchmark::ClobberMemory();
      }
      using benchmark::Counter;
      state.counters["per_element"] = Counter(kSize, Counter::kIsIterationInvariantRate | Counter::kInvert);
    })->MinTime(0.1);
  }
}

void add_rounding(const std::string& name, Operation operation, const char* format, const Layout& layout,
                  Type from = Type::float32, Type to = Type::float32) {
  const auto job = [&](Operation step, Source input, Destination result) {
    return Rounding{step, Format::named(format), layout, input, result, scales.data(), nullptr};
  };
  const Operation to_input =
      operation == Operation::dequantize ? Operation::quantize : Operation::fake_quantize;
  const Rounding make_input = job(to_input, {normal.data(), Type::float32}, {typed.data(), from});
  const Rounding timed = job(operation, {typed.data(), from}, {output.data(), to});
  add(name, [=] { cpu::round(timed, 0, kSize); }, [=] { cpu::round(make_input, 0, kSize); });
}

void add_min_max(const std::string& name, const Layout& layout) {
  add("min_max/" + name, [=] {
    const Bounds bounds{lows.data(), highs.data(), layout.slices()};
    cpu::clear(bounds);
    cpu::widen(bounds, {normal.data(), Type::float32}, layout, 0, kSize);
    cpu::finish(bounds, Type::float32);
  });
}

void add_all() {
  constexpr Operation kFake = Operation::fake_quantize;
  add("memcpy", [] { std::memcpy(output.data(), normal.data(), sizeof normal); });
  for (const char* format : {"int8", "fp8_e4m3", "nf4"}) {
    add_rounding("fake_quantize/" + std::string(format), kFake, format, kWhole);
  }
  add_rounding("fake_quantize/int8/float16", kFake, "int8", kWhole, Type::float16, Type::float16);
  add_rounding("fake_quantize/int8/bfloat16", kFake, "int8", kWhole, Type::bfloat16, Type::bfloat16);
  add_rounding("fake_quantize/int8/rows", kFake, "int8", kByRow);
  add_rounding("fake_quantize/int8/columns", kFake, "int8", kByColumn);
  for (const int size : {16, 32, 128}) {
    add_rounding("fake_quantize/int4/groups_of_" + std::to_string(size), kFake, "int4", in_groups(size));
  }
  add_rounding("quantize/int8", Operation::quantize, "int8", kWhole, Type::float32, Type::int8);
  add_rounding("quantize/fp8_e4m3", Operation::quantize, "fp8", kWhole, Type::float32, Type::uint8);
  add_rounding("dequantize/int4/groups_of_64", Operation::dequantize, "int4", in_groups(64), Type::int8);
  add_rounding("dequantize/fp8_e4m3", Operation::dequantize, "fp8", kWhole, Type::uint8);
  add_rounding("dequantize/nf4/groups_of_64", Operation::dequantize, "nf4", in_groups(64), Type::uint8);
  add_min_max("tensor", kWhole);
  add_min_max("rows", kByRow);
  add_min_max("columns", kByColumn);
  add_min_max("groups_of_32", in_groups(32));
  add("histogram/normal", [] { cpu::histogram({normal.data(), Type::float32}, counts.data(), 0, kSize); });
  add("histogram/relu", [] { cpu::histogram({rectified.data(), Type::float32}, counts.data(), 0, kSize); });
  auto* other_bytes = reinterpret_cast<uint8_t*>(output.data());
  add("pack/4", [=] { cpu::pack(bytes.data(), other_bytes, 4, 0, kSize); });
  add("unpack/4", [=] { cpu::unpack(bytes.data(), other_bytes, 4, true, 0, kSize); });
}

}  // namespace
}  // namespace wrapq::kernels

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  wrapq::kernels::fill_buffers();
  wrapq::kernels::add_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
