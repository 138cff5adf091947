#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>

#include <cmath>
#include <limits>
#include <numeric>

#include "onnx/trace/call.h"

namespace wrapq::exporting {
namespace {

constexpr float kHiddenScore = -std::numeric_limits<float>::infinity();

Name rope(const Call& call) {
  const auto x = call.input();
  const auto halves = call.graph.add("Split", {x}, {{"axis", -1}, {"num_outputs", 2}}, 2);
  const auto rotated =
      call.add("Concat", {call.add("Neg", {Graph::output(halves, 1)}), halves}, {{"axis", -1}});
  const auto times_table = [&](const Name& factor, size_t table) {
    return call.add("Mul",
                    {factor, call.add("Unsqueeze", {call.operand(call[table]), call.graph.ints({1})})});
  };
  return call.add("Add", {times_table(x, 1), times_table(rotated, 2)});
}

Name causal_mask(const Call& call) {
  if (call.shapes == Shapes::fixed) return kConstantResult;
  const auto integer = [&](int64_t value) { return call.graph.scalar(value, at::kLong); };
  const auto length_of = [&](size_t index) {
    return call.add("Gather", {call.add("Shape", {call.value(call[index])}), integer(1)});
  };
  const auto total = length_of(1);
  const auto keys = call.add("Range", {integer(0), total, integer(1)});
  const auto newest = call.add("Range", {call.add("Sub", {total, length_of(0)}), total, integer(1)});
  const auto queries = call.add("Unsqueeze", {newest, call.graph.ints({1})});
  auto earlier = call.add("LessOrEqual", {keys, queries});
  const int64_t window = call[2].toInt();
  if (window <= 0) return earlier;
  return call.add("And", {earlier, call.add("Greater", {keys, call.add("Sub", {queries, integer(window)})})});
}

/// Keys or values, with each head repeated for the queries that share it.
Name with_query_heads(const Call& call, const Tensor& tensor) {
  auto x = call.operand(tensor);
  if (!call["enable_gqa"].toBool() || tensor.size(-3) == call.self().size(-3)) return x;
  const int64_t heads = call.self().size(-3);
  const auto sources = at::arange(heads, at::kLong).floor_divide(heads / tensor.size(-3));
  return call.add("Gather", {x, call.value(sources)}, {{"axis", -3}});
}

Name masked_scores(const Call& call, const Name& scores) {
  Tensor mask;
  if (call.has("attn_mask")) mask = call["attn_mask"].toTensor();
  if (call["is_causal"].toBool()) {
    if (mask.defined()) call.refuse("both a mask and is_causal");
    mask = at::ones({call.self().size(-2), call["key"].toTensor().size(-2)}, at::kBool).tril();
  }
  if (!mask.defined()) return scores;
  if (mask.is_floating_point()) return call.add("Add", {scores, call.operand(mask)});
  return call.add("Where", {call.value(mask), scores, call.number(kHiddenScore)});
}

Name scaled_dot_product_attention(const Call& call) {
  if (call["dropout_p"].toDouble() > 0) call.refuse("dropout");
  const auto& keys = call["key"].toTensor();
  Ints order(keys.dim());
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[keys.dim() - 2], order[keys.dim() - 1]);
  const auto columns = call.add("Transpose", {with_query_heads(call, keys)}, {{"perm", order}});
  const double scale = call["scale"].toOptional<double>().value_or(1 / std::sqrt(keys.size(-1)));
  const auto products = call.add("MatMul", {call.input(), columns});
  const auto scores = masked_scores(call, call.add("Mul", {products, call.number(scale)}));
  auto weights = call.add("Softmax", {scores}, {{"axis", -1}});
  if (call.has("attn_mask")) {
    // A query that sees no key gets zeros in torch, where Softmax gives NaN.
    const auto best = call.add("ReduceMax", {scores, call.graph.ints({-1})});
    weights =
        call.add("Where", {call.add("Equal", {best, call.number(kHiddenScore)}), call.number(0), weights});
  }
  return call.add("MatMul", {weights, with_query_heads(call, call["value"].toTensor())});
}

}  // namespace

Translators attention_translators() {
  return {{"wrapq::rope", rope},
          {"wrapq::causal_mask", causal_mask},
          {"scaled_dot_product_attention", scaled_dot_product_attention}};
}

}  // namespace wrapq::exporting
