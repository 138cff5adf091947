#pragma once

#include <mutex>

#include "onnx/file/parts.h"
#include "onnx/file/taps.h"

namespace wrapq::exporting {

/// Runs a file's graph in its two forms, and opens each anew only when it has changed.
class Sessions {
 public:
  Sessions(const Graph& source, std::shared_ptr<Runtime> runtime)
      : source_(source), runtime_(std::move(runtime)) {}

  /// The float graph's outputs. Each activation then goes through the sites that watch it, as steps have left
  /// it. `parts` is null for a model that is not prepared.
  std::vector<Tensor> run_float(const Parts* parts, const TensorMap& feeds, const std::vector<Name>& outputs);
  /// The outputs of the graph that export would write.
  std::vector<Tensor> run_rounded(const Parts& parts, const Recipe& recipe, const TensorMap& feeds,
                                  const std::vector<Name>& outputs);

 private:
  struct Tapped {
    std::map<Name, DataType> wanted;
    std::map<Name, Outlet> outlets;
    std::shared_ptr<Runtime::Session> session;
  };
  std::shared_ptr<const Tapped> tapped(const Parts* parts, const std::vector<const Place*>& watching);

  const Graph& source_;
  std::shared_ptr<Runtime> runtime_;
  std::mutex opening_;
  std::shared_ptr<const Tapped> tapped_;
  std::shared_ptr<Runtime::Session> rounded_;
  std::vector<int64_t> rounded_revisions_;
};

}  // namespace wrapq::exporting
