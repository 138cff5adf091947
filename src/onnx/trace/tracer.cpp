#include "onnx/trace/tracer.h"

#include <ATen/ops/from_blob.h>
#include <ATen/ops/zeros.h>
#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstdlib>
#include <exception>

#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

bool writes_to(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

bool works_in_place(const c10::FunctionSchema& schema) {
  return !schema.arguments().empty() && writes_to(schema.arguments().front());
}

const Translator& translator_for(const c10::FunctionSchema& schema) {
  static const auto translators = [] {
    auto all = elementwise_translators();
    all.merge(shape_translators());
    all.merge(layer_translators());
    all.merge(attention_translators());
    return all;
  }();
  std::string_view name = schema.name();
  if (name.starts_with("aten::")) name.remove_prefix(std::string_view("aten::").size());
  if (name == "item" || name == "is_nonzero" || name == "_local_scalar_dense" || name == "equal") {
    fail(
        "export_onnx: the model reads a computed value into the host with {}, and a traced graph cannot "
        "branch "
        "on it. Use tensor ops, such as `where`.",
        schema.name());
  }
  if (works_in_place(schema) && name.ends_with('_')) name.remove_suffix(1);
  const auto found = translators.find(name);
  const bool has_out = std::any_of(schema.arguments().begin() + 1, schema.arguments().end(), writes_to);
  if (found == translators.end() || has_out) {
    fail("export_onnx: {}{} has no ONNX translation. Write that part of the forward with other ops.",
         schema.name(), has_out ? " with `out`" : "");
  }
  return found->second;
}

std::vector<Tensor> tensors_in(const std::vector<c10::IValue>& values) {
  std::vector<Tensor> tensors;
  for (const auto& value : values) {
    if (value.isTensor()) tensors.push_back(value.toTensor());
    if (!value.isList()) continue;
    for (const auto& entry : value.toListRef()) {
      if (entry.isTensor()) tensors.push_back(entry.toTensor());
    }
  }
  return tensors;
}

/// Zeros to run a layer on in place of `weight`. Pages from calloc that are only read take no memory.
Tensor stand_in_for(const Tensor& weight, at::ScalarType type) {
  if (!weight.is_cpu()) return at::zeros(weight.sizes(), weight.options().dtype(type));
  void* zeros = std::calloc(weight.numel() + 1, c10::elementSize(type));
  if (zeros == nullptr) throw std::bad_alloc();
  return at::from_blob(zeros, weight.sizes(), [](void* data) { std::free(data); }, at::TensorOptions(type));
}

}  // namespace

/// An op between its start and its end.
struct RunningOp : at::ObserverContext {
  /// Only set for an outermost op that reads a traced tensor.
  std::optional<c10::FunctionSchema> schema;
  std::vector<c10::IValue> arguments;
};

/// While alive, sees this thread's outermost ops and its sites.
class Tracer::Recording : public Tap {
 public:
  explicit Recording(Tracer& tracer) : tracer_(tracer), graph_(tracer.graph_), values_(tracer.values_) {
    if (active_ != nullptr)
      fail("export_onnx: it cannot be called from the forward of a model being exported.");
    active_ = this;
    callback_ = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                               .needsInputs(true)
                                               .needsOutputs(true)
                                               .scopes({at::RecordScope::FUNCTION}));
  }

  ~Recording() override {
    at::removeCallback(callback_);
    active_ = nullptr;
  }

  Tensor visit(const Site& site, const Tensor& x) override {
    rethrow();
    ++depth_;
    const auto resume = c10::make_scope_exit([this] { --depth_; });
    graph_.scope = parent_path(site.name);
    auto result = site.is_constant() ? visit_weight(site, x) : visit_activation(site, x);
    // What follows a module's output belongs to its parent.
    if (site.name.ends_with(".output_quantizer")) graph_.scope = parent_path(graph_.scope);
    return result;
  }

  /// LibTorch swallows what a callback throws, so the first error is kept for this.
  void rethrow() const {
    if (error_) std::rethrow_exception(error_);
  }

 private:
  Tensor visit_weight(const Site& site, const Tensor& weight) {
    const auto stored =
        values_.capture(weight, at::kFloat, site.name.substr(0, site.name.rfind("_quantizer")));
    auto stand_in =
        stand_in_for(weight, site.role == Role::gain ? weight.scalar_type() : tracer_.float_type_);
    values_.bind(stand_in, site.rounds() ? graph_.mark(stored, site) : stored);
    return stand_in;
  }

  Tensor visit_activation(const Site& site, const Tensor& x) {
    if (!site.rounds()) return x;
    auto rounded = x.clone();
    values_.bind(rounded, graph_.mark(values_.name_of(x, x.scalar_type()), site));
    return rounded;
  }

  static std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& function) {
    // A scope without an operator, such as an autograd function, is looked into.
    if (active_ == nullptr || (active_->depth_ == 0 && !function.operator_name())) return nullptr;
    auto op = std::make_unique<RunningOp>();
    if (active_->depth_++ == 0) active_->keeping_errors([&] { active_->start(function, *op); });
    return op;
  }

  static void on_end(const at::RecordFunction& function, at::ObserverContext* context) {
    if (context == nullptr || active_ == nullptr) return;
    const auto& op = *static_cast<RunningOp*>(context);
    if (op.schema) active_->keeping_errors([&] { active_->translate(op, tensors_in(function.outputs())); });
    --active_->depth_;
  }

  void keeping_errors(const std::function<void()>& work) {
    try {
      if (!error_) work();
    } catch (...) {
      error_ = std::current_exception();
    }
  }

  void start(const at::RecordFunction& function, RunningOp& op) {
    auto schema = function.operator_schema().value();
    op.arguments.assign(function.inputs().begin(), function.inputs().end());
    const bool in_place = works_in_place(schema) && op.arguments.front().isTensor();
    if (in_place && values_.is_captured(op.arguments.front().toTensor())) {
      fail(
          "export_onnx: {} changes a constant that an earlier op has read. Use the op that returns a new "
          "tensor.",
          schema.name());
    }
    const auto is_traced = [this](const Tensor& tensor) { return values_.is_traced(tensor); };
    if (std::ranges::none_of(tensors_in(op.arguments), is_traced)) return;
    translator_for(schema);
    if (in_place) op.arguments.front() = before_write(op.arguments.front().toTensor());
    op.schema = std::move(schema);
  }

  /// A tensor that keeps the value and the shape that `tensor` has now.
  Tensor before_write(const Tensor& tensor) {
    auto copy = tensor.clone();
    if (values_.is_traced(tensor)) values_.bind(copy, values_.name_of(tensor, tensor.scalar_type()));
    return copy;
  }

  void translate(const RunningOp& op, const std::vector<Tensor>& results) {
    const auto& translator = translator_for(*op.schema);
    for (size_t index = 0; index < results.size(); ++index) {
      auto name = translator({graph_, values_, tracer_.shapes_, *op.schema, op.arguments, results, index});
      if (name == kConstantResult) continue;
      if (works_in_place(*op.schema)) values_.overwrite(results[index]);
      values_.bind(results[index], std::move(name));
    }
  }

  static inline thread_local Recording* active_ = nullptr;

  Tracer& tracer_;
  Graph& graph_;
  Values& values_;
  at::CallbackHandle callback_;
  int depth_ = 0;
  std::exception_ptr error_;
};

Tensor Tracer::input(const Name& name, const Tensor& sample, const std::vector<Dim>& dims) {
  auto copy = sample.detach().clone();
  graph_.add_input(name, copy.scalar_type(), dims);
  values_.bind(copy, name);
  return copy;
}

void Tracer::record(const std::function<void()>& forward) {
  const at::RecordFunctionGuard callbacks_on;
  const Recording recording(*this);
  try {
    forward();
  } catch (...) {
    // An op that could not be traced comes first, since it may be the cause.
    recording.rethrow();
    throw;
  }
  recording.rethrow();
}

void Tracer::output(const Name& name, const Tensor& tensor, const std::vector<Dim>& dims) {
  graph_.add_output(name, values_.name_of(tensor, tensor.scalar_type()), tensor.scalar_type(), dims);
}

}  // namespace wrapq::exporting
