#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include "onnx/trace/models.h"
#include "onnx/trace/tracer.h"
#include "wrapq/wrappers/text/text_model.h"

namespace wrapq::exporting {
namespace {

/// Builds one text model's graph, with the names that Optimum gives to inputs and outputs.
class TextTrace {
 public:
  TextTrace(QuantTextModelImpl& model, Shapes shapes)
      : model_(model),
        floats_(model.norm->weight().options()),
        tracer_(shapes, model.norm->weight().scalar_type()) {}

  Tensor integer_input(const Name& name, at::IntArrayRef sizes, const std::vector<Dim>& dims,
                       bool ones = false) {
    const auto options = floats_.dtype(at::kLong);
    return tracer_.input(name, ones ? at::ones(sizes, options) : at::zeros(sizes, options), dims);
  }

  KvCache past(int64_t batch_size, int64_t length, const Dim& batch_dim, const Dim& length_dim) {
    const auto& config = model_.config();
    const auto sample = at::zeros({batch_size, config.kv_heads, length, config.head_dim}, floats_);
    const auto dims = cache_dims(batch_dim, length_dim);
    std::vector<KvCache::Entry> entries(config.layers);
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      entries[layer].first = tracer_.input(fmt::format("past_key_values.{}.key", layer), sample, dims);
      entries[layer].second = tracer_.input(fmt::format("past_key_values.{}.value", layer), sample, dims);
    }
    return KvCache(std::move(entries));
  }

  Graph finish(const Tensor& ids, const Tensor& mask, const Tensor& positions, KvCache cache,
               const Dim& batch, const Dim& length, const Dim& total_length) {
    Tensor result;
    tracer_.record([&] { result = model_.forward(ids, mask, positions, &cache); });
    tracer_.output(model_.lm_head ? "logits" : "last_hidden_state", result, {batch, length, result.size(-1)});
    const auto dims = cache_dims(batch, total_length);
    for (size_t layer = 0; layer < cache.entries().size(); ++layer) {
      tracer_.output(fmt::format("present.{}.key", layer), cache.entries()[layer].first, dims);
      tracer_.output(fmt::format("present.{}.value", layer), cache.entries()[layer].second, dims);
    }
    return std::move(tracer_.graph());
  }

 private:
  std::vector<Dim> cache_dims(const Dim& batch, const Dim& length) const {
    return {batch, model_.config().kv_heads, length, model_.config().head_dim};
  }

  QuantTextModelImpl& model_;
  at::TensorOptions floats_;
  Tracer tracer_;
};

}  // namespace

Graph trace_text(QuantTextModelImpl& model) {
  // Small, but above 1, which broadcasts and which a forward may treat apart.
  constexpr int64_t kBatch = 2;
  constexpr int64_t kLength = 3;
  constexpr int64_t kPast = 2;
  const Dim batch = "batch_size";
  const Dim length = "sequence_length";
  const Dim total = "past_sequence_length + sequence_length";

  TextTrace trace(model, Shapes::dynamic);
  const auto ids = trace.integer_input("input_ids", {kBatch, kLength}, {batch, length});
  const auto mask =
      trace.integer_input("attention_mask", {kBatch, kPast + kLength}, {batch, total}, /*ones=*/true);
  const auto positions = trace.integer_input("position_ids", {kBatch, kLength}, {batch, length});
  const auto past = trace.past(kBatch, kPast, batch, "past_sequence_length");
  return trace.finish(ids, mask, positions, past, batch, length, total);
}

Graph trace_fixed_text(QuantTextModelImpl& model, int64_t length) {
  TextTrace trace(model, Shapes::fixed);
  const auto ids = trace.integer_input("input_ids", {1, length}, {1, length});
  const auto mask = trace.integer_input("attention_mask", {1, length}, {1, length}, /*ones=*/true);
  return trace.finish(ids, mask, /*positions=*/{}, KvCache(), 1, length, length);
}

}  // namespace wrapq::exporting
