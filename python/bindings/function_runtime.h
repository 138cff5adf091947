#pragma once

#include "bindings.h"
#include "wrapq/onnx/runtime.h"

namespace wrapq::python {

using RunFunction = std::function<std::vector<Tensor>(const TensorMap&, const std::vector<std::string>&)>;
using OpenFunction = std::function<RunFunction(const py::bytes&, const TensorMap&, bool)>;
using ProfileFunction = std::function<std::vector<std::tuple<std::string, std::string, double>>(
    const py::bytes&, const TensorMap&, const TensorMap&)>;

/// A runtime written in Python: a function that opens a model, and gives a function that runs it.
class FunctionRuntime : public Runtime {
 public:
  explicit FunctionRuntime(OpenFunction open, ProfileFunction profile = {})
      : open_(std::move(open)), profile_(std::move(profile)) {}

  std::shared_ptr<Session> open(const EncodedModel& model) override {
    const py::gil_scoped_acquire gil;
    return std::make_shared<FunctionSession>(open_(py::bytes(model.bytes), model.files, model.optimize));
  }

  std::vector<KernelTime> profile(const EncodedModel& model, const TensorMap& feeds) override {
    std::vector<KernelTime> times;
    if (!profile_) return times;
    const py::gil_scoped_acquire gil;
    for (const auto& [node, op_type, milliseconds] : profile_(py::bytes(model.bytes), model.files, feeds))
      times.push_back({node, op_type, milliseconds});
    return times;
  }

 private:
  class FunctionSession : public Session {
   public:
    explicit FunctionSession(RunFunction run) : run_(std::move(run)) {}

    std::vector<Tensor> run(const TensorMap& feeds, const std::vector<std::string>& outputs) override {
      return run_(feeds, outputs);
    }

   private:
    RunFunction run_;
  };

  OpenFunction open_;
  ProfileFunction profile_;
};

}  // namespace wrapq::python
