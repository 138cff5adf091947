#pragma once

#include "kernels/bits.h"

namespace wrapq::kernels {

/// Which elements form a slice and so share a scale, for every granularity. The data is a row-major
/// [rows, columns] matrix, and an element's slice is (row % scale_rows) * groups_per_row() + column / group.
///
/// | Granularity                      | rows      | columns | scale_rows | group |
/// | tensor                           | 1         | all     | 1          | all   |
/// | channel of [outer, C, inner]     | outer * C | inner   | C          | inner |
/// | groups of g along [rows, width]  | rows      | width   | rows       | g     |
struct Layout {
  int64_t rows = 1;
  int64_t columns = 1;
  int64_t scale_rows = 1;
  int64_t group = 1;

  WRAPQ_PORTABLE int64_t size() const { return rows * columns; }
  WRAPQ_PORTABLE int64_t groups_per_row() const { return divide_up(columns, group); }
  WRAPQ_PORTABLE int64_t slices() const { return scale_rows * groups_per_row(); }
};

/// What a `Cursor` divides by. A GPU has no integer division, and brings a quicker type of number.
template <class Divisor>
struct Divisors {
  explicit Divisors(const Layout& layout)
      : columns(layout.columns),
        scale_rows(layout.scale_rows),
        group(layout.group),
        groups_per_row(layout.groups_per_row()) {}

  Divisor columns;
  Divisor scale_rows;
  Divisor group;
  int64_t groups_per_row;
};

/// Follows the slices along the elements. Only its constructors divide.
class Cursor {
 public:
  Cursor(const Layout& layout, int64_t position) : Cursor(Divisors<int64_t>(layout), position) {}

  template <class Divisor>
  WRAPQ_PORTABLE Cursor(const Divisors<Divisor>& by, int64_t position)
      : columns_(by.columns),
        group_(by.group),
        slices_(static_cast<int64_t>(by.scale_rows) * by.groups_per_row),
        column_(position % by.columns),
        slice_(position / by.columns % by.scale_rows * by.groups_per_row + column_ / by.group),
        run_(at_most(group_ - column_ % by.group, columns_ - column_)) {}

  WRAPQ_PORTABLE int64_t slice() const { return slice_; }
  /// How many elements from here on are in this slice.
  WRAPQ_PORTABLE int64_t run() const { return run_; }

  /// Moves on by at most `run()`.
  WRAPQ_PORTABLE void advance(int64_t count) {
    column_ += count;
    run_ -= count;
    if (run_ > 0) return;
    if (++slice_ == slices_) slice_ = 0;
    if (column_ == columns_) column_ = 0;
    run_ = at_most(group_, columns_ - column_);
  }

 private:
  int64_t columns_;
  int64_t group_;
  int64_t slices_;
  int64_t column_;
  int64_t slice_;
  int64_t run_;
};

}  // namespace wrapq::kernels
