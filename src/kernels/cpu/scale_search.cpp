#include "kernels/cpu/scale_search.h"

#include <algorithm>
#include <array>
#include <vector>

#include "kernels/cpu/isa.h"
#include "kernels/grids.h"

namespace wrapq::kernels::cpu {
namespace {

/// Each lane is a group, so that no sum runs across lanes.
constexpr int64_t kBlocksAtOnce = 16;
using PerBlock = std::array<float, kBlocksAtOnce>;

/// Of the scale that just covers a group. Each is then refined by least squares, so a few are enough.
constexpr std::array kShrinks{1.06F, 1.0F, 0.94F, 0.88F, 0.82F};

template <class Grid>
PerBlock best_scales(Grid grid, const std::vector<PerBlock>& elements, const ScaleSearch& job, float lowest,
                     float highest) {
  PerBlock low{};
  PerBlock high{};
  for (const PerBlock& x : elements) {
    for (int64_t i = 0; i < kBlocksAtOnce; ++i) {
      low[i] = at_most(x[i], low[i]);
      high[i] = at_least(x[i], high[i]);
    }
  }
  PerBlock best{};
  PerBlock best_fit{};
  for (const float sign : {1.0F, -1.0F}) {
    if (sign < 0 && !job.may_be_negative) break;
    for (const float shrink : kShrinks) {
      PerBlock inverse{};
      PerBlock products{};
      PerBlock squares{};
      for (int64_t i = 0; i < kBlocksAtOnce; ++i) {
        const float covering = sign > 0 ? at_least(high[i] / highest, low[i] / lowest)
                                        : at_least(-low[i] / highest, -high[i] / lowest);
        inverse[i] = sign / at_least(covering * shrink, 1e-30F);
      }
      for (const PerBlock& x : elements) {
        for (int64_t i = 0; i < kBlocksAtOnce; ++i) {
          const float level = grid.round(x[i] * inverse[i], 0);
          products[i] += level * x[i];
          squares[i] += level * level;
        }
      }
      for (int64_t i = 0; i < kBlocksAtOnce; ++i) {
        const float scale = products[i] / at_least(squares[i], 1e-30F);
        // The energy that these levels explain. The error is what remains.
        const float fit = scale * products[i];
        best[i] = fit > best_fit[i] ? scale : best[i];
        best_fit[i] = at_least(fit, best_fit[i]);
      }
    }
  }
  return best;
}

}  // namespace

void search_scales(const ScaleSearch& job, int64_t first_row, int64_t end_row) {
  const int64_t groups = (job.columns + job.group - 1) / job.group;
  const float lowest = job.format.lowest();
  const float highest = job.format.highest();
  std::vector<PerBlock> elements(std::min(job.group, job.columns));
  with_grid(job.format, [&](auto grid) {
    for (int64_t first = first_row * groups; first < end_row * groups; first += kBlocksAtOnce) {
      const int64_t lanes = std::min(kBlocksAtOnce, end_row * groups - first);
      for (int64_t lane = 0; lane < lanes; ++lane) {
        const int64_t column = (first + lane) % groups * job.group;
        const float* values = job.values + (first + lane) / groups * job.columns + column;
        for (int64_t k = 0; k < std::ssize(elements); ++k)
          elements[k][lane] = column + k < job.columns ? values[k] : 0;
      }
      const PerBlock scales = vectorized([&] { return best_scales(grid, elements, job, lowest, highest); });
      std::copy_n(scales.begin(), lanes, job.scales + first);
    }
  });
}

}  // namespace wrapq::kernels::cpu
