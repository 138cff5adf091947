#pragma once

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "wrapq/core/observer.h"

namespace wrapq {

/// A named place where one tensor is rounded. Until it is frozen it only watches.
class WRAPQ_API Quantizer {
 public:
  Quantizer(std::string name, Spec spec);

  /// Observes `x` and returns it, or once frozen rounds it.
  Tensor operator()(const Tensor& x);

  /// Rounds `x` as a frozen quantizer does, even if this one is switched off.
  Tensor round(const Tensor& x) const;

  void observe(const Tensor& x);
  /// Makes the range reach the extremes of `values`, whatever the observer chooses.
  void cover(const Tensor& values);
  /// Throws if anything observed was NaN or +inf. On a GPU this is the only wait for the device.
  void check_finite() const;
  bool has_data() const { return finite_.defined(); }
  /// The observer's range, widened by `cover`.
  Range range() const;
  /// Forgets the data, the scales and the codes.
  void reset();

  /// What it has observed, for `merge` in another process. Empty without data.
  TensorMap state() const;
  void merge(const TensorMap& state);

  /// Chooses the scales, and drops the codes. Until `freeze`, tensors still pass unrounded.
  void set_scaling(Scaling scaling);
  /// Starts to round, with scales from `range()` unless they were set.
  void freeze();
  void freeze(Scaling scaling);
  bool frozen() const { return frozen_; }
  bool observes() const { return enabled && !frozen_ && spec_.is_calibrated(); }
  bool rounds() const { return enabled && frozen_; }

  const std::string& name() const { return name_; }
  const Spec& spec() const { return spec_; }
  /// Replaces the spec, and resets.
  void set_spec(Spec spec);
  const std::shared_ptr<Observer>& observer() const { return observer_; }
  /// Undefined until frozen, and for dynamic specs. Shaped as `Range` is.
  const Tensor& scale() const { return scaling_.scale; }
  const Tensor& zero_point() const { return scaling_.zero_point; }
  const Scaling& scaling() const { return scaling_; }
  /// What it rounds with: `scaling()`, times what training has learned so far.
  Scaling live_scaling() const;

  /// The codes of `x` under the frozen scales.
  Tensor quantize(const Tensor& x) const;

  /// A weight's quantizer keeps its codes, packed, so that it is rounded once.
  void set_codes(const Tensor& codes);
  bool has_codes() const { return packed_.defined(); }
  /// As `quantize_tensor` gives them.
  Tensor codes() const;
  Tensor dequantized(at::ScalarType dtype = at::kFloat) const;
  /// Only some rows of a matrix.
  Tensor dequantized_rows(const Tensor& rows, at::ScalarType dtype) const;
  /// The codes as they are kept: as `pack_codes` gives them, if they have four bits or fewer.
  const Tensor& packed_codes() const { return packed_; }
  void set_packed_codes(Tensor packed, std::vector<int64_t> shape);
  const std::vector<int64_t>& shape() const { return shape_; }
  /// Divides each row of a rounded matrix by an entry of `factor`, through its scales.
  void divide_rows(const Tensor& factor);
  /// Changes whenever the scales or the codes do.
  int64_t revision() const { return revision_; }

  bool enabled = true;
  /// Between `begin_training` and `end_training`. A weight's codes are then out of date.
  bool training = false;
  /// While a scale is learned, the logarithm of its factor. So steps are relative, and it keeps its sign.
  Tensor log_gain;
  /// The names under which its other readers know it.
  std::vector<std::string> aliases;

 private:
  std::string name_;
  Spec spec_;
  std::shared_ptr<Observer> observer_;
  std::mutex observing_;
  Tensor finite_;
  Range covered_;
  bool frozen_ = false;
  Scaling scaling_;
  Tensor packed_;
  std::vector<int64_t> shape_;
  int64_t revision_ = 0;
};

/// Switches quantizers off while it lives.
class WRAPQ_API DisabledScope {
 public:
  explicit DisabledScope(const std::vector<std::shared_ptr<Quantizer>>& quantizers);
  DisabledScope(const DisabledScope&) = delete;
  DisabledScope& operator=(const DisabledScope&) = delete;
  ~DisabledScope();

 private:
  std::vector<std::shared_ptr<Quantizer>> disabled_;
};

}  // namespace wrapq
