#pragma once

#include <functional>

#include "onnx/trace/call.h"

namespace wrapq::exporting {

/// Builds a marked float graph from the ops that one call of a model runs on this thread.
class Tracer {
 public:
  /// `float_type` is the type that the model computes in.
  Tracer(Shapes shapes, at::ScalarType float_type) : shapes_(shapes), float_type_(float_type) {}
  Tracer(const Tracer&) = delete;
  Tracer& operator=(const Tracer&) = delete;

  /// Declares an input, and returns the copy of `sample` to call the model with.
  Tensor input(const Name& name, const Tensor& sample, const std::vector<Dim>& dims);
  /// Runs `forward` and translates its ops. The tensors that it computes have the right shapes only.
  void record(const std::function<void()>& forward);
  void output(const Name& name, const Tensor& tensor, const std::vector<Dim>& dims);

  Graph& graph() { return graph_; }

 private:
  class Recording;

  Shapes shapes_;
  at::ScalarType float_type_;
  Graph graph_;
  Values values_{graph_};
};

}  // namespace wrapq::exporting
