#pragma once

#include "wrapq/core/group_fit.h"

namespace wrapq {

/// A damped Hessian in the order of rounding, as feedback' diag(pivots)^2 feedback. The feedback is lower
/// triangular with a unit diagonal, and its entry [k, j] is how much of column j's error goes to column k.
struct Factorization {
  /// The feedback's rows from `first` to `end`, and its columns from `from` to `end`.
  Tensor feedback(int64_t first, int64_t end, int64_t from) const;
  bool has_low_rank() const { return senders.defined(); }

  Tensor order;
  Tensor pivots;
  /// Cholesky's factor of the reversed matrix. Reversed again, it is the upper factor that sweeps need.
  Tensor reversed_factor;
  /// In its place where there are few rows: below its diagonal the feedback is receivers senders'. Each is
  /// [in, rows].
  Tensor receivers;
  Tensor senders;
  /// What takes the float weight to the best unrounded one, [in, out], in that order. May be undefined.
  Tensor shift;
};

/// `name` is the layer that an error names.
Factorization factorize(const Tensor& hessian, const std::string& name);
/// The columns of a group stay together.
Factorization factorize(const Moments& moments, int64_t group_size, bool writes_residual,
                        const std::string& name);

/// The rounding errors of the columns so far, and what they add to the next ones.
class CarriedErrors {
 public:
  CarriedErrors(const Factorization& factors, int64_t outputs);

  /// `wanted`, [columns, out], stands for the next columns. Returns it with their share of the errors.
  Tensor added_to(const Tensor& wanted) const;
  /// Moves past the next columns.
  void append(const Tensor& errors);

 private:
  const Factorization& factors_;
  /// One row for each column, or under a low rank their product with the senders.
  Tensor errors_;
  int64_t done_ = 0;
};

}  // namespace wrapq
