#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/core/model.h"
#include "wrapq/core/peers.h"

namespace wrapq {

/// What a pass of its own over a tensor costs, in multiply-adds for each element.
inline constexpr double kOperationsInPass = 8;

/// The factor by which a change must lower the error if it adds this fraction to the operations at inference.
/// Twice the operations must buy as much as one more bit would.
inline double price_of(double added_fraction) { return (1 + added_fraction) * (1 + added_fraction); }

/// What is done to a group's input before it is rounded: mix((x - centre) / factor). Any part may be
/// undefined.
struct WRAPQ_API Conditioning {
  Transform transform() const;

  Tensor centre;
  Tensor factor;
  /// An orthogonal matrix, applied to each block of channels.
  Tensor mix;
};

/// Some rows of a group's input, from the model as rounded so far.
struct Rows {
  Tensor input;
  /// Where that differs from the float model: what the float model's group read...
  Tensor float_input;
  /// ...or, for a writer of the residual stream, the output that would restore the float model's stream.
  Tensor wanted_output;
  /// For a writer, the norm of the stream after it, [rows].
  Tensor residual_norm;
  /// Where the layers' sensitivity is known, what an error in each row costs, [rows].
  Tensor cost;
};

/// Calls its argument with each share of the rows.
using RowSource = std::function<void(const std::function<void(const Rows&)>&)>;

/// Of each channel of the plain input.
struct ChannelStatistics {
  Tensor low;
  Tensor high;
  Tensor mean;
  Tensor mean_square;
};

/// Means over the fitted rows, for the conditioned input x and the miss m: the wanted output less the float
/// weight's. Rows far larger than the rest count for less.
struct Moments {
  /// x'x, [in, in].
  Tensor hessian() const { return root.defined() ? root.t().mm(root) : products; }

  /// The Hessian is kept as it is, or, where the rows are few, as a `root` of [rows, in] whose product with
  /// itself it is. One of the two is undefined.
  Tensor products;
  Tensor root;
  /// x'm, [in, out]. Undefined where nothing before the group is rounded, so that m is zero.
  Tensor pull;
  Tensor mean_input;
  Tensor mean_miss;
  double rows = 0;
};

/// One group as steps see it. They fit on some rows, and their errors are measured on others.
/// An error is the output's squared error as a fraction of its energy.
class WRAPQ_API GroupFit {
 public:
  GroupFit(Model& model, const Group& group, RowSource fitted, const Rows& held_out, Peers& peers,
           at::Device device);

  Model& model() const { return model_; }
  const Group& group() const { return group_; }
  const Recipe& recipe() const { return preparation_.recipe; }
  /// Whether any row was fitted and any held out. Steps are not shown a group that has none.
  bool has_rows() const { return statistics_.mean.defined() && held_out_.input.defined(); }
  const ChannelStatistics& statistics() const { return statistics_; }
  /// The float weights of all its layers, [out, in]; conditioned once that is settled.
  const Tensor& weight() const { return weight_; }
  /// The rows of `weight()` that are the layer's, first and end.
  std::pair<int64_t, int64_t> rows_of(const Layer& layer) const;
  /// Records a decision, in place of the same step's earlier one on the same place.
  void note(StepNote note);

  /// The spec of the input, and that of the first quantized weight. Null for what stays in float.
  const Spec* input_spec() const;
  const Spec* weight_spec() const;
  /// The error under plain rounding with this conditioning, judged on some of the outputs.
  double error(const Conditioning& candidate, bool round_weights = true) const;
  /// A conditioning's operations at inference, as a fraction of the group's own.
  double added_work(const Conditioning& candidate) const;
  /// The factor by which it must lower the error to pay for them.
  double price(const Conditioning& candidate) const { return price_of(added_work(candidate)); }
  /// For a writer of the residual stream, its output's energy as a fraction of the stream's. Else 1.
  double share_of_stream() const;
  /// Steps of the phase `conditioning` choose this.
  Conditioning conditioning;
  /// Puts the conditioning into the model. The rest is for the steps that follow.
  void settle();

  const Moments& moments();
  /// The layer's weight as it is rounded now: plainly, unless a step has done better.
  Tensor rounded(Layer& layer);
  /// The error with `values` for the layer's weight, and `offset`, if given, added to its output. It is
  /// measured by the layer's curvature, if that is known.
  double error(const Layer& layer, const Tensor& values, const Tensor& offset = {});
  /// Makes `values`, which lie on the grid of `scaling`, the layer's rounded weight.
  void set_rounded(Layer& layer, const Tensor& values, const Scaling& scaling);

 private:
  void summarize();
  Tensor miss(const Rows& rows, const Tensor& conditioned) const;
  Moments summed_moments() const;
  Moments moments_of_few_rows() const;

  Model& model_;
  Preparation& preparation_;
  const Group& group_;
  RowSource fitted_;
  Peers& peers_;
  Tensor weight_;
  Tensor bias_;
  ChannelStatistics statistics_;
  int64_t fitted_rows_ = 0;
  /// The rows most likely to set the input's range, however it is conditioned.
  Tensor extremes_;
  Rows held_out_;
  Tensor held_out_weights_;
  /// A few rows of the input and of the weight, on which conditionings are tried, and their product.
  struct Probe {
    Tensor input, row_weights, weight, output, residual_norm;
  } probe_;
  Transform settled_;
  std::optional<Moments> moments_;
  struct Judge {
    Tensor input, miss, energy;
  } judge_;
  /// The sums of the last rounded weight that was judged, from which its error under any offset follows.
  struct Judged {
    const Layer* layer = nullptr;
    int64_t version = 0;
    Tensor values, difference_sum;
    double energy = 0;
  } judged_;
  size_t first_note_;
};

}  // namespace wrapq
