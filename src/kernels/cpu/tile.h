// The loops see only float32. Other types pass through a tile that stays in the first-level cache, so a
// loop is compiled once and not once for each type.
#pragma once

#include <array>

#include "kernels/jobs.h"

namespace wrapq::kernels::cpu {

inline constexpr int64_t kTileSize = 1024;

class Tile {
 public:
  /// `count` elements from `start` on, in place if they are float32.
  const float* load(Source source, int64_t start, int64_t count);

  /// Where to put the elements from `start` on, before calling `store`.
  float* room_for(Destination destination, int64_t start) {
    return destination.type == Type::float32 ? static_cast<float*>(destination.data) + start : values_.data();
  }

  void store(Destination destination, int64_t start, int64_t count) const;

 private:
  alignas(64) std::array<float, kTileSize> values_;
};

/// Cuts consecutive tiles into the runs that a vector loop can take.
class Runs {
 public:
  Runs(const Layout& layout, int64_t begin)
      : cursor_(layout, begin),
        slices_(layout.slices()),
        slice_(cursor_.slice()),
        grouped_(layout.group > 1) {}

  /// Passes the next `count` elements as (offset, length, slice): to `shared` where all are in that slice,
  /// or to `separate` where each is in the slice after its neighbour's.
  template <class Shared, class Separate>
  void take(int64_t count, Shared shared, Separate separate) {
    for (int64_t offset = 0; grouped_ && offset < count;) {
      const int64_t length = at_most(cursor_.run(), count - offset);
      shared(offset, length, cursor_.slice());
      cursor_.advance(length);
      offset += length;
    }
    for (int64_t offset = 0; !grouped_ && offset < count;) {
      const int64_t length = at_most(slices_ - slice_, count - offset);
      separate(offset, length, slice_);
      slice_ = slice_ + length == slices_ ? 0 : slice_ + length;
      offset += length;
    }
  }

 private:
  Cursor cursor_;
  int64_t slices_;
  int64_t slice_;
  bool grouped_;
};

}  // namespace wrapq::kernels::cpu
