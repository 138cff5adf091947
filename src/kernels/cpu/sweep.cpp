#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "kernels/cpu/isa.h"
#include "kernels/cpu/kernels.h"

namespace wrapq::kernels::cpu {
namespace {

struct alignas(64) Lanes {
  float& operator[](int64_t lane) { return values[lane]; }
  float operator[](int64_t lane) const { return values[lane]; }
  std::array<float, kSweepLanes> values;
};

Lanes load_lanes(const float* source, int64_t count, float padding) {
  Lanes lanes{};
  std::fill(std::copy_n(source, count, lanes.values.begin()), lanes.values.end(), padding);
  return lanes;
}

/// Some outputs' share of a block, a `Lanes` for each column.
struct SweepTile {
  explicit SweepTile(int64_t columns) : start(columns), wanted(columns), errors(columns), values(columns) {}

  std::vector<Lanes> start, wanted, errors, values;
  Lanes zero_points{};
};

/// The sums stay in registers only if they are named vectors: an array of them would go through memory.
template <int kBytes>
Lanes add_shares(const Lanes& start, const float* shares, const Lanes* errors, int64_t count) {
  using Vector [[gnu::vector_size(kBytes), gnu::may_alias]] = float;
  Lanes sum = start;
  Vector* sums = reinterpret_cast<Vector*>(&sum);  // NOLINT(modernize-use-auto): g++ would deduce float
  for (size_t first = 0; first < sizeof(Lanes) / kBytes; first += 4) {
    Vector a = sums[first];
    Vector b = sums[first + 1];
    Vector c = sums[first + 2];
    Vector d = sums[first + 3];
    for (int64_t j = 0; j < count; ++j) {
      const Vector* error = reinterpret_cast<const Vector*>(errors + j) + first;
      a += shares[j] * error[0];
      b += shares[j] * error[1];
      c += shares[j] * error[2];
      d += shares[j] * error[3];
    }
    sums[first] = a;
    sums[first + 1] = b;
    sums[first + 2] = c;
    sums[first + 3] = d;
  }
  return sum;
}

/// Fills the tile's values, and returns each output's cost.
template <class Round>
Lanes sweep_tile(const Sweep& job, SweepTile& tile, const Lanes& scales, Round round) {
  const Isa isa = active_isa();
  Lanes cost{};
  for (int64_t k = 0; k < job.columns; ++k) {
    const float* shares = job.feedback + k * job.columns;
    const Lanes x = isa == Isa::avx512 ? add_shares<64>(tile.start[k], shares, tile.errors.data(), k)
                    : isa == Isa::avx2 ? add_shares<32>(tile.start[k], shares, tile.errors.data(), k)
                                       : add_shares<16>(tile.start[k], shares, tile.errors.data(), k);
    Lanes value;
    for (int64_t lane = 0; lane < kSweepLanes; ++lane)
      value[lane] = round(x[lane], scales[lane], tile.zero_points[lane]);
    const float price = job.costs[k];
    Lanes error = tile.wanted[k];
    for (int64_t lane = 0; lane < kSweepLanes; ++lane) {
      cost[lane] += price * (x[lane] - value[lane]) * (x[lane] - value[lane]);
      error[lane] -= value[lane];
    }
    tile.values[k] = value;
    tile.errors[k] = error;
  }
  return cost;
}

}  // namespace

void sweep(const Sweep& job, int64_t begin, int64_t end) {
  SweepTile tile(job.columns);
  const auto run = [&](const Lanes& scales) {
    Lanes cost{};
    with_grid(job.format, [&]<class Grid>(Grid grid) {
      cost = vectorized(
          [&] { return sweep_tile(job, tile, scales, Arithmetic<Operation::fake_quantize, Grid>{grid}); });
    });
    return cost;
  };
  for (int64_t first = begin; first < end; first += kSweepLanes) {
    const int64_t count = std::min(kSweepLanes, end - first);
    for (int64_t k = 0; k < job.columns; ++k) {
      tile.start[k] = load_lanes(job.start + k * job.outputs + first, count, 0);
      tile.wanted[k] = load_lanes(job.wanted + k * job.outputs + first, count, 0);
    }
    tile.zero_points = load_lanes(job.zero_points + first, count, 0);
    Lanes best = load_lanes(job.scales + first, count, 1);
    Lanes least{};
    least.values.fill(INFINITY);
    for (int64_t candidate = 0; job.candidates > 1 && candidate < job.candidates; ++candidate) {
      const Lanes scales = load_lanes(job.scales + candidate * job.outputs + first, count, 1);
      const Lanes cost = run(scales);
      for (int64_t lane = 0; lane < count; ++lane) {
        if (!(cost[lane] < least[lane])) continue;
        least[lane] = cost[lane];
        best[lane] = scales[lane];
      }
    }
    run(best);
    std::copy_n(best.values.begin(), count, job.chosen + first);
    for (int64_t k = 0; k < job.columns; ++k)
      std::copy_n(tile.values[k].values.begin(), count, job.values + k * job.outputs + first);
  }
}

}  // namespace wrapq::kernels::cpu
