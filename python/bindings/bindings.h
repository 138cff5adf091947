#pragma once

#include <c10/util/Exception.h>
#include <pybind11/functional.h>
#include <pybind11/operators.h>
#include <pybind11/stl/filesystem.h>
#include <pybind11/typing.h>
#include <torch/csrc/utils/pybind.h>

#include <exception>
#include <optional>
#include <string>
#include <vector>

#include "wrapq/core/interruption.h"
#include "wrapq/core/model.h"

namespace wrapq::python {

using pybind11::literals::operator""_a;

void bind_recipes(py::module_& module);
void bind_quantizers(py::module_& module);
void bind_wrappers(py::module_& module);
void bind_models(py::module_& module);
void bind_steps(py::module_& module);
void bind_onnx(py::module_& module);
void bind_modules(py::module_& module);

using MaybeProgress = std::optional<Progress>;

inline void check_signals() {
  if (const py::gil_scoped_acquire gil; PyErr_CheckSignals() != 0) throw py::error_already_set();
}

/// Reports to `progress`, and lets Ctrl-C stop the work whether or not there is one.
inline Progress interruptible(const MaybeProgress& progress) {
  return [progress](const std::string& stage, int64_t done, int64_t total) {
    check_signals();
    if (progress) (*progress)(stage, done, total);
  };
}

/// None stands for an undefined tensor.
using MaybeTensor = std::optional<Tensor>;
inline Tensor or_undefined(const MaybeTensor& tensor) { return tensor.value_or(Tensor()); }
inline MaybeTensor or_none(const Tensor& tensor) {
  return tensor.defined() ? MaybeTensor(tensor) : std::nullopt;
}

/// Collects this thread's warnings, and gives them to Python at the end, when it is safe to throw.
class WarningRelay {
 public:
  WarningRelay() = default;
  WarningRelay(const WarningRelay&) = delete;
  WarningRelay& operator=(const WarningRelay&) = delete;
  ~WarningRelay() noexcept(false) {  // NOLINT(bugprone-exception-escape)
    if (std::uncaught_exceptions() > exceptions_) return;
    for (const auto& message : handler_.messages) {
      // Level 2 is the caller of the package's function.
      if (PyErr_WarnEx(PyExc_UserWarning, message.c_str(), 2) < 0) throw py::error_already_set();
    }
  }

 private:
  struct Handler : c10::WarningHandler {
    void process(const c10::Warning& warning) override { messages.push_back(warning.msg()); }
    std::vector<std::string> messages;
  };
  Handler handler_;
  c10::WarningUtils::WarningHandlerGuard guard_{&handler_};
  int exceptions_ = std::uncaught_exceptions();
};

struct SignalScope : InterruptionScope {
  SignalScope() : InterruptionScope(check_signals) {}
};

/// For every call that does real work: it runs without the GIL, Ctrl-C stops it, and its warnings reach
/// Python.
using Work = py::call_guard<WarningRelay, SignalScope, py::gil_scoped_release>;

/// An enum that Python sees as a plain string.
template <class Enum, std::string (*name_of)(Enum), Enum (*named)(std::string_view)>
struct NamedEnumCaster {
  PYBIND11_TYPE_CASTER(Enum, py::detail::const_name("str"));

  bool load(py::handle source, bool /*convert*/) {
    if (!py::isinstance<py::str>(source)) return false;
    value = named(source.cast<std::string>());
    return true;
  }
  static py::handle cast(Enum source, py::return_value_policy /*policy*/, py::handle /*parent*/) {
    return py::str(name_of(source)).release();
  }
};

}  // namespace wrapq::python

template <>
struct pybind11::detail::type_caster<wrapq::Granularity>
    : wrapq::python::NamedEnumCaster<wrapq::Granularity, wrapq::granularity_name, wrapq::granularity_named> {
};

template <>
struct pybind11::detail::type_caster<wrapq::Placement>
    : wrapq::python::NamedEnumCaster<wrapq::Placement, wrapq::placement_name, wrapq::placement_named> {};
